"""From events to a run's state, and from that to a finding's bracket and case."""

from dataclasses import astuple

import pytest

from harness.journal.cases import clearance_of, probes_to_repeat
from harness.journal.findings import outline
from harness.journal.state import EndedProbe, RunState
from harness.records import events
from harness.records.environment import Host
from harness.records.failure import Failure
from harness.records.outcome import Outcome
from harness.records.problem import Problem
from harness.records.result import Finding, Rate
from harness.search.verdicts import Verdict

PASS, CRASH = Outcome(status="pass"), Outcome.failed(Failure(symptom="crash", kind="segfault"))
PLAN = events.Planned(variant=0, problem=Problem((100, 900)), arithmetic={500: "500 > 499"})
HOST = Host(machine="a", boot="b")


def probe(value):
    return events.Probe(variant=0, position=value, value=value, purpose="rung", seed=value)


def state_after(*later):
    about = {"version": "0", "time": "", "runtime": "process", "scenario": {}, "axis": "prompt_tokens"}
    booting = [events.Booting(boot=boot, mark="", probe=probe(100)) for boot in (1, 2)]
    return RunState([events.Started(host=HOST, variants=[{}], **about), PLAN, *booting, *later])


def test_an_outcome_goes_to_the_probe_with_its_number():
    sent = [events.ProbeSent(number=n, boot=n, fresh=True, probe=probe(value)) for n, value in ((1, 900), (2, 300))]
    state = state_after(*sent, events.ProbeEnded(number=1, outcome=CRASH))
    assert list(state.in_flight) == [2]
    state.add(events.ProbeEnded(number=2, outcome=PASS))
    assert [(seen.value, seen.boot, seen.outcome) for seen in state.scored_probes(0)] == [
        (900, 1, "fail"),
        (300, 2, "pass"),
    ]


def test_resuming_forgets_only_what_was_untestable():
    outcomes = (Outcome.untestable("no room", lasting=True), CRASH)
    ended = [events.NotReady(boot=boot, probe=probe(100), outcome=each) for boot, each in enumerate(outcomes, 1)]
    assert [seen.outcome for seen in state_after(*ended).scored_probes(0)] == ["skip", "fail"]
    assert [seen.outcome for seen in state_after(*ended, events.Resumed(time="", host=HOST)).scored_probes(0)] == [
        "fail"
    ]


@pytest.mark.parametrize(
    ("verdict", "matches", "gap", "small_values_fail"),
    [
        (Verdict("boundary", 499, 500), "500 > 499", False, False),
        (Verdict("boundary", 500, 501), None, False, False),
        (Verdict("boundary", 498, 502), "500 > 499", True, False),
        (Verdict("boundary", 500, 499), None, False, True),
        (Verdict("inconclusive", 100, 900), None, True, False),
        (Verdict("always-fails", None, 500), None, False, False),
    ],
)
def test_what_may_be_said_of_a_bracket(verdict, matches, gap, small_values_fail):
    finding = outline({}, "prompt_tokens", PLAN, verdict)
    assert (finding.matches, finding.gap, finding.small_values_fail) == (matches, gap, small_values_fail)


@pytest.mark.parametrize(
    ("fields", "values"),
    [({}, [100]), ({"answered_first": True}, [900]), ({"conclusion": "cumulative"}, [200, 900, 100])],
)
def test_the_probes_that_a_case_repeats(fields, values):
    sent = [(200, PASS, 1), (900, PASS, 1), (700, PASS, 2), (100, CRASH, 1)]
    probes = [EndedProbe(probe(value), outcome, boot) for value, outcome, boot in sent]
    finding = Finding(**{"variant": {}, "axis": "prompt_tokens", "conclusion": "boundary", "boot": 1} | fields)
    assert [ended.probe.value for ended in probes_to_repeat(finding, probes, probes[-1:])] == values


@pytest.mark.parametrize(
    ("failure", "requests", "boots", "variation", "needed"),
    [
        (("boot", "config-error"), (2, 2), (2, 2), None, (1, 1, True)),
        (("boot", "python-exception"), (2, 2), (2, 2), None, (2, 1, True)),
        (("boot", "nccl-error"), (2, 2), (2, 2), None, (3, 1, True)),
        (("crash", "python-exception"), (2, 2), (2, 2), None, (1, 4, True)),
        (("crash", "python-exception"), (2, 2), (0, 0), None, (1, 4, True)),
        (("crash", "python-exception"), (9, 30), (9, 9), "chance", (1, 16, True)),
        (("crash", "python-exception"), (6, 30), (6, 8), "boot", (4, 2, True)),
        (("crash", "illegal-memory-access"), (2, 2), (2, 2), None, (3, 4, True)),
        (("crash", "illegal-memory-access"), (1, 31), (1, 4), None, (12, 284, False)),
    ],
)
def test_the_boots_and_passes_that_show_a_failure_to_be_gone(failure, requests, boots, variation, needed):
    rates = {
        name: Rate(failures=a, trials=b) for name, (a, b) in {"failure_rate": requests, "boot_rate": boots}.items()
    }
    failure = Failure(symptom=failure[0], kind=failure[1])
    finding = Finding(variant={}, axis=None, conclusion="flaky", failure=failure, variation=variation, **rates)
    assert astuple(clearance_of(finding)) == needed
