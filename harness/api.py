"""What the commands do, for programs to call. `harness` exports the public part."""

import os
import re
from collections.abc import Callable
from datetime import datetime
from itertools import count
from pathlib import Path

from harness import journal, plan, runner
from harness.checking import Check, examine
from harness.errors import UsageError
from harness.findings.summary import summarize
from harness.foresight.configs import Configs
from harness.ledger import Ledger
from harness.progress import Progress
from harness.result import Result
from harness.runtime import host
from harness.runtime.attached import ARGS_VARIABLE, Attach, AttachedRuntime
from harness.runtime.base import Runtime
from harness.scenario import axes
from harness.scenario.schema import Scenario, Server
from harness.scenario.values import unknown
from harness.sitting import Job, redactor_for

_RESULTS = Path("results")
_STRATEGIES = ("priced", "midpoint")


def run(
    scenario: Scenario,
    *,
    out: str | os.PathLike[str] | None = None,
    runtime: str | Attach | None = None,
    resume: bool = False,
    strategy: str = "priced",
    tolerance: int = 1,
    config_hints: bool = True,
    max_time: float | None = None,
    max_boots: int | None = None,
    min_free_memory: int | None = None,
    risk_host_reset: bool = False,
    diagnose: bool = False,
    on_progress: Callable[[Progress], None] | None = None,
) -> Result:
    """Runs a scenario's searches, writes the run folder, and returns what was found.

    `runtime` is "docker", "process", or an `Attach` for a server that is running already, which the probes
    may kill. A server that cannot be started, a limit that is reached and an interrupt all end in a result
    that says so. UsageError is raised before anything starts.
    """
    chosen = _runtime(scenario, runtime)
    notes = _ignored(scenario, chosen)
    if strategy not in _STRATEGIES:
        raise UsageError(unknown("strategy", strategy, _STRATEGIES))
    if tolerance < 1:
        raise UsageError("the tolerance is the width of the final bracket, and must be at least 1")
    if diagnose and chosen.ignores(("server", "env")):
        raise UsageError("--diagnose starts the server with other settings, so crashladder must be what starts it")
    configs = Configs()
    job = Job(
        scenario=scenario,
        runtime=chosen,
        method=plan.Method(chosen.can_restart, strategy == "midpoint", tolerance, configs if config_hints else None),
        configs=configs,
        notes=notes,
        memory_floor=host.default_floor() if min_free_memory is None else min_free_memory,
        risk_host_reset=risk_host_reset,
        diagnose=diagnose,
        max_seconds=max_time,
        max_boots=max_boots,
    )
    return runner.run_in(_folder(scenario, out, resume), job, on_progress)


def load_result(folder: str | os.PathLike[str]) -> Result:
    """The result of a run, finished or not, from its journal."""
    return summarize(Ledger(journal.read_events(Path(folder))), Path(folder))


def check(scenario: Scenario, *, runtime: str | None = None) -> Check:
    """The launches, the models' limits, and warnings of what will not fit. Reads configs, and starts nothing."""
    chosen = _runtime(scenario, runtime)
    return examine(scenario, chosen, Configs(), redactor_for(scenario), _ignored(scenario, chosen))


def _runtime(scenario: Scenario, choice: str | Attach | None) -> Runtime:
    if isinstance(choice, Attach):
        return AttachedRuntime(choice)
    has_image = scenario.server.image is not None or "image" in scenario.ladder | scenario.matrix
    choice = choice or ("docker" if has_image else "process")
    if choice == "process":
        from harness.runtime.process import ProcessRuntime

        return ProcessRuntime()
    if choice != "docker":
        raise UsageError(unknown("runtime", choice, ("docker", "process")))
    if not has_image:
        raise UsageError("the docker runtime needs an image: add server.image, or --set image=NAME")
    from harness.runtime.container import DockerRuntime

    return DockerRuntime()


def _ignored(scenario: Scenario, runtime: Runtime) -> list[str]:
    """Notes on the settings that a runtime ignores. Varying one would compare a server with itself."""
    attached = runtime.name == "attached"
    for name in scenario.ladder | scenario.matrix:
        if runtime.ignores(axes.path_of(name)):
            advice = f"; only a --restart-command that uses ${ARGS_VARIABLE} can change its flags" * attached
            raise UsageError(f"{name} cannot be varied, because the {runtime.name} runtime ignores it{advice}")
    given = scenario.server.model_dump(exclude_defaults=True)
    ignored = [f"server.{key}" for key in Server.model_fields if key in given and runtime.ignores(("server", key))]
    return [f"the {runtime.name} runtime ignores {', '.join(ignored)}"] if ignored else []


def _folder(scenario: Scenario, out: str | os.PathLike[str] | None, resume: bool) -> Path:
    stem = re.sub(r"[^\w.-]+", "-", scenario.name).strip(".-")[:80] or "run"
    try:
        if out is None:
            return _latest(stem) if resume else _new(stem)
        folder = Path(out)
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / journal.NAME).exists():
            if not resume:
                raise UsageError(f"{folder} holds a run already; add --resume to go on with it, or change --out")
        elif clash := [n for n in ("scenario.yaml", "report.md", "result.json", "logs") if (folder / n).exists()]:
            raise UsageError(f"a run in {folder} would overwrite its {clash[0]}; change --out")
        (folder / journal.NAME).touch()
    except OSError as error:
        raise UsageError(f"cannot use {error.filename} for the run: {error.strerror}") from None
    return folder


def _new(stem: str) -> Path:
    _RESULTS.mkdir(exist_ok=True)
    name = f"{stem}-{datetime.now():%Y%m%d-%H%M%S}"
    for number in count(1):
        folder = _RESULTS / (name if number == 1 else f"{name}-{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


def _latest(stem: str) -> Path:
    journals = _RESULTS.glob(f"{stem}-*/{journal.NAME}")
    runs = [file for file in journals if re.fullmatch(r"-\d{8}-\d{6}(-\d+)?", file.parent.name[len(stem) :])]
    if not runs:
        raise UsageError(f"there is no run of {stem} under {_RESULTS}/ to resume; name its folder with --out")
    return max(runs, key=lambda file: file.stat().st_mtime).parent
