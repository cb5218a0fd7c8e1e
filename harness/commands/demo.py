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
    """Write the tiny models and install a release, unless that is done. Raises UntestableError if vLLM cannot run.

    Without a `version`, the run installs what it needs.
    """
    if version and version not in community.RELEASES:
        raise UsageError(f"the demo has vLLM {', '.join(community.RELEASES)}, not {version}")
    if missing := community.missing_requirement():
        raise UntestableError(f"the demo's build of vLLM cannot run here: {missing}. {_INSTEAD}")
    if psutil.virtual_memory().available < _MEMORY:
        raise UntestableError(f"the demo needs {_MEMORY / 1e9:.0f} GB of free memory. {_INSTEAD}")
    if version:
        Venv(Build(version=version), CPU, load_site().vllm.packages).install(version, say)
    rig = cpu_rig()
    rig.mkdir(parents=True, exist_ok=True)
    with FileLock(rig / "lock"):
        if writers := tiny.missing(rig / "models"):
            say(f"generating tiny models in {rig / 'models'}")
        for name, write in writers.items():
            write(rig / "models" / name)


def example(name: str) -> Path:
    """Return the file of a scenario that the demo can run. Its name may leave out the prefix `cpu-`."""
    shipped = examples.shipped()
    files = {known.removeprefix(_PREFIX): file for known, file in shipped.items() if known.startswith(_PREFIX)}
    if file := files.get(name.removeprefix(_PREFIX).removesuffix(".yaml")):
        return file
    raise UsageError(f"the demo runs one of {', '.join(_PREFIX + known for known in files)}")
