"""`crashladder demo`."""

from typing import Annotated

import typer

import harness
from harness.base.errors import ExitStatus
from harness.base.terms import Symptom
from harness.cli.options import MAIN, Out, Sanitize, Settings
from harness.cli.shared import apply_site, load
from harness.cli.terminal import err

Name = Annotated[str, typer.Argument(help="One of the `cpu-*` examples, with or without that prefix.")]
Version = Annotated[
    str,
    MAIN.option("--vllm", "RELEASE", "From 0.27.1 to 0.32.0, or `[OLD,NEW]` to bisect. An example may name its own."),
]
SetupOnly = Annotated[bool, MAIN.switch("--setup-only", "Set up vLLM and the models, and stop.")]


def demo(
    context: typer.Context,
    name: Name = "cpu-short-draft",
    folder: Out = None,
    settings: Settings = None,
    version: Version = "0.29.0",
    sanitize: Sanitize = False,
    setup_only: SetupOnly = False,
) -> None:
    """Set up vLLM for the CPU, and bisect a real bug on it.

    Exit status: 0 the failure is confirmed.
    """
    apply_site()
    from harness.cli.display import hunt_and_print, run_and_print
    from harness.commands import demo

    source = context.get_parameter_source("version")
    is_default = source is not None and source.name == "DEFAULT"
    # Only a --vllm that was typed goes over the vLLM that the example names.
    version_setting = [] if is_default else [f"vllm={version}"]
    scenario = load(demo.example(name), [*version_setting, *(settings or ()), *(["sanitize=true"] if sanitize else [])])
    # This writes the tiny models. A run installs its own vLLM, so one is installed here only if no run follows.
    demo.set_up(err, scenario.server.vllm if setup_only else None)
    if setup_only:
        return
    if scenario.hunt:
        raise typer.Exit(_status_of_hunt(hunt_and_print(scenario, folder)))
    raise typer.Exit(_status_of_run(run_and_print(scenario, folder), scenario))


def _status_of_hunt(hunt: "harness.Hunt") -> int:
    """Return the demo's exit status, which is 0 only if the hunt found a bug and was not interrupted.

    The demo is meant to find a bug, so a hunt that ends with status 0 and no bug has failed.
    """
    if hunt.bugs and hunt.exit_status != ExitStatus.INTERRUPTED:
        return ExitStatus.OK
    return hunt.exit_status or ExitStatus.FAILED


def _status_of_run(result: "harness.Result", scenario: "harness.Scenario") -> int:
    """Return the demo's exit status, which is 0 only if every finding is confirmed. Otherwise point to the logs.

    The demo is meant to confirm a failure, so a run that ends with status 0 and has not done so has failed.
    So has one whose server dies at boot, unless the example looks for that.
    """
    died_at_boot = any(finding.failure and finding.failure.symptom == Symptom.BOOT for finding in result.findings)
    is_foreseen = not died_at_boot or bool(scenario.look_for or scenario.expect)
    if is_foreseen and all(finding.confirmed for finding in result.findings):
        return ExitStatus.OK
    if result.exit_status != ExitStatus.INTERRUPTED:
        err(f"The demo did not end with a confirmed failure. Its logs are in {result.folder / 'logs'}.")
    return result.exit_status or ExitStatus.FAILED
