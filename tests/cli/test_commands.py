"""The commands, as a shell sees them."""

import json
import platform
import re
import sys
from pathlib import Path

import pytest

import harness
from harness.cli import main as cli
from tests import support
from tests.forked import command
from tests.support import ROOT


def in_process(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["crashladder", *map(str, arguments)])
    with pytest.raises(SystemExit) as leaving:
        cli.main()
    return leaving.value.code, *capsys.readouterr()


@pytest.fixture
def crashladder(monkeypatch, capsys):
    return lambda *arguments: in_process(monkeypatch, capsys, *arguments)


def test_in_a_pipe_progress_is_plain_lines_and_the_verdict_is_on_stdout(rig):
    done = command("run", rig.write("prompt >= 120"))
    assert done.returncode == 1
    assert "Boundary: prompt_tokens 119 passes and 120 fails (confirmed)." in done.stdout
    assert "boot 2: booting [100 passes, 120 fails; " in done.stderr
    assert "\x1b" not in done.stdout + done.stderr
    (folder,) = Path("results").iterdir()
    assert folder.name.startswith("planted-")
    assert command("run", rig.file, "--resume").stdout.splitlines()[1] == done.stdout.splitlines()[1]
    assert list(Path("results").iterdir()) == [folder]


def test_what_a_run_prints_needs_no_glossary(rig, crashladder):
    file = rig.write("prompt >= 120", ladder=support.AT_120, matrix={"prefix_caching": [True, False]})
    _, output, progress = crashladder("run", file, "--servers", 2)
    assert "booting ahead" in progress
    assert re.findall(r"\b(?:rung|witness|sweep|spare|stray|follow-up|hint|bracket|variant)", output + progress) == []


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["run", "absent.yaml"], "No such file"),
        (["run", "cpu-short-draft", "--set", "max_token=1"], "did you mean 'max_tokens'?"),
        (["run", "cpu-short-draft", "--runtime", "dokcer"], "did you mean 'docker'?"),
        (["run", "cpu-short-draft", "--set", "venv=/v", "--runtime", "docker"], "needs an image"),
        (["run", "cpu-short-draft", "--max-time", "soon"], "--max-time: expected seconds"),
        (["run", "cpu-short-draft", "--resume"], "no run of cpu-short-draft"),
        (["run", "cpu-short-draft", "--restart-command", "true"], "needs --url or --container"),
        (["run", "--no-such-flag"], "No such option"),
        (["examples", "h200-short"], "did you mean 'h200-short-draft'?"),
        (["explain", "absent.log"], "No such file"),
        (["report", "."], "is not a run folder"),
    ],
)
def test_bad_usage_is_status_2_and_leaves_nothing(crashladder, arguments, said):
    status, _, errors = crashladder(*arguments)
    assert (status, list(Path().iterdir())) == (2, [])
    assert said in errors


@pytest.mark.parametrize(
    ("address", "said"), [("ssh://elsewhere.invalid", "is remote"), ("unix://absent.sock", "no Docker engine answers")]
)
def test_a_missing_or_remote_engine_is_status_125(crashladder, monkeypatch, address, said):
    monkeypatch.setenv("DOCKER_HOST", address)
    status, output, _ = crashladder("run", "h200-short-draft", "--set", "needs={}")
    assert status == 125
    assert said in output


def test_our_own_bug_is_neither_0_nor_1_and_stops_the_server(rig, crashladder, monkeypatch):
    monkeypatch.setattr("harness.probe.player.cache_salt", lambda *arguments: 1 / 0)
    status, _, errors = crashladder("run", rig.write(), "--out", rig.out)
    assert status == 70
    assert "a bug in crashladder" in errors
    assert not harness.load_result(rig.out).findings[0].saw_failure


def test_the_demo_says_where_it_cannot_run(crashladder, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "ppc64le")
    status, _, errors = crashladder("demo")
    assert status == 125
    assert "x86-64" in errors
    assert "crashladder examples" in errors


def test_an_example_that_needs_the_demo_says_so(crashladder):
    _, stdout, stderr = crashladder("run", "cpu-short-draft")
    assert ("crashladder demo --setup-only" in stdout, "installing" in stderr) == (True, False)


def test_every_example_is_listed_printed_and_valid(crashladder):
    names = [line.split()[0] for line in crashladder("examples")[1].splitlines()]
    assert len(names) >= 6
    for name in names:
        Path("copy.yaml").write_text(crashladder("examples", name)[1])
        assert json.loads(crashladder("check", "copy.yaml", "--json")[1])["scenario"] == name


def test_explain_reads_standard_input():
    done = command("explain", "-", "--json", input="IndexError: index out of range in self\n")
    found = json.loads(done.stdout)
    assert (done.returncode, found["kind"], found["exception"], found["function"]) == (
        0,
        "python-exception",
        "IndexError",
        None,
    )


def test_help_loads_no_heavy_library():
    profile = support.command("--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    loaded = {line.rpartition("|")[2].strip() for line in profile.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"openai", "pandas", "docker", "httpx", "pydantic", "huggingface_hub"}


def test_help_groups_the_commands_and_the_options(crashladder):
    commands = crashladder("--help")[1]
    assert commands.index("From a report to a fix") < commands.index("reduce") < commands.index("Watch for new")
    options = crashladder("run", "--help")[1]
    assert options.index("--out") < options.index("Suites") < options.index("--shard")


def test_the_report_command_renders_a_saved_run():
    shown = command("report", ROOT / "results/example", "--format", "csv")
    assert (shown.returncode, "497" in shown.stdout) == (0, True), shown.stderr


@pytest.mark.parametrize("arguments", [["report", ROOT / "results/example"], ["examples"]])
def test_output_that_cannot_be_written_is_an_error(monkeypatch, capsys, arguments):
    monkeypatch.setattr(sys, "argv", ["crashladder", *map(str, arguments)])
    with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert cli._run_command() == 125
    assert "cannot write to standard output: No space left" in capsys.readouterr().err


def test_a_run_whose_report_cannot_be_written_does_not_succeed(rig):
    rig.run(ladder=None)
    (rig.out / "report.md").unlink()
    (rig.out / "report.md").mkdir()
    done = command("run", rig.file, "--out", rig.out, "--resume")
    assert (done.returncode, "cannot write" in done.stdout) == (125, True)
