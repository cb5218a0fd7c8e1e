"""The rules of confirmation: what an answer must have been seen to do, and the probes that it still lacks.

Its probability must reach the stated level. Beside that, each side must have been seen on a server that had run
nothing else, the failing side on two boots, and the passing side `repeats` times. Where no boot can hold both sides,
the passing side needs several boots of its own.
"""

from collections.abc import Iterator

from harness.base.terms import Variation
from harness.records.problem import Purpose
from harness.search.confidence.answer import Answer
from harness.search.evidence.blame import Failed
from harness.search.evidence.tally import Evidence
from harness.search.probes import NextProbe

CONFIDENCE = 0.99  # nothing is confirmed below this


def is_confirmed(evidence: Evidence, answer: Answer) -> bool:
    """Return True if nothing more is needed to confirm the answer."""
    lacking = [*passing_side_lacks(evidence, answer), *failing_side_lacks(evidence, answer)]
    return not lacking and is_closed(evidence, answer) and is_probable(evidence, answer)


def is_closed(evidence: Evidence, answer: Answer) -> bool:
    """Return True if no value is left to try between the two sides. A band is not narrowed."""
    if answer.is_band or answer.passes_at is None:
        return True
    return evidence.axis.value_between(evidence.values, answer.passes_at, answer.fails_at) is None


def is_probable(evidence: Evidence, answer: Answer) -> bool:
    """Return True if the answer's confidence is high enough, or if it needs none.

    It needs none if it names no passing value or the failure is a refusal (`certain`), as long as no value has both
    passed and failed. Once one has, only a ladder of one rung, with no passing side, needs none.
    """
    if answer.confidence >= CONFIDENCE:
        return True
    if evidence.values.mixed:
        return answer.passes_at is None and len(evidence.axis.rungs) == 1
    return answer.passes_at is None or evidence.certain


def passing_side_lacks(evidence: Evidence, answer: Answer) -> Iterator[NextProbe]:
    """Yield the probes that the answer's passing value still needs, in the order to send them.

    It must pass on a fresh server, pass `repeats` times, and pass on enough boots. Where the edge moves as the server
    warms, passes on a warm server prove little, so the value is one that bisects for a fresh server's edge.
    """
    value = answer.passes_at
    if value is None:
        return
    if answer.variation == Variation.WARMTH:
        value = _next_to_try_fresh(evidence, value, answer.direction)
    if not evidence.passed_fresh(value):
        yield NextProbe(value, Purpose.CONFIRM, fresh=True)
    if evidence.passes[value] < evidence.goal.repeats:
        yield NextProbe(value, Purpose.REPEAT, fresh=evidence.per_boot)
    if evidence.boots_passed(value) < _boots_to_pass(evidence, answer):
        yield NextProbe(value, Purpose.CONFIRM, fresh=evidence.passes_on_live_boot(value) > 0)


def _boots_to_pass(evidence: Evidence, answer: Answer) -> int:
    """Return on how many boots the passing side must pass.

    Where one server takes any value, one is enough. A band needs two, since its edge may move from boot to boot.
    """
    if not evidence.axis.shares_server:
        return evidence.boots_to_pass
    return 2 if answer.is_band else 1


def _next_to_try_fresh(evidence: Evidence, passes_at: int, direction: int) -> int:
    """Return the next value to try on a fresh server, where the edge differs between fresh and warm servers.

    From `passes_at` away from the edge, some values have passed only on a warm server. The middle one of those bisects
    for the fresh edge. If `passes_at` has itself passed fresh, it is returned.
    """
    passing_side = [value for value in evidence.values.passing if (passes_at - value) * direction >= 0]
    passing_side.sort(key=lambda value: abs(passes_at - value))
    only_warm_count = next(
        (count for count, value in enumerate(passing_side) if evidence.passed_fresh(value)), len(passing_side)
    )
    return passing_side[only_warm_count // 2]


def failing_side_lacks(evidence: Evidence, answer: Answer) -> Iterator[NextProbe]:
    """Yield the probes that the failing side still needs: a failure on a fresh server, and one on a second boot.

    An exact edge must fail at its own value, and with a new prompt, which is the stronger test. Where failures vary, a
    prompt that has failed is sent again, since that takes fewer tries. The fresh failure may then be at any value on
    the failing side: that is enough to show that no earlier traffic is needed.
    """
    beyond = [failure for failure in evidence.failures if answer.is_on_failing_side(failure.value)]
    has_no_exact_edge = answer.is_band or (evidence.values.mixed and answer.passes_at is None)
    at_edge = [failure for failure in beyond if has_no_exact_edge or failure.value == answer.fails_at]
    if probe := _on_a_fresh_server(answer, beyond if answer.variation else at_edge):
        yield probe
    boots, latest = evidence.boots_of(at_edge), at_edge[-1]
    if len(boots) < 2:
        # A failure that comes by chance needs many tries, and any server but the one that had it will do for them.
        # A used server also shows whether a failure that has only come as a first request must come first.
        is_untried_on_used = evidence.used_passes == [] and evidence.axis.shares_server and evidence.live
        is_another_boot = evidence.probes[-1].boot not in boots
        can_use_this_server = is_another_boot and (answer.variation == Variation.CHANCE or is_untried_on_used)
        yield NextProbe(
            latest.value, Purpose.CONFIRM, fresh=not can_use_this_server, seed=latest.seed if answer.variation else None
        )


def _on_a_fresh_server(answer: Answer, failures: list[Failed]) -> NextProbe | None:
    """Return a probe that should fail on a fresh server, or None if one of these failures was already on one.

    If the failure varies, it is the very request that failed farthest into the failing side, the likeliest to fail
    again.
    """
    if any(failure.fresh for failure in failures):
        return None
    if answer.variation is None:
        return NextProbe(failures[-1].value, Purpose.CONFIRM, fresh=True)
    farthest = max(failures, key=lambda failure: failure.value * answer.direction)
    return NextProbe(farthest.value, Purpose.CONFIRM, fresh=True, seed=farthest.seed)
