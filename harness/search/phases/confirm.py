"""Phase 3: send the probes that the answer still lacks under the rules in `confidence/rules.py`.

The passing side goes before the failing side, because it leaves its server up for the failure that follows.
"""

from collections.abc import Iterable
from dataclasses import replace

from harness.records.problem import Purpose
from harness.search.confidence import rules
from harness.search.confidence.answer import Answer, best_answer
from harness.search.confidence.explanations import ANOTHER_BOOT, Try
from harness.search.evidence.tally import Evidence
from harness.search.phases import extent, luck, noisy
from harness.search.probes import NextProbe

# Each try costs a boot. Ten find a failure that comes 3 times in 10, 97% of the time.
_MOST_TRIES = 10


def next_probe(evidence: Evidence) -> NextProbe | None:
    """Return the next probe that confirms the answer, or None once it is confirmed or never can be.

    A failure that is not the one in `look_for` (not `wanted`) is not confirmed.
    """
    if evidence.values.mixed:
        return None if noisy.is_only_another_bug(evidence) else _confirm_varying(evidence, best_answer(evidence))
    if not evidence.wanted:
        return None
    answer = best_answer(evidence)
    probe = _confirm_clean(evidence, answer)
    if probe is None or probe.fresh:  # this server is about to be left
        return _other_side_on_this_server(evidence, answer) or probe
    return probe


def _confirm_varying(evidence: Evidence, answer: Answer) -> NextProbe | None:
    """Return the next probe that confirms an answer where some value has both passed and failed, or None.

    The passing side comes first, then the test of whether the prompt decides, and then the failing side.
    """
    return (
        _first_sendable(evidence, answer, rules.passing_side_lacks(evidence, answer))
        or noisy.same_prompt(evidence, answer)
        or _first_sendable(evidence, answer, rules.failing_side_lacks(evidence, answer))
    )


def _confirm_clean(evidence: Evidence, answer: Answer) -> NextProbe | None:
    """Return the next probe that confirms an answer where each value has only passed or only failed, or None.

    In order: check that passes above a failure were not on immune boots; complete the passing side; rule out a lucky
    pass, a window and a period; raise the confidence if reproducing the failure would not be enough; and last, since it
    kills the server, reproduce the failure.
    """
    if probe := extent.fail_where_it_passed(evidence):
        return probe
    if probe := _first_sendable(evidence, answer, rules.passing_side_lacks(evidence, answer)):
        # A fresh server replaces the live one, which may as well be used for a failure first.
        return (_failure_at_no_cost(evidence, answer) or probe) if probe.fresh else probe
    # What else is needed is judged as if the failure had already been reproduced, since that is still to come.
    expected = _once_reproduced(evidence, answer)
    if probe := luck.repeat_passing_side(evidence, expected) or extent.try_exception(evidence):
        return probe
    if not rules.is_probable(evidence, expected) and (probe := noisy.most_telling(evidence, answer)):
        return probe
    return _first_sendable(evidence, answer, rules.failing_side_lacks(evidence, answer))


def _failure_at_no_cost(evidence: Evidence, answer: Answer) -> NextProbe | None:
    """Return a probe that may kill the live server, which costs nothing since that is about to be replaced anyway.

    It is a test for a window or a period if one is due, or else a repeat of a fatal failure. Return None if neither is,
    or if no server is up that takes any value.
    """
    if not (evidence.live and evidence.axis.shares_server):
        return None
    if probe := extent.try_exception(evidence):
        return probe
    return NextProbe(answer.fails_at, Purpose.REPEAT) if evidence.fatal else None


def _once_reproduced(evidence: Evidence, answer: Answer) -> Answer:
    """Return the answer as it would be after one more failure on a fresh server, if it still needs such a failure."""
    if not any(rules.failing_side_lacks(evidence, answer)):
        return answer
    return best_answer(evidence, imagined=[Try(answer.fails_at, ANOTHER_BOOT, fresh=True, failed=True)])


def _other_side_on_this_server(evidence: Evidence, answer: Answer) -> NextProbe | None:
    """Return a probe so that the live server sees both sides of a device fault's edge: the passing side first.

    Such an edge may be drawn anew on each boot. Passes on one boot and failures on another then look like an exact edge
    by chance. Both sides on one boot, and again on the next, do not. Return None for a failure that is steady or leaves
    the server alive, or if this server cannot take both values.
    """
    if answer.passes_at is None or evidence.steady or not evidence.fatal:
        return None
    if not (evidence.live and evidence.axis.shares_server and evidence.axis.can_restart):
        return None
    value = answer.fails_at if evidence.passes_on_live_boot(answer.passes_at) else answer.passes_at
    return NextProbe(value, Purpose.RECHECK) if evidence.can_probe(value) else None


def _first_sendable(evidence: Evidence, answer: Answer, probes: Iterable[NextProbe]) -> NextProbe | None:
    """Return the first of the probes whose value can be tested and has not been tried too often, or None.

    A server that cannot be restarted is fresh only after it has died. So a probe that needs a fresh one is changed to
    the failing value, to kill it.
    """
    for probe in probes:
        if probe.fresh and not evidence.can_get_fresh_server:
            probe = replace(probe, value=answer.fails_at)
        is_used_up = probe.purpose == Purpose.CONFIRM and evidence.tries(Purpose.CONFIRM, probe.value) >= _MOST_TRIES
        if evidence.can_probe(probe.value) and not is_used_up:
            return probe
    return None
