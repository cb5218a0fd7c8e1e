"""A damaged or crafted run folder is refused or rendered, and none of its text becomes markup or a command."""

import json
import subprocess
import warnings
from contextlib import suppress
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import harness
from harness.report.history_views import as_csv, history_page
from tests.robustness.mutation import EFFORT, MARKUP, damaged_data, places, replaced, seeds
from tests.support import ROOT, journal

SAVED = ROOT / "tests/released/format-1"
RUNS = [SAVED / name for name in ("minimize", "matrix", "replay", "docker", "failed-boot", "unfinished", "control")]


def rendered(events):
    """Return each format of a run with these events, as far as crashladder does not refuse it."""
    Path("run").mkdir(exist_ok=True)
    Path("run/journal.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    found = {}
    with suppress(harness.CrashladderError):
        result = harness.load_result("run")
        for form in ("md", "html", "csv", "json", "junit", "sh"):
            found[form] = harness.render(result, form)
    return found


def require_inert(found):
    assert "<img src=x>" not in MarkdownIt("commonmark").enable("table").render(found.get("md", ""))
    assert "<img src=x>" not in found.get("html", "")
    if "rm planted" in found.get("sh", ""):
        # Bash prints a function without its comments, and with each command on an indented line.
        parsed = subprocess.run(["bash", "--pretty-print"], input=found["sh"], capture_output=True, text=True)
        assert not any(line.strip().startswith("rm planted") for line in (found["sh"] + parsed.stdout).splitlines())


def test_damaged_journals():
    for dice in seeds(60):
        events = journal(dice.choice(RUNS))
        kind = dice.choice(sorted({event["event"] for event in events}))
        index = dice.choice([n for n, event in enumerate(events) if event["event"] == kind])
        events[index : index + 1] = dice.choice([[], [events[index]] * 2, *[[damaged_data(events[index], dice)]] * 8])
        require_inert(rendered(events))


@pytest.mark.parametrize("run", RUNS if EFFORT > 1 else RUNS[3:4], ids=lambda run: run.name)
def test_no_text_of_a_journal_becomes_markup_or_a_command(run):
    events = journal(run)
    assert set(rendered(events)) >= {"md", "html"}
    fields = {(event["event"], path) for event in events for path in places(event) if path != ("event",)}
    for kind, path in sorted(fields, key=str)[:: 1 if EFFORT > 1 else 5]:
        print(kind, path)
        crafted = [replaced(e, path, MARKUP) if e["event"] == kind and path in places(e) else e for e in events]
        require_inert(rendered(crafted))


def test_damaged_results_are_left_out_of_a_history():
    saved = json.loads((SAVED / "docker/result.json").read_text())
    Path("runs/a").mkdir(parents=True)
    for dice in seeds(25):
        Path("runs/a/result.json").write_text(json.dumps(damaged_data(saved, dice)))
        with suppress(harness.CrashladderError), warnings.catch_warnings(action="ignore"):
            frame = harness.history("runs")
            assert isinstance(as_csv(frame) + history_page(frame, 10), str)
