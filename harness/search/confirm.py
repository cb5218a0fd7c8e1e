"""What an answer must have been seen to do before it is confirmed, and the probes that show it.

Its probability must reach the stated level. Beside that, each side must have been seen on a server that had run
nothing else, the failing side on two boots, and the passing side `repeats` times. On a server axis no boot can hold
both sides, so the passing side needs several boots of its own.
"""

from collections.abc import Iterator
from dataclasses import replace

from harness.base.terms import Variation
from harness.records.problem import Purpose
from harness.search import bisection
from harness.search.answer import CONFIDENCE, Answer, best_answer
from harness.search.evidence import Evidence
from harness.search.explanations import Sample
from harness.search.model import NextProbe
from harness.search.noisy import is_open

# Each try costs a boot. Ten find a failure that comes 3 times in 10, 97% of the time.
_MOST_TRIES = 10
_MOST_LIVE_PASSES = 16
# Passes that cost no boot are taken until luck is this unlikely, so that no one kind of fault uses up the whole margin.
_LUCK = 0.002
_MANY_BUILDS = 8
_ANOTHER_BOOT = -1


def is_confirmed(evidence: Evidence, answer: Answer) -> bool:
    """Return True if nothing more is needed to confirm the answer."""
    missing = [*passing_side(evidence, answer), *failing_side(evidence, answer)]
    return not missing and is_closed(evidence, answer) and is_probable(evidence, answer)


def is_closed(evidence: Evidence, answer: Answer) -> bool:
    """Return True if no value is left to try between the two sides. A band is not narrowed."""
    if answer.is_band or answer.passes_at is None:
        return True
    return bisection.value_between(evidence, answer.passes_at, answer.fails_at) is None


def is_probable(evidence: Evidence, answer: Answer) -> bool:
    """Return True if the answer has reached the stated level, or claims nothing that chance could undo."""
    only_what_was_seen = answer.passes_at is None and (not evidence.mixed or len(evidence.problem.rungs) == 1)
    return answer.confidence >= CONFIDENCE or only_what_was_seen or (evidence.certain and not evidence.mixed)


def boots_to_pass(evidence: Evidence) -> int:
    """Return on how many boots a value must pass where each value has its own server."""
    if evidence.certain or evidence.steady:
        return 1 if evidence.certain else 2
    # A long bisection takes one boot's word for many passes, and any of those may have been an immune boot.
    rungs = evidence.problem.rungs
    return 5 if evidence.problem.versions and rungs[-1] - rungs[0] >= _MANY_BUILDS else 3


def passing_side(evidence: Evidence, answer: Answer) -> Iterator[NextProbe]:
    """Yield the trials that the passing side still needs, the first to send first."""
    problem, value = evidence.problem, answer.passes_at
    if value is None:
        return
    if answer.variation == Variation.WARMTH:
        value = _next_fresh(evidence, value, answer.direction)
    boots = boots_to_pass(evidence) if problem.needs_boot or problem.accumulates else 2 if answer.is_band else 1
    if not evidence.passed_fresh(value):
        yield NextProbe(value, Purpose.CONFIRM, fresh=True)
    if evidence.passes[value] < problem.repeats:
        yield NextProbe(value, Purpose.REPEAT, fresh=evidence.per_boot)
    if evidence.boots_passed(value) < boots:
        yield NextProbe(value, Purpose.CONFIRM, fresh=bool(evidence.passes_on_live_boot(value)))


def failing_side(evidence: Evidence, answer: Answer) -> Iterator[NextProbe]:
    """Yield the trials that the failing side still needs.

    An exact edge must fail twice at its own value, once on a fresh server. Where failures vary, a fresh server may
    fail at any value: that is enough to show that no earlier traffic is needed.
    """
    past = [f for f in evidence.failures if (f.value - answer.fails_at) * answer.direction >= 0]
    at_edge = [failure for failure in past if failure.value == answer.fails_at]
    farthest = max(past, key=lambda failure: failure.value * answer.direction)
    own = past if answer.is_band or (evidence.mixed and answer.passes_at is None) else at_edge
    boots = {evidence.observations[failure.index].boot for failure in own}
    again = own[-1]
    # A new prompt is the stronger test of an exact edge. Where failures vary, one that has failed is the cheaper.
    seed = again.seed if answer.variation else None
    if not any(failure.fresh for failure in (past if answer.variation else own)):
        first = farthest if answer.variation else again
        yield NextProbe(first.value, Purpose.CONFIRM, fresh=True, seed=first.seed if answer.variation else None)
    if len(boots) < 2:
        yield NextProbe(
            again.value,
            Purpose.CONFIRM,
            fresh=answer.variation != Variation.CHANCE or (evidence.last is not None and evidence.last.boot in boots),
            seed=seed,
        )


def whole_edge(evidence: Evidence, answer: Answer) -> NextProbe | None:
    """Return the side of an exact edge that the live server has not been sent, now that it is to be left anyway.

    A device fault's edge may be drawn anew on each boot. Passes on one boot and failures on another then look like an
    exact edge by chance. Both sides on one boot, and again on the next, do not.
    """
    problem, passes_at = evidence.problem, answer.passes_at
    is_device_like = evidence.example and evidence.example.fatal and not evidence.steady
    if not is_device_like or passes_at is None or problem.needs_boot or not (evidence.live and problem.can_restart):
        return None
    value = answer.fails_at if evidence.passes_on_live_boot(passes_at) else passes_at
    return NextProbe(value, Purpose.RECHECK) if is_open(evidence, value) else None


def sendable(evidence: Evidence, answer: Answer, trials: Iterator[NextProbe]) -> NextProbe | None:
    """Return the first of the trials that has not been tried too often.

    A server that cannot be restarted is fresh only after it has died, so the failing value goes to it first.
    """
    for trial in trials:
        if trial.fresh and evidence.live and not evidence.problem.can_restart:
            trial = replace(trial, value=answer.fails_at)
        tried = trial.purpose == Purpose.CONFIRM and evidence.tries(Purpose.CONFIRM, trial.value) >= _MOST_TRIES
        if is_open(evidence, trial.value) and not tried:
            return trial
    return None


def once_reproduced(evidence: Evidence, answer: Answer) -> Answer:
    """Return the answer as it would be if its failing side did what it still must."""
    if next(failing_side(evidence, answer), None) is None or answer.is_band:
        return answer
    return best_answer(evidence, [Sample(answer.fails_at, _ANOTHER_BOOT, True, True)])


def repeat_on_live_server(evidence: Evidence, answer: Answer, luck: float = _LUCK) -> NextProbe | None:
    """Return a trial that repeats the passing value on the live server, or None if it has passed often enough."""
    value = answer.passes_at
    if (
        value is None
        or evidence.per_boot
        or evidence.certain
        or not (evidence.is_live_at(value) and is_open(evidence, value))
    ):
        return None
    doubtful = evidence.passes[value] < _MOST_LIVE_PASSES and answer.posterior.of_luck(value) > luck
    return NextProbe(value, Purpose.REPEAT) if doubtful or evidence.passes[value] < evidence.problem.repeats else None


def before_failing(evidence: Evidence, trial: NextProbe) -> NextProbe:
    """Return the trial or, if its failure would leave only the confirmation, a repeat of the value below it first."""
    passes_at = max((value for value in evidence.passing_values if value < trial.value), default=None)
    if passes_at is None or evidence.last is None or evidence.mixed or not evidence.is_live_at(trial.value):
        return trial
    if trial.value - passes_at > evidence.problem.tolerance or not evidence.passed_fresh(passes_at):
        return trial
    failures = [Sample(trial.value, evidence.last.boot, False, True), Sample(trial.value, _ANOTHER_BOOT, True, True)]
    answer = best_answer(evidence, failures)
    return (repeat_on_live_server(evidence, answer) if answer.passes_at == passes_at else None) or trial


def _next_fresh(evidence: Evidence, passes_at: int, direction: int) -> int:
    """Return the middle one of the values that have only passed on a warm server, which bisects for the fresh edge."""
    side = sorted((v for v in evidence.passing_values if (passes_at - v) * direction >= 0), reverse=direction > 0)
    doubtful = next((n for n, value in enumerate(side) if evidence.passed_fresh(value)), len(side))
    return side[doubtful // 2]
