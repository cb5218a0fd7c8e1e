"""The public functions `run` and `check`, which turn their arguments into a workflow's options."""

import os
from collections.abc import Callable

from harness.models.configs import Configs
from harness.probe.spec import require_readable
from harness.records.result import Result
from harness.runner.options import Options
from harness.runner.progress import Progress
from harness.runner.runner import redactor_for
from harness.runtime.attached import Attach
from harness.runtime.registry import ignored_settings
from harness.scenario.schema import Scenario
from harness.workflows.check import Check, check_scenario
from harness.workflows.run import run_with


def run(
    scenario: Scenario,
    *,
    out: str | os.PathLike[str] | None = None,
    runtime: str | Attach | None = None,
    launcher: str | None = None,
    gpus: str | None = None,
    resume: bool = False,
    strategy: str = "priced",
    tolerance: int = 1,
    config_hints: bool = True,
    max_time: float | None = None,
    max_boots: int | None = None,
    min_free_memory: int | None = None,
    risk_host_reset: bool = False,
    diagnose: bool = False,
    minimize: bool = False,
    on_progress: Callable[[Progress], None] | None = None,
) -> Result:
    """Run a scenario's searches, write the run folder, and return what was found.

    `runtime` is "docker", "process", or an `Attach` for a server that is running already, which the probes
    may kill. A server that cannot be started, a limit that is reached and an interrupt all end in a result
    that says so. UsageError is raised before anything starts, also for a scenario with a `hunt` block.
    """
    options = Options(
        runtime=runtime,
        launcher=launcher,
        gpus=gpus,
        strategy=strategy,
        tolerance=tolerance,
        config_hints=config_hints,
        diagnose=diagnose,
        minimize=minimize,
        min_free_memory=min_free_memory,
        risk_host_reset=risk_host_reset,
        max_time=max_time,
        max_boots=max_boots,
    )
    return run_with(scenario, options, out, resume=resume, on_progress=on_progress)


def check(scenario: Scenario, *, runtime: str | None = None, launcher: str | None = None) -> Check:
    """Return the launches, the models' limits, and warnings of what will not fit, without starting anything."""
    require_readable(scenario)
    chosen = Options(runtime=runtime, launcher=launcher).runtime_for(scenario)
    notes = ignored_settings(scenario, chosen)
    found = check_scenario(scenario, chosen, Configs(), redactor_for(scenario))
    return found.model_copy(update={"notes": [*notes, *found.notes]})
