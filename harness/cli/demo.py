"""`crashladder demo`."""

from typing import Annotated

import typer

from harness.base.errors import ExitStatus, UsageError
from harness.cli.shared import Out, Settings, apply_site, load, option
from harness.cli.terminal import err


def demo(
    name: Annotated[str, typer.Argument(help="One of the cpu-* examples.")] = "cpu-short-draft",
    folder: Out = None,
    settings: Settings = None,
    version: Annotated[str, typer.Option("--vllm", metavar="0.29.0|0.32.0", help="The vLLM to use.")] = "0.29.0",
    setup_only: Annotated[bool, option("Set up vLLM and the models, and stop.", None, "--setup-only")] = False,
) -> None:
    """Reproduce and bisect vLLM #57941 on real vLLM on the CPU, setting up what it needs."""
    apply_site()
    from harness.cli.display import run_and_print
    from harness.scenario import examples
    from harness.workflows import demo

    if not name.startswith("cpu-"):
        names = ", ".join(known for known in examples.shipped() if known.startswith("cpu-"))
        raise UsageError(f"the demo runs one of {names}")
    scenario = load(examples.find(name), [f"venv={demo.venv_of(version)}", *(settings or ())])
    demo.set_up(err, version)
    if setup_only:
        return
    result = run_and_print(scenario, folder)
    # The demo succeeds when it confirms the crash.
    if all(finding.confirmed for finding in result.findings):
        return
    if result.exit_status != ExitStatus.INTERRUPTED:
        err(f"The demo did not end with a confirmed failure. Its logs are in {result.folder / 'logs'}.")
    raise typer.Exit(result.exit_status or ExitStatus.FAILED)
