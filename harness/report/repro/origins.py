"""Where someone who has none of the author's folders gets a model from."""

import re
from dataclasses import dataclass

from harness.models.sources import Source

# Patterns for `snapshot_download`. Naming what to fetch, and not what to skip, keeps out weights of any format.
SETTINGS_FILES = ("*.json", "*.txt", "*.model*", "*.tiktoken", "*.jinja", "*.py")
WEIGHTS_FILES = ("*.safetensors", "*.bin", "*.pt")
SPARE_COPIES = ("original/*", "metal/*")  # folders that hold the same weights again
# These say where the author's machine keeps models, or that it may fetch none.
CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")
_SNAPSHOT = re.compile(r"/(?:.*/)?models--(?P<repo>[\w.-]+)/snapshots/(?P<commit>[0-9a-f]{40})/?")


@dataclass(frozen=True)
class Origin:
    """A model on the Hub, or else a path or a URL."""

    name: str
    revision: str | None = None

    @property
    def on_hub(self) -> bool:
        return Source(self.name).repo is not None


def origin_of(name: str, revision: str | None = None) -> Origin:
    """Return the Hub name and the commit for a path into a Hub cache, and any other name as it is."""
    match = _SNAPSHOT.fullmatch(name)
    return Origin(match["repo"].replace("--", "/"), match["commit"]) if match else Origin(name, revision)


def folder_name(origin: Origin) -> str:
    """Return the name for a copy of a model. It is the model's own, from which vLLM guesses a draft's method."""
    return origin.name.rstrip("/").rpartition("/")[2]
