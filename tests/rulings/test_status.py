"""Which exit status each outcome earns, and what keeps a search without a failure from 0."""

import pytest

from harness.base.errors import ExitStatus
from harness.records.followups import Ruling
from harness.records.hunt import Coverage
from harness.records.result import Comparison, Death
from harness.rulings.comparisons import against
from harness.rulings.status import exit_status, of_check, of_findings, of_hunt
from harness.scenario.schema import Expectation
from tests.rulings.findings import boundary, clean, row


def test_only_these_outcomes_and_rulings_earn_0():
    green = [each for each in (*Comparison, *Ruling) if exit_status([each]) == 0]
    assert list(map(repr, green)) == list(
        map(repr, [Comparison.AS_EXPECTED, Comparison.KNOWN, Ruling.FIXED, Ruling.UNHARMED])
    )


@pytest.mark.parametrize(
    ("verdicts", "status"),
    [
        ([], 125),
        ([Comparison.SKIPPED], 125),
        ([Comparison.SKIPPED, Comparison.KNOWN], 0),
        ([Comparison.KNOWN, Comparison.NOT_TESTED], 125),
        ([Comparison.NOT_TESTED, Comparison.DRAFTING_STOPPED], 1),
        ([Comparison.FIXED], 1),
        ([Ruling.FIXED, Ruling.NOTHING_CHANGED], 125),
        ([Ruling.GARBAGE, Ruling.MOVED], 1),
        ([ExitStatus.USAGE, Comparison.NOT_TESTED], 2),
        ([ExitStatus.INTERNAL_ERROR, Comparison.REGRESSED], 70),
        (list(of_check(warnings=0, unread_configs=0)), 0),
        (list(of_check(warnings=0, unread_configs=1)), 125),
        (list(of_check(warnings=1, unread_configs=1)), 1),
        (list(of_hunt([], [Coverage(variant={}, covered=5, not_reached=9)], gave_up=False)), 0),
        (list(of_hunt([], [Coverage(variant={}, covered=5)], gave_up=True)), 125),
        (list(of_hunt([], [Coverage(variant={}, covered=5, unserved={"prompt 9": "400"})], gave_up=False)), 125),
        (list(of_hunt([], [Coverage(variant={})], gave_up=False)), 125),
    ],
)
def test_the_worst_verdict_gives_the_status(verdicts, status):
    assert (exit_status(verdicts), exit_status(verdicts, interrupted=True)) == (status, 130)


REFUSED = {"tested": [row(100), row(9000, passes=0, note="HTTP 400")], "untested": [9000]}
EXPECTED = {"as_expected": True}
RUNS = {
    "all was served": (clean(100), 0),
    "a rung was refused": (clean(**REFUSED), 125),
    "it was too long, and the longest passed": (clean(**REFUSED, too_long=[9000]), 0),
    "a rung was empty at times": (clean(tested=[row(100, unserved=1)]), 125),
    "lines of a replay were rejected": (clean(tested=[row(100, rejected=1)]), 125),
    "a death was cleared": (clean(100, deaths=[Death(boot=1, value=100, detail="", cleared=True)]), 0),
    "a death was not": (clean(100, deaths=[Death(boot=1, value=100, detail="", cleared=False)]), 125),
    "restarts cannot be seen": (clean(100, shows_restarts=False), 125),
    "a fix is in doubt": (clean(100, fix_doubt="speculation is off"), 125),
    "a failure": (boundary(100), 1),
    "the expected failure": (boundary(100, **EXPECTED), 0),
    "the expected failure, and a refused rung": (boundary(100, **EXPECTED, **REFUSED), 125),
    "the expected failure, and work was dropped": (boundary(100, **EXPECTED, dropped="--minimize"), 125),
}


@pytest.mark.parametrize(("finding", "status"), RUNS.values(), ids=RUNS)
def test_a_run_earns_0_only_for_what_it_tested(finding, status):
    outcome = against(finding, [Expectation(fails_at=100)] if finding.as_expected else [])
    assert exit_status(of_findings([finding.model_copy(update={"outcome": outcome})])) == status
