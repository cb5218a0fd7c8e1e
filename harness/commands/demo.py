"""Sets up what the demo's scenarios need: the CPU build of vLLM, and the tiny models."""

from collections.abc import Callable
from pathlib import Path

import psutil
from filelock import FileLock

from harness.base.errors import UntestableError, UsageError
from harness.base.files import cpu_rig
from harness.builds import community, wheels
from harness.builds.mirrors import CPU
from harness.builds.venvs import Venv
from harness.models import tiny
from harness.records.build import Build
from harness.runner.site import load_site
from harness.scenario import examples

_PREFIX = "cpu-"  # of the shipped scenarios that the demo runs
_MEMORY = 3e9  # bytes; a boot takes up to 2.1 GB
_INSTEAD = (
    "To see what it finds, read results/example/report.md in the source. "
    "On a machine with a GPU, start from `crashladder examples`."
)


def set_up(say: Callable[[str], None], version: str | None = wheels.VERSION) -> None:
    """Write the demo's tiny models and install that `version` of vLLM's CPU build, unless they are there already.

    With no `version` nothing is installed, and the run installs what it needs. `say` gets the progress lines. Raises
    UntestableError if that build cannot run on this machine.
    """
    if version and version not in community.RELEASES:
        raise UsageError(f"the demo has vLLM {', '.join(community.RELEASES)}, not {version}")
    if missing := community.missing_requirement():
        raise UntestableError(f"the demo's build of vLLM cannot run here: {missing}. {_INSTEAD}")
    if psutil.virtual_memory().available < _MEMORY:
        raise UntestableError(f"the demo needs {_MEMORY / 1e9:.0f} GB of free memory. {_INSTEAD}")
    if version:
        Venv(Build(version=version), CPU, load_site().vllm.packages).install(version, say)
    write_models(say)


def write_models(say: Callable[[str], None]) -> None:
    """Write those of the tiny models that the cache lacks."""
    folder = cpu_rig()
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if writers := tiny.missing(folder / "models"):
            say(f"generating tiny models in {folder / 'models'}")
        for name, write in writers.items():
            write(folder / "models" / name)


def example(name: str) -> Path:
    """Return the file of a scenario that the demo can run. Its name may leave out the prefix `cpu-`."""
    shipped = examples.shipped()
    files = {
        shipped_name.removeprefix(_PREFIX): file
        for shipped_name, file in shipped.items()
        if shipped_name.startswith(_PREFIX)
    }
    if file := files.get(name.removeprefix(_PREFIX).removesuffix(".yaml")):
        return file
    raise UsageError(f"the demo runs one of {', '.join(_PREFIX + shipped_name for shipped_name in files)}")
