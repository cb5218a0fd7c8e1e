"""`crashladder demo`."""

from typing import Annotated

import typer

from harness.base.errors import ExitStatus
from harness.cli.shared import Out, Settings, apply_site, load, option
from harness.cli.terminal import err

_VLLM_HELP = "A release from 0.27.1 to 0.32.0, or [OLD,NEW] to bisect. Without this, an example gets the one it names."


def demo(
    context: typer.Context,
    name: Annotated[
        str, typer.Argument(help="One of the cpu-* examples, with or without that prefix.")
    ] = "cpu-short-draft",
    folder: Out = None,
    settings: Settings = None,
    version: Annotated[str, typer.Option("--vllm", metavar="RELEASE", help=_VLLM_HELP)] = "0.29.0",
    setup_only: Annotated[bool, option("Set up vLLM and the models, and stop.", None, "--setup-only")] = False,
) -> None:
    """Reproduce and bisect vLLM #57941, or another real bug, on real vLLM on the CPU, setting up what it needs."""
    apply_site()
    from harness.cli.display import hunt_and_print, run_and_print
    from harness.commands import demo

    source = context.get_parameter_source("version")
    chosen = [] if source and source.name == "DEFAULT" else [f"vllm={version}"]
    scenario = load(demo.example(name), [*chosen, *(settings or ())])
    demo.set_up(err, scenario.server.vllm if setup_only else None)
    if setup_only:
        return
    if scenario.hunt:  # it succeeds when it finds a bug
        found = hunt_and_print(scenario, folder)
        is_done = found.bugs and found.exit_status != ExitStatus.INTERRUPTED
        raise typer.Exit(ExitStatus.OK if is_done else found.exit_status or ExitStatus.FAILED)
    result = run_and_print(scenario, folder)
    # The demo succeeds when it confirms the crash.
    if all(finding.confirmed for finding in result.findings):
        return
    if result.exit_status != ExitStatus.INTERRUPTED:
        err(f"The demo did not end with a confirmed failure. Its logs are in {result.folder / 'logs'}.")
    raise typer.Exit(result.exit_status or ExitStatus.FAILED)
