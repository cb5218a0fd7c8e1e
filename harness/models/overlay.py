"""A copy of a model with a changed config, which shares the original's weights."""

import json
from pathlib import Path
from typing import Any

from harness.base.errors import UntestableError
from harness.base.files import made_once
from harness.models import hub
from harness.models.configs import config_path
from harness.models.limits import overridden
from harness.models.sources import Source, has_weights
from harness.scenario.schema import Server


def changed_copy(server: Server, model: str, revision: str | None, changes: dict[str, Any]) -> tuple[Path, list[Path]]:
    """Make a folder with a changed config.json and links to the model's other files.

    Return that folder, and the folders that its links point into.
    """
    source = config_path(server, model, revision).parent
    try:
        config = overridden(json.loads((source / "config.json").read_bytes()), changes)
        links = {file.name: file.resolve() for file in sorted(source.iterdir()) if file.name != "config.json"}
    except (OSError, ValueError) as error:
        raise UntestableError(f"cannot read the config of {model} to change it: {error}") from None
    if not links and hub.is_hub_name(model) and has_weights(server, Source(model)):
        raise UntestableError(f"cannot change the config of {model}: its weights are not on this host")
    name = model.rstrip("/").rpartition("/")[2]  # the copy keeps it, since vLLM guesses a draft's method from its name

    def build(folder: Path) -> None:
        """Write the changed config.json, and the links to the other files, into a new folder inside `folder`."""
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config, indent=2))
        for link, original in links.items():
            (folder / name / link).symlink_to(original)

    identity = [name, config, {link: str(original) for link, original in links.items()}]
    folder = made_once("models", identity, build)
    return folder / name, sorted({original.parent for original in links.values()})
