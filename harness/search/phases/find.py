"""Phase 1: find a first failure, or else enough passes to say that there is none."""

from collections import Counter

from harness.records.problem import Purpose
from harness.search import hints, prices
from harness.search.evidence.tally import Evidence
from harness.search.phases import downward, first, luck
from harness.search.probes import NextProbe

# A value that has a server of its own gets this many passes while it is up, and more as long as they are cheap.
_LEAST_PASSES, _MOST_PASSES = 4, 12
_CHEAP = 0.1  # boots, for all of those passes together


def next_probe(evidence: Evidence) -> NextProbe | None:
    """Return the next probe of the ladder, or None once the ladder can show no more."""
    return (
        _repeat_while_up(evidence)  # now, because any other value would replace this server
        or first.try_neighbours(evidence)
        or downward.next_probe(evidence)
        or _try_prediction(evidence)  # if it is right, the first failure is the boundary
        or _climb(evidence)
        or _repeat_rungs(evidence)
        or evidence.axis.around_blocked_end(evidence.values)
        or _clear_known_failure(evidence)  # takes several boots, which any failure above makes needless
    )


def _repeat_while_up(evidence: Evidence) -> NextProbe | None:
    """Return a repeat of the last value while its server is still up, or None if it has enough passes or has failed.

    This is only for axes on which each value has its own server, where a later repeat would cost another boot.
    """
    if evidence.axis.shares_server or evidence.per_boot or not evidence.live or evidence.last is None:
        return None
    value = evidence.last.value
    if evidence.fails[value] or not evidence.can_probe(value):
        return None
    passes_wanted = max(_passes_worth_having(evidence, value), evidence.goal.repeats)
    return NextProbe(value, Purpose.REPEAT) if 0 < evidence.passes_on_live_boot(value) < passes_wanted else None


def _passes_worth_having(evidence: Evidence, value: int) -> int:
    """Return how many passes to take from a value's own server. The more the failure may vary, the more they tell.

    A refusal (`certain`) needs none, and a failure that rarely varies (`steady`) only a few. Otherwise it is as many as
    fit in a small share of a boot's time, within limits.
    """
    if evidence.certain:
        return 0
    if evidence.steady:
        return _LEAST_PASSES
    affordable = int(_CHEAP / prices.pass_in_boots(evidence, value, floor=1e-3))
    return min(max(affordable, _LEAST_PASSES), _MOST_PASSES)


def _try_prediction(evidence: Evidence) -> NextProbe | None:
    """Return the next probe that tests a predicted edge, or None if there is none or something has already failed.

    A hint says that `above` passes and `at_most` fails. The passing value goes first, while the server is fresh. Then
    come the lower rungs, if they cost no boot, and last the value that should kill the server.
    """
    if evidence.all_failures:
        return None
    values = evidence.values
    usable = (hint for hint in hints.in_play(evidence) if values.blocked.isdisjoint((hint.above, hint.at_most)))
    hint = next(usable, None)
    if hint is None:
        return None
    if hint.above not in values.passing:
        return NextProbe(hint.above, Purpose.HINT)
    if evidence.axis.shares_server:
        for rung in evidence.axis.rungs:
            if rung < hint.above and values.is_untried(rung):
                return NextProbe(rung, Purpose.RUNG)
    return luck.repeat_before(evidence, hint.at_most) or NextProbe(hint.at_most, Purpose.HINT)


def _climb(evidence: Evidence) -> NextProbe | None:
    """Return a probe of the next untried rung that still matters, or None. In a scan they all do.

    Before the first failure, the pass just below that rung may be repeated first, while its server is still up.
    """
    axis, values, is_scan = evidence.axis, evidence.values, evidence.goal.every_value
    rungs = axis.rungs if is_scan else axis.rungs_to_try(values, evidence.example)
    rung = next(filter(values.is_untried, rungs), None)
    if rung is None or evidence.has_climbed:
        return None
    probe = NextProbe(rung, Purpose.RUNG)
    if is_scan or evidence.failures:
        return probe
    return luck.repeat_before(evidence, rung) or probe


def _repeat_rungs(evidence: Evidence) -> NextProbe | None:
    """Return a repeat of the never-failing rung with the fewest passes, or None once each has its `repeats`.

    The repeats end when the failure that is looked for shows, except in a scan.
    """
    if evidence.wanted and not evidence.goal.every_value:
        return None
    rung = min(clean_rungs(evidence), key=lambda rung: evidence.passes[rung], default=None)
    if rung is None or evidence.passes[rung] >= evidence.goal.repeats:
        return None
    return NextProbe(rung, Purpose.REPEAT, fresh=evidence.per_boot)


def clean_rungs(evidence: Evidence) -> list[int]:
    """Return the rungs that are needed, can answer and have never failed."""
    values = evidence.values
    left_out = values.failing | values.blocked | evidence.axis.needless_rungs(values)
    return [rung for rung in evidence.axis.rungs if rung not in left_out]


def _clear_known_failure(evidence: Evidence) -> NextProbe | None:
    """Return another probe of the value at which an earlier run failed, or None once that failure is shown to be gone.

    `known` says how many passes, on each of how many boots, that takes. Also return None if the failure has come again,
    or the value cannot be tested.
    """
    axis, known = evidence.axis, evidence.goal.known
    if known is None or evidence.wanted or known.value in evidence.values.blocked:
        return None
    passes_needed = 1 if axis.is_always_fresh else known.passes
    boots_needed = known.boots if axis.can_restart else 1
    passes_by_boot = Counter(probe.boot for probe in evidence.passes_by_value.get(known.value, ()))
    if sum(passes >= passes_needed for passes in passes_by_boot.values()) >= boots_needed:
        return None
    return NextProbe(known.value, Purpose.REPEAT, fresh=evidence.passes_on_live_boot(known.value) >= passes_needed)


def rest_of_rungs(evidence: Evidence) -> NextProbe | None:
    """With `--every-rung`, return a probe of the highest rung that is still untried. Otherwise return None.

    The boundary did not need these rungs, but another bug may show only there.
    """
    if not evidence.goal.every_rung:
        return None
    failed = {failure.value for failure in evidence.all_failures}
    for rung in reversed(evidence.axis.rungs):
        if evidence.values.is_untried(rung) and rung not in failed:
            return NextProbe(rung, Purpose.RUNG)
    return None
