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
    time: Duration = 4 * 3600  # for one job; one that runs out is requeued, and goes on
    cpus: Positive | None = None
    options: dict[str, Any] = {}  # any other of sbatch's, by its long name
    setup: Texts = ()  # shell lines that each job runs first
    features: dict[str, Machine] = {}  # what a node with each feature has
    interface: Text | None = None  # over which the members of one server talk, if not the one that Slurm uses
    node_wait: Duration = 600  # how long a job waits while every node that fits it is down


class Site(Section):
    cache: Text | None = None
    hf_home: Text | None = None
    env: dict[str, Text] = {}
    history: Text | None = None
    launcher: Text | None = None
    gpus: Text | None = None
    jobs: Positive = 1
    servers: Positive = 1
    nodes: tuple[SiteNode, ...] = ()
    slurm: Slurm = Slurm()
    vllm: Mirrors = Mirrors()

    advice = {"partition": "partition goes under slurm"}

    def apply(self) -> None:
        """Into this process's environment, which servers and jobs inherit. What is set there already wins."""
        for name, value in (self.env | {CACHE_VARIABLE: self.cache, "HF_HOME": self.hf_home}).items():
            if value is not None:
                os.environ.setdefault(name, value)


def load_site() -> Site:
    named = os.environ.get(SITE_VARIABLE)
    file = Path(named or platformdirs.user_config_path("crashladder") / "site.yaml")
    if not named and not os.path.exists(file):  # noqa: PTH110 (no error on a home that may not be read)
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
    anchored = {name: str(folder / Path(path).expanduser()) for name, path in paths.items()}
    return site.model_copy(update={**anchored, "vllm": site.vllm.anchored(folder)})
