"""What runs inside vLLM's own processes: the `sanitizer`, `gpu_paths` and `recovery`. Each part is a folder here.

To use some parts, write their `files` into a folder on PYTHONPATH. No installed file is changed.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

PACKAGE = "crashladder_inside"
TRITON = "3.9.0"  # the one whose interpreter was tested


def parts(*, gpu_paths: bool, sanitizer: bool) -> tuple[str, ...]:
    """Return the names of the parts that are wanted. The sanitizer comes last, so that it checks the other too."""
    return tuple(name for name, is_wanted in (("gpu_paths", gpu_paths), ("sanitizer", sanitizer)) if is_wanted)


def files(parts: Sequence[str]) -> dict[str, str]:
    """Return the text of each file that these parts need, by its path in a folder on PYTHONPATH.

    Python imports `sitecustomize` as it starts, so each of the server's processes gets them.
    """
    return {"sitecustomize.py": f"from {PACKAGE} import imports\n\nimports.install({list(parts)})\n", **modules(parts)}


def modules(parts: Sequence[str]) -> dict[str, str]:
    """Return those of the `files` that belong to the package."""
    here = Path(__file__).parent
    found = (file for folder in (".", *parts) for file in sorted((here / folder).glob("*.py")))
    return {f"{PACKAGE}/{file.relative_to(here)}": file.read_text() for file in found}
