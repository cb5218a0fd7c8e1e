"""What belongs to a site and not to any scenario: caches, mirrors, GPUs, the launcher, other nodes and the cluster."""

import os
from pathlib import Path
from typing import Any

import platformdirs
from pydantic import ValidationError

from harness.base.errors import UsageError
from harness.base.files import CACHE_VARIABLE
from harness.builds.mirrors import Mirrors
from harness.runtime.cluster.roster import SiteNode
from harness.scenario.load import refusal
from harness.scenario.needs import Machine
from harness.scenario.section import Section, causes
from harness.scenario.values import Duration, Positive, Text, Texts
from harness.scenario.yaml_reader import read_document

SITE_VARIABLE = "CRASHLADDER_SITE"


class Slurm(Section):
    partition: Text | None = None
    """Where jobs are submitted."""
    time: Duration = 4 * 3600
    """The limit for one job, or the partition's if that is less."""
    cpus: Positive | None = None
    """Processors for one job. Unless set, 8 for each GPU."""
    options: dict[str, Any] = {}
    """Any other option of `sbatch`, by its long name."""
    setup: Texts = ()
    """Shell lines that each job runs first."""
    features: dict[str, Machine] = {}
    """What a node with each feature has, in the keys of `needs`."""
    interface: Text | None = None
    """The network of a server over several nodes, if it is not the one that Slurm uses."""
    node_wait: Duration = 600
    """How long a job waits while it is held, or every node that fits is down."""


class Site(Section):
    cache: Text | None = None
    """Sets `CRASHLADDER_CACHE`."""
    hf_home: Text | None = None
    """Sets `HF_HOME`."""
    env: dict[str, Text] = {}
    """More variables, for crashladder and its servers."""
    history: Text | None = None
    """As `--history`, for suites and the command `history`."""
    launcher: Text | None = None
    """As `--launcher`."""
    gpus: Text | None = None
    """As `--gpus`."""
    jobs: Positive = 1
    """As `--jobs`."""
    servers: Positive = 1
    """As `--servers`."""
    nodes: tuple[SiteNode, ...] = ()
    """The machines that one server may span."""
    slurm: Slurm = Slurm()
    """What `--slurm` asks for."""
    vllm: Mirrors = Mirrors()
    """Where builds come from."""

    advice = {"partition": "partition goes under slurm"}

    def apply(self) -> None:
        """Put the site's variables into this process's environment, which servers and jobs inherit.

        A variable that is set already keeps its value.
        """
        for name, value in (self.env | {CACHE_VARIABLE: self.cache, "HF_HOME": self.hf_home}).items():
            if value is not None:
                os.environ.setdefault(name, value)


def load_site() -> Site:
    """Read the site file: the one that CRASHLADDER_SITE names, or else site.yaml in the user's config folder.

    Its relative paths are taken from its own folder. If no file is named and the usual one is missing, return the
    defaults. Raises UsageError for a bad file.
    """
    named_file = os.environ.get(SITE_VARIABLE)
    file = Path(named_file or platformdirs.user_config_path("crashladder") / "site.yaml")
    if not named_file and not os.path.exists(file):  # noqa: PTH110 (no error on a home that may not be read)
        return Site()
    document = read_document(file, os.environ)
    if not isinstance(document.data, dict | None):
        raise UsageError(f"{file}:1: a site file is a mapping, with keys such as cache and launcher")
    try:
        site = Site.model_validate(document.data)
    except ValidationError as error:
        raise refusal(document, causes(error)) from None
    paths = {name: getattr(site, name) for name in ("cache", "hf_home", "history") if getattr(site, name)}
    folder = file.absolute().parent
    absolute_paths = {name: str(folder / Path(path).expanduser()) for name, path in paths.items()}
    return site.model_copy(update={**absolute_paths, "vllm": site.vllm.anchored(folder)})
