"""Scenarios with a `hunt` block, in suites and alone, against the stand-in."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

import harness
from harness.commands.hunt import options
from harness.scenario.load import as_data
from tests.forked import command

# Few options and edges fit these settings, so that a whole hunt is short.
SHORT = {
    "server": {"max_model_len": 300, "args": {"max-num-seqs": 2}},
    "request": {"prompt_tokens": 100, "max_tokens": 4, "api": "completions", "temperature": 0, "stream": True},
    "ladder": None,
}
BUG = "'top_k' in body"


@pytest.fixture(autouse=True)
def _few_options(monkeypatch):
    monkeypatch.setattr(options, "GENERATION", [each for each in options.GENERATION if each.name in {"top_k", "stop"}])


def night(out, **given):
    return harness.run_suite(["suite"], out=f"results/{out}", **given)


def text(suite, name):
    return (suite.folder / name).read_text()


def totals(suite):
    root = ElementTree.parse(suite.folder / "junit.xml").getroot()
    return suite.exit_status, *(int(root.get(name)) for name in ("failures", "errors", "skipped"))


def test_a_bug_is_red_every_night_until_it_is_named_as_known(rig):
    rig.add("hunted", BUG, hunt=True, **SHORT)
    rig.add("plain")
    first, again = night(0), night(1)
    rig.add("hunted", BUG, hunt=True, known={"exception": "IndexError"}, **SHORT)
    second = night(2)
    assert (totals(first), totals(again), totals(second)) == ((1, 1, 0, 0), (1, 1, 0, 0), (0, 0, 0, 0))
    assert [suite.entries[0].outcomes for suite in (first, second)] == [["regressed"], ["as-expected"]]
    assert first.entries[0].hunt.seed != second.entries[0].hunt.seed
    assert ("**New.**" in text(first, "summary.md"), "Known." in text(second, "junit.xml")) == (True, True)
    assert "**Not dealt with.**" in text(again, "summary.md")
    summary = text(second, "summary.md")
    assert ("Known." in summary, "New." in summary, "Covered " in summary) == (True, False, True)
    links = re.findall(r"\]\((.*?)\)", summary)
    assert [(second.folder / link).is_file() for link in links] == [True] * 3

    (second.folder / "hunted/hunt.json").unlink()  # as if it had been killed
    assert list(harness.history("results")["scenario"]) == ["plain"] * 3
    alone = command("run", "suite/hunted.yaml", "--history", "results", "--out", "alone")
    assert (alone.returncode, "1 bug, 1 known" in alone.stdout) == (0, True), alone.stderr


def test_a_known_bug_that_a_whole_hunt_did_not_meet_is_red_once_it_is_back(rig):
    rig.add("hunted", f"{BUG} and env['OPEN'] == '1'", hunt=True, known={"exception": "IndexError"}, **SHORT)
    assert [night(n, settings={"env.OPEN": each}).exit_status for n, each in enumerate("1011")] == [0, 0, 1, 1]


def test_a_hunt_that_ran_before_and_is_skipped_is_not_tested(rig):
    rig.add("hunted", hunt=True, **SHORT)
    rig.add("plain")
    assert [night(n, settings=each).exit_status for n, each in enumerate([{}, {"needs.gpus": 64}])] == [0, 125]


def test_workers_hunt_within_the_suites_limits_and_know_the_history(rig):
    rig.add("a", "True", hunt={"max_boots": 9, "seed": 0}, **SHORT)
    rig.add("b", "True", hunt={"max_boots": 1}, known={"exception": "IndexError"}, **SHORT)
    harness.run_suite(["suite/b.yaml"], out="elsewhere")
    suite = night(1, jobs=2, max_boots=1, history="elsewhere")
    assert [(entry.hunt.boots, entry.hunt.finds[0].known) for entry in suite.entries] == [(1, False), (1, True)]
    assert (suite.exit_status, suite.entries[0].hunt.seed) == (1, 0)
    assert suite.entries[1].outcomes == ["not-tested"], "the known failure kept it from covering anything"


def test_a_resumed_suite_keeps_the_seed_and_what_was_spent(rig):
    rig.add("hunted", BUG, hunt={"max_boots": 1}, **SHORT)
    first, again = night(1), night(1, resume=True)
    assert (first.exit_status, again.exit_status, len(rig.seen("boot"))) == (1, 1, 1)
    (entry,) = night(1, resume=True, settings={"hunt.max_boots": 20}).entries
    assert (entry.hunt.seed, [find.known for find in entry.hunt.bugs]) == (first.entries[0].hunt.seed, [False])


def test_a_hunt_whose_time_is_over_is_green_and_is_not_repeated(rig):
    rig.add("hunted", hunt={"max_time": 4}, **SHORT)
    first, again = night(1), night(1, resume=True)
    assert (totals(first), totals(again), len(rig.seen("boot"))) == ((0, 0, 0, 0), (0, 0, 0, 0), 1)


def test_a_hunt_that_could_not_test_is_not_green(rig):
    rig.add("elsewhere", hunt={}, needs={"gpus": 64}, **SHORT)
    rig.add("refused", {"when": "True", "do": "die at boot", "log": "refusal"}, hunt={}, **SHORT)
    Path("results/0/refused").mkdir(parents=True)
    Path("results/0/refused/hunt.json").write_text("[")
    suite = night(1, history="results")
    assert (totals(suite), "could not be read" in suite.notes[0]) == ((125, 0, 1, 1), True)
    entries = json.loads(text(suite, "suite.json"))["entries"]
    assert [(each["hunts"], *each["outcomes"]) for each in entries] == [(True, "skipped"), (True, "not-tested")]


def test_nothing_runs_a_hunting_scenario_without_hunting(rig):
    file = rig.add("hunted", BUG, hunt={"max_boots": 1}, **SHORT)
    with pytest.raises(harness.UsageError, match="has a hunt block"):
        harness.run(harness.load_scenario(file))
    assert "cannot hunt" in command("run", file, "--git-bisect").stderr
    assert "hunts" in harness.check(harness.load_scenario(file)).notes[-1]
    said = command("-q", "-p", "no:cacheprovider", "suite", "--crashladder", program=pytest.main).stdout
    assert ("1 failed" in said, "1 failure not confirmed" in said) == (True, True)


@pytest.mark.parametrize(
    ("written", "settings", "saved"),
    [
        (None, {}, None),
        (True, {}, True),
        ({}, {}, True),
        ({"seed": 0}, {}, {"seed": 0}),
        (True, {"hunt.max-time": "2m"}, {"max_time": 120}),
        (None, {"hunt": "on"}, True),
        ({"seed": 1}, {"hunt": False}, None),
    ],
)
def test_the_block_is_read_and_saved(rig, written, settings, saved):
    scenario = harness.load_scenario(rig.write(hunt=written), settings)
    data = as_data(scenario)
    assert (data.get("hunt"), "hunt" in data) == (saved, saved is not None)
    assert harness.Scenario.model_validate(data).hunt == scenario.hunt


@pytest.mark.parametrize(("written", "said"), [("1h", "such as {max_time"), ({"max_tim": 1}, "did you mean")])
def test_a_mistake_in_the_block_is_named(rig, written, said):
    with pytest.raises(harness.UsageError, match=said):
        harness.load_scenario(rig.write(hunt=written))
