"""From a pasted issue to a report whose commands crash real vLLM."""

from pathlib import Path

import pytest

import harness
from tests.real.pastes import top_k_issue
from tests.support import ROOT, command, commands_in, paste, pasted_launch, until


@pytest.mark.long
def test_an_issue_gives_a_report_whose_commands_crash_vllm(cpu):
    traceback = harness.explain(ROOT / "tests/logs/real/top-k-too-large.log").excerpt
    Path("issue.md").write_text(top_k_issue(cpu, traceback))
    Path("crash.yaml").write_text(command("import", "issue.md").stdout)
    done = command("run", "crash.yaml", "--out", "run", "--set", f"venv={cpu}/venv")
    assert done.returncode == 1, done.stdout + done.stderr
    (finding,) = harness.load_result("run").findings
    assert (finding.confirmed, finding.failure.function) == (True, "apply_top_k_only")

    report, log = Path("run/report.md").read_text(), Path("pasted.log")
    assert "`top_k=5`" in report.splitlines()[0]
    launch, request = commands_in(report)
    with pasted_launch(launch, log, seconds=400):
        assert (request.startswith("curl "), "EngineCore encountered an issue" in paste(request)) == (True, True)
        until(lambda: harness.explain(log).function == "apply_top_k_only")
