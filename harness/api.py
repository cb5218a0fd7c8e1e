"""What the commands do with one scenario or one run, for programs to call. `harness` exports the public part."""

import os
from collections.abc import Callable

from harness.models.configs import Configs
from harness.probe.spec import require_readable
from harness.records.result import Result
from harness.runner.options import Options, ignored
from harness.runner.progress import Progress
from harness.runner.runner import redactor_for
from harness.runtime.attached import Attach
from harness.scenario.schema import Scenario
from harness.workflows.check import Check, examine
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
    """Runs a scenario's searches, writes the run folder, and returns what was found.

    `runtime` is "docker", "process", or an `Attach` for a server that is running already, which the probes
    may kill. A server that cannot be started, a limit that is reached and an interrupt all end in a result
    that says so. UsageError is raised before anything starts.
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
    """The launches, the models' limits, and warnings of what will not fit. Reads configs, and starts nothing."""
    require_readable(scenario)
    chosen = Options(runtime=runtime, launcher=launcher).runtime_for(scenario)
    return examine(scenario, chosen, Configs(), redactor_for(scenario), ignored(scenario, chosen))
