"""The scenarios that ship with crashladder."""

from pathlib import Path

from harness.base.errors import UsageError
from harness.base.text import unknown


def shipped() -> dict[str, Path]:
    """Return the file of each example scenario, by name."""
    here = Path(__file__).parent
    # A wheel carries a copy of the checkout's scenarios/.
    folder = here / "shipped" if (here / "shipped").is_dir() else here.parent.parent / "scenarios"
    return {file.stem: file for file in sorted(folder.glob("*.yaml"), key=lambda file: file.stem)}


def find(name: str) -> Path:
    """Return the file of the example `name`. Raise UsageError if there is none."""
    files = shipped()
    if (file := files.get(name.removesuffix(".yaml"))) is None:
        raise UsageError(unknown("example", name, files))
    return file
