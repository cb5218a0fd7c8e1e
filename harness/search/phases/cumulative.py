"""Tells a failure that needs earlier traffic from one that comes by chance.

Both let a value pass at one time and fail at another. Only the first comes back at the same probe whenever
the same probes are sent in the same order.
"""

from collections.abc import Sequence
from dataclasses import replace

from harness.base.terms import Conclusion
from harness.records.problem import Purpose
from harness.search.confidence.answer import Answer
from harness.search.evidence.blame import Failed
from harness.search.evidence.tally import Evidence
from harness.search.probes import MOST_WASTED, NextProbe, Score, ScoredProbe, by_boot
from harness.search.verdicts import Verdict

# Chance does all of this about once in 200 times, at the rate that suits it best.
_REPLAYS = 3
_FRESH_PASSES = 2
# A history in which the value never passed is a weak test. Repeating the value alone either gives a better
# one, or shows that it does not fail by chance.
_PASSES_ALONE = 10
_MANY_FAILURES = 8  # an edge that still varies after these may be no edge

History = Sequence[ScoredProbe]  # all that one server ran, in order


def check(evidence: Evidence, answer: Answer) -> NextProbe | Verdict | None:
    """Test whether the failure needs earlier traffic on its server. Return the next probe, or the verdict that it does.

    Return None if it does not, or if that cannot be tested or is not worth a boot now. The failed request is first sent
    alone to a fresh server. Only if it passes there is the history of a failure sent again.
    """
    if not evidence.axis.can_restart or any(failure.fresh for failure in evidence.failures):
        return None
    # The largest failing value is the likeliest to fail with no earlier traffic, which would end the question.
    highest = max(evidence.failures, key=lambda failure: failure.value)
    if not _fresh_passes(evidence, highest):
        is_worth_a_boot = not evidence.live and _is_suspected(evidence, answer)
        return _alone_on_fresh_server(evidence, highest) if is_worth_a_boot else None
    failure = _failure_to_replay(evidence)
    return _test_history(evidence, failure) if failure else None


def _test_history(evidence: Evidence, failure: Failed) -> NextProbe | Verdict | None:
    """Take the next step in showing that a failed probe passes alone, and fails each time after its history.

    The history is all that its server had run. A replay sends that again on a fresh server, and is marked with the
    failed probe's seed. Return the next probe, the verdict once both are shown, or None if a replay ended otherwise or
    the test cannot go on.
    """
    history = _history(evidence, failure)
    replays = by_boot(probe for probe in evidence.probes if probe.replay == history[-1].seed)
    if any(_differs(replay, history) for replay in replays):
        return None
    if not replays and _is_weak_test(evidence, failure, history):
        return NextProbe(failure.value, Purpose.REPEAT)
    fresh_passes, alone_probe = _fresh_passes(evidence, failure), _alone_on_fresh_server(evidence, failure)
    if alone_probe and not fresh_passes:  # one boot, before the replays take three
        return alone_probe
    reproduced = sum(len(replay) == len(history) and replay[-1].outcome == Score.FAIL for replay in replays)
    if reproduced < _REPLAYS:
        return _next_in_replay(evidence, history, replays, unfinished=len(replays) - reproduced)
    if fresh_passes < _FRESH_PASSES:
        return alone_probe
    times = reproduced + 1  # with the original failure
    return Verdict(
        Conclusion.CUMULATIVE,
        fails_at=history[-1].value,
        confirmed=True,
        failure=replace(failure, cause=failure.index),
        failures=times,
        tries=times,
        boots=(times, times),
        history=tuple(probe.value for probe in history),
    )


def _next_in_replay(
    evidence: Evidence, history: History, replays: Sequence[History], unfinished: int
) -> NextProbe | None:
    """Return the next probe in sending a server's `history` again, or None after too many `unfinished` replays.

    `replays` are the probes of each replay so far. The latest goes on if its server is up and has run nothing since.
    Otherwise another starts, on a fresh server.
    """
    latest = replays[-1] if replays else ()
    is_under_way = evidence.live and 0 < len(latest) < len(history) and latest[-1] is evidence.last
    if not is_under_way and unfinished >= MOST_WASTED:
        return None
    original = history[len(latest)] if is_under_way else history[0]
    return NextProbe(
        original.value,
        original.purpose,
        fresh=not is_under_way,
        seed=original.seed,
        replay=history[-1].seed,  # a replay is marked with the seed of the probe that failed
        span=original.span,
    )


def _alone_on_fresh_server(evidence: Evidence, failure: Failed) -> NextProbe | None:
    """Return the very request that failed, for a fresh server, unless its value can no longer answer."""
    if failure.value in evidence.values.blocked:
        return None
    return NextProbe(failure.value, Purpose.CONFIRM, fresh=True, seed=failure.seed)


def _is_weak_test(evidence: Evidence, failure: Failed, history: History) -> bool:
    """Return True if the failing value should be repeated by itself before its server's `history` is sent again.

    A history in which the value never passed says little. Repeats either give a better one, or show that the value does
    not fail by chance.
    """
    if _passed_in(history, failure) or failure.value in evidence.values.blocked:
        return False
    return evidence.passes[failure.value] < min(_PASSES_ALONE, len(history))


def _is_suspected(evidence: Evidence, answer: Answer) -> bool:
    """Return True if there is reason to think that the failure needs earlier traffic.

    There is if no value is clean, if the edge still varies after many failures, or if three or more failures have all
    come after the same number of probes on their servers.
    """
    lengths = {len(_history(evidence, failure)) for failure in evidence.failures}
    wanders = answer.variation is not None and len(evidence.failures) >= _MANY_FAILURES
    return answer.passes_at is None or wanders or (len(lengths) == 1 and len(evidence.failures) > 2)


def _fresh_passes(evidence: Evidence, failure: Failed) -> int:
    """Return how often the very request that failed has passed as the first of a server."""
    return sum(probe.fresh and probe.seed == failure.seed for probe in evidence.passes_by_value.get(failure.value, ()))


def _failure_to_replay(evidence: Evidence) -> Failed | None:
    """Return the failure whose history, all that its server had run, is to be sent again. None if none will do.

    Its value must also have passed, and its history must start on a fresh server. Failures in replays are left out.
    """
    originals = [failure for failure in evidence.failures if evidence.probes[failure.index].replay is None]
    replayed_seeds = {probe.replay for probe in evidence.probes}
    for failure in originals:
        if evidence.probes[failure.index].seed in replayed_seeds:
            return failure  # once a history has been chosen, it stays the one in question

    def rank(failure: Failed) -> tuple[bool, int]:
        """Put first the histories in which the failing value had already passed, and then the shorter ones."""
        history = _history(evidence, failure)
        return not _passed_in(history, failure), len(history)

    usable = (each for each in originals if evidence.passes[each.value] and _history(evidence, each)[0].fresh)
    return min(usable, key=rank, default=None)


def _passed_in(history: History, failure: Failed) -> bool:
    """Return True if the failing value had passed in its history, before the probe that is blamed."""
    earlier = history[:-2] if failure.late else history[:-1]
    return any(probe.value == failure.value for probe in earlier)


def _history(evidence: Evidence, failure: Failed) -> History:
    """Return everything that the server ran, up to and including the probe that it failed in."""
    boot = evidence.probes[failure.index].boot
    return [probe for probe in evidence.probes[: failure.index + 1] if probe.boot == boot]


def _differs(replay: History, history: History) -> bool:
    """Return True if some probe of a replay ended otherwise than the same probe of the `history` that it repeats.

    A probe that was lost, or whose server never came up, shows no difference.
    """
    return any(
        again.outcome != Score.LOST and (again.outcome, again.signature) != (first.outcome, first.signature)
        for again, first in zip(replay, history, strict=False)
        if not again.at_boot
    )
