"""No mark that is planted in a private place reaches anything that is for posting."""

import json
import re
import stat
from pathlib import Path

import pytest
from matplotlib.text import Text

import harness
from tests.forked import command
from tests.public.marks import Marks, for_posting, rendered, renderers, takes_a_view
from tests.support import AROUND_113, ROOT, STANDIN

SEEDS = range(2)
QUOTES_AT_ONCE = {"VLLM_ECHO_AT_ONCE": "1"}


@pytest.fixture(params=SEEDS)
def marks(request):
    return Marks(request.param)


@pytest.fixture
def planted(rig, marks, monkeypatch, tmp_path):
    """Return a function that writes a scenario with marks all over, whose server echoes them."""
    host, variables = marks.move_host(monkeypatch, tmp_path), marks.variables()
    monkeypatch.setenv("STANDIN_HOST", host)
    monkeypatch.setenv("STANDIN_IPV4", marks.ipv4("a peer"))
    monkeypatch.setenv("STANDIN_IPV6", f"fd00:{marks.draw('IPv6', 'abcdef', 4)}::1")
    marks.places["fd00:"] = marks.places.popitem()[1]
    monkeypatch.setenv("STANDIN_ENGINE", "tests.public.echo")
    monkeypatch.setenv("STANDIN_ECHOED", " ".join([*variables, "OF_THE_SHELL", "IN_COMMAND", "CASE", "CURE"]))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    server = {"command": ["env", f"IN_COMMAND={marks.any('the command')}", *STANDIN], "args": marks.flags()}
    server["args"]["download-dir"] = str(Path.home() / "models")

    def write(fails, env=(), **blocks):
        return rig.write(server=server, env=variables | {"VLLM_ECHO_FAILS": fails} | dict(env), **blocks)

    return write


@pytest.fixture
def drawn(monkeypatch):
    """Each text that a chart is given."""
    texts, set_text = [], Text.set_text
    monkeypatch.setattr(Text, "set_text", lambda self, text: texts.append(str(text)) or set_text(self, text))
    return texts


@pytest.fixture
def export_secrets(marks, monkeypatch):
    """Return a function that sets each secret which a run's saved scenario names, to one more mark."""

    def export(folder):
        for name in re.findall(r"\$\{(\w+)\}", Path(folder, "scenario.yaml").read_text()):
            monkeypatch.setenv(name, marks.strong(name))

    return export


def tables(*arguments):
    done = {format: command(*arguments, "--format", format) for format in ("md", "csv", "json")}
    assert [each.returncode for each in done.values()] == [0] * 3
    return {f"{arguments[0]} as {format}": each.stdout for format, each in done.items()}


def logs_of(folder):
    return {"logs": "".join(each.read_text() for each in Path(folder).rglob("*.log"))}


def test_every_renderer_takes_a_public_view():
    found = list(renderers())
    assert len(found) > 10
    assert [function for function, kind in found if not takes_a_view(kind)] == []


@pytest.mark.charts
def test_a_run_and_its_history_post_no_setting_and_no_place(planted, marks, drawn):
    matrix = {"env.CASE": [marks.any("a matrix"), marks.any("a matrix")]}
    folder = Path.home() / "results"
    scenario = harness.load_scenario(planted("prompt > 112", ladder=AROUND_113, matrix=matrix))
    result = harness.run(scenario, out=folder / "run")
    assert [(each.passes_at, each.fails_at) for each in result.findings] == [(112, 113)] * 2
    assert len(marks.found_in(logs_of(folder))) > 15  # the server did echo them

    outputs = for_posting(folder) | tables("history", folder) | tables("compare", folder) | {"charts": " ".join(drawn)}
    marks.assert_none_in(outputs)
    assert "prompt_tokens" in outputs["charts"]
    for shown in ("KeyError", "cannot find the block", "NixlConnector", "6379", "${PGPASSWORD}", "lines left out"):
        assert shown in outputs["run/report.md"]


def test_a_verification_and_a_reduction_post_none(planted, marks, export_secrets):
    run = harness.run(harness.load_scenario(planted("prompt > 112", ladder=AROUND_113)), out="results/run")
    export_secrets(run.folder)
    verified = harness.verify(run.folder, {"env.CURE": marks.any("a change")}, out="results/verified")
    reduced = harness.reduce(run.folder, out="results/reduced", max_boots=6)
    assert (verified.exit_status, reduced.shows_reduced_bug) == (1, True)
    marks.assert_none_in(for_posting("results") | rendered(verified, run))


def test_a_suite_posts_none_of_an_edit_since_the_night_before(planted, marks):
    Path("results").mkdir()
    for night in ("first", "second"):
        settings = {"env.CASE": marks.any(f"the {night} night")}
        file = planted(f"prompt > 112 and {night == 'second'}", ladder=AROUND_113)
        suite = harness.run_suite([file], out=f"results/{night}", settings=settings, history="results")
    assert suite.exit_status == 1
    marks.assert_none_in(for_posting("results") | rendered(suite) | tables("compare", "results"))


def test_a_hunt_posts_none(planted, marks):
    scenario = harness.load_scenario(planted("'top_k' in body and 'prompt' in body", ladder={}))
    hunt = harness.hunt(scenario, out="results/hunt", seed=1, max_boots=8)
    assert hunt.bugs
    marks.assert_none_in(for_posting("results") | rendered(hunt))


def replay_of(marks, killer):
    """Ten chats, of which the eighth starts with the `killer` text."""
    chats = [marks.chat(killer * (line == 8)) for line in range(1, 11)]
    Path("chats.jsonl").write_text("".join(json.dumps(each) + "\n" for each in chats))
    return {"workload": {"replay": "chats.jsonl"}, "ladder": {}}


def test_a_replay_is_posted_with_generated_text_where_that_fails_alike(rig, planted, marks, export_secrets):
    scenario = harness.load_scenario(planted("prompt > 600", **replay_of(marks, "long " * 120)))
    result = harness.run(scenario, out="results/run")
    (finding,) = result.findings
    assert (finding.shrunk.lines, finding.shrunk.generated.fails_alike) == ([8], True)
    *_, captured, generated = rig.seen("request")
    assert generated["prompt"] == captured["prompt"]
    assert set(captured["body"]) - set(generated["body"]) == {"user", "request_id", "metadata"}

    export_secrets(result.folder)
    reduced = harness.reduce(result.folder, out="results/reduced", max_boots=8)
    assert reduced.shows_reduced_bug
    assert "replay" not in reduced.settings["workload"]
    outputs = for_posting("results") | tables("history", "results")
    marks.assert_none_in(outputs)
    assert "It fails alike with generated text" in outputs["run/report.md"]


def test_an_error_that_quotes_its_request_fails_alike_if_the_same_line_raises_it(planted, marks):
    scenario = harness.load_scenario(planted("prompt > 600", QUOTES_AT_ONCE, **replay_of(marks, "long " * 120)))
    assert harness.run(scenario, out="results/run").findings[0].shrunk.generated.fails_alike
    marks.assert_none_in(for_posting("results"))


def test_a_replay_that_needs_its_text_keeps_it_in_a_file_for_its_owner(planted, marks, export_secrets):
    done = command("run", planted("'§' in str(body)", QUOTES_AT_ONCE, **replay_of(marks, "§")), "--out", "results/run")
    assert done.returncode == 1
    export_secrets("results/run")
    reduced = harness.reduce("results/run", out="results/reduced", max_boots=6)
    assert reduced.shows_reduced_bug
    outputs = for_posting("results") | tables("history", "results")
    marks.assert_none_in(outputs)
    for said in (done.stdout, outputs["run/report.md"]):
        assert "It needs the recorded text or fields" in " ".join(said.split())

    chats = Marks(0)
    chats.places = {mark: place for mark, place in marks.places.items() if mark in Path("chats.jsonl").read_text()}
    every = {str(each): each.read_text(errors="replace") for each in Path("results").rglob("*") if each.is_file()}
    holders = {name for _, name in chats.found_in(every)}
    assert {"results/run/shrunk.jsonl", "results/run/journal.jsonl"} <= holders
    assert {stat.S_IMODE(Path(each).stat().st_mode) for each in holders} == {0o600}
