"""Tells a failure that needs earlier traffic from one that comes by chance.

Both let a value pass at one time and fail at another. Only the first comes back at the same step whenever
the same probes are sent in the same order.
"""

from collections.abc import Sequence
from dataclasses import replace

from harness.base.terms import Conclusion
from harness.records.problem import Purpose
from harness.search.answer import Answer
from harness.search.evidence import Evidence
from harness.search.model import MOST_WASTED, Failed, NextProbe, Score, ScoredProbe, Verdict, by_boot

# Chance does all of this about once in 200 times, at the rate that suits it best.
_REPLAYS = 3
_FRESH_PASSES = 2
# A history in which the value never passed is a weak test. Repeating the value alone either gives a better
# one, or shows that it does not fail by chance.
_PASSES_ALONE = 10
_MANY_FAILURES = 8


def check(evidence: Evidence, answer: Answer) -> NextProbe | Verdict | None:
    """Return the next probe or the verdict, or None if the failure does not need earlier traffic."""
    if not evidence.problem.can_restart or any(failure.fresh for failure in evidence.failures):
        return None
    # The largest failing value is the likeliest to fail with no earlier traffic.
    highest = max(evidence.failures, key=lambda failure: failure.value)
    if not _fresh_passes(evidence, highest):
        worth_a_boot = _is_suspected(evidence, answer) and not evidence.live and highest.value not in evidence.blocked
        return NextProbe(highest.value, Purpose.CONFIRM, fresh=True, seed=highest.seed) if worth_a_boot else None
    failure = _suspect(evidence)
    if failure is None:
        return None
    history = _history(evidence, failure)
    key = history[-1].seed
    replayed = (seen for seen in evidence.observations if seen.replay == key)
    replays = by_boot(replayed)
    if any(_differs(replay, history) for replay in replays):
        return None
    weak = not replays and not _passed_in(history, failure) and failure.value not in evidence.blocked
    if weak and evidence.passes[failure.value] < min(_PASSES_ALONE, len(history)):
        return NextProbe(failure.value, Purpose.REPEAT)

    if not _fresh_passes(evidence, failure) and failure.value not in evidence.blocked:
        return NextProbe(failure.value, Purpose.CONFIRM, fresh=True, seed=failure.seed)
    complete = sum(len(replay) == len(history) and replay[-1].outcome == Score.FAIL for replay in replays)
    if complete < _REPLAYS:
        under_way = replays and evidence.live and replays[-1][-1] is evidence.last
        step = len(replays[-1]) if under_way and len(replays[-1]) < len(history) else 0
        if not step and len(replays) - complete >= MOST_WASTED:
            return None
        return NextProbe(
            history[step].value, history[step].purpose, not step, history[step].seed, key, history[step].span
        )

    if _fresh_passes(evidence, failure) < _FRESH_PASSES:
        hopeless = failure.value in evidence.blocked
        return None if hopeless else NextProbe(failure.value, Purpose.CONFIRM, fresh=True, seed=failure.seed)
    return Verdict(
        Conclusion.CUMULATIVE,
        fails_at=history[-1].value,
        confirmed=True,
        failure=replace(failure, cause=failure.index),
        failures=complete + 1,
        trials=complete + 1,
        boots=(complete + 1, complete + 1),
        history=tuple(seen.value for seen in history),
    )


def _is_suspected(evidence: Evidence, answer: Answer) -> bool:
    """Return True if the failures keep to no edge, or have all come after the same number of probes."""
    counts = {len(_history(evidence, failure)) for failure in evidence.failures}
    wanders = answer.variation is not None and len(evidence.failures) >= _MANY_FAILURES
    return answer.passes_at is None or wanders or (len(counts) == 1 and len(evidence.failures) > 2)


def _fresh_passes(evidence: Evidence, failure: Failed) -> int:
    """Return how often the very request that failed has passed as the first of a server."""
    return sum(seen.fresh and seen.seed == failure.seed for seen in evidence.passes_by_value.get(failure.value, ()))


def _suspect(evidence: Evidence) -> Failed | None:
    """Return the failure whose history is to be replayed: one at a value that has also passed."""
    # Once a history has been chosen, it stays the one in question.
    keys = {seen.replay for seen in evidence.observations} - {None}
    originals = [f for f in evidence.failures if evidence.observations[f.index].replay is None]
    chosen = [f for f in originals if evidence.observations[f.index].seed in keys]
    known = [f for f in originals if evidence.passes[f.value] and _history(evidence, f)[0].fresh]

    def rank(failure: Failed) -> tuple[bool, int]:
        """Put first the histories in which the failing value had already passed, and then the shorter ones."""
        history = _history(evidence, failure)
        return not _passed_in(history, failure), len(history)

    return chosen[0] if chosen else min(known, key=rank, default=None)


def _passed_in(history: Sequence[ScoredProbe], failure: Failed) -> bool:
    """Return True if the failing value had passed earlier in the same history."""
    return any(seen.value == failure.value for seen in history[: -2 if failure.late else -1])


def _history(evidence: Evidence, failure: Failed) -> list[ScoredProbe]:
    """Return everything that the server ran, up to and including the probe that it failed in."""
    boot = evidence.observations[failure.index].boot
    return [seen for seen in evidence.observations[: failure.index + 1] if seen.boot == boot]


def _differs(replay: Sequence[ScoredProbe], history: Sequence[ScoredProbe]) -> bool:
    """Return True if a replay ended otherwise than the history at some step."""
    return any(
        again.outcome != Score.LOST and (again.outcome, again.signature) != (first.outcome, first.signature)
        for again, first in zip(replay, history, strict=False)
        if not again.at_boot
    )
