"""Guesses at where the first failing value lies. They choose probes, and never stand in for a pass or a failure.

In order of trust: the edge on a server that recovers; the last run's boundary; an earlier variant's; the configs'
limits; the step that a crash happened in; round numbers.
"""

from math import inf

from harness.records.problem import Hint, Purpose
from harness.search import prices
from harness.search.evidence.tally import Evidence
from harness.search.probes import NextProbe

# A sweep costs a boot if it works. It is tried when it would take no longer than this many boots:
_SWEEP_IF_SHOWN = 2.0  # where a crash has shown that the fault depends on position
_SWEEP_OTHERWISE = 0.1  # where nothing has
# Bisection crosses a bracket this narrow in about as few failures as a sweep and its sequel take.
_NARROW = 128
# A round number is the boundary perhaps one time in six, and then saves about three boots. Trying one
# takes about three passes.
_ROUND_NUMBER_PASS = 0.05  # boots


def in_play(evidence: Evidence, passes_at: float | None = None, fails_at: float = inf) -> list[Hint]:
    """Return the guesses at the edge that lie between a passing and a failing value, the most trusted first.

    By default that is everything above the highest pass. Round numbers are included only where passes are cheap.
    """
    if not evidence.goal.follows_hints:
        return []
    passes_at = max(evidence.values.passing, default=-inf) if passes_at is None else passes_at
    hints = (*predictions(evidence), *_round_numbers(evidence))
    return [hint for hint in hints if _overlaps(hint, passes_at, fails_at)]


def predictions(evidence: Evidence) -> list[Hint]:
    """Return where earlier searches, the configs' limits and the steps that the engine died in put an edge."""
    return [*evidence.goal.predictions, *_crash_hints(evidence)]


def explains(evidence: Evidence, fails_at: int) -> bool:
    """Return True if the boundary is where a prediction put it."""
    return any(hint.above < fails_at <= hint.at_most for hint in predictions(evidence))


def sweep(evidence: Evidence, start: int, end: int) -> NextProbe | None:
    """Return a sweep: one request with a prompt of `start` tokens that generates up to `end`, to see where it dies.

    Return None if the axis has no sweeps, some value has both passed and failed, the gap is narrow, the search has
    already swept, or it would take too long. It may take longer if a crash has shown that position matters.
    """
    if not evidence.axis.can_sweep or evidence.values.mixed or end - start <= max(_NARROW, evidence.axis.tolerance):
        return None
    token_seconds = [probe.token_seconds for probe in evidence.probes if probe.token_seconds]
    has_swept = any(probe.span for probe in evidence.probes)
    if has_swept or not token_seconds:
        return None
    affordable = (_SWEEP_IF_SHOWN if _crash_hints(evidence) else _SWEEP_OTHERWISE) * evidence.boot_seconds
    seconds_per_token = min(token_seconds[-3:])  # the quickest of the last few, since one slow probe may be noise
    seconds = prices.pass_seconds(evidence, start) + (end - start) * seconds_per_token
    return NextProbe(start, Purpose.SWEEP, span=end - start) if seconds <= affordable else None


def _crash_hints(evidence: Evidence) -> list[Hint]:
    """Return the guesses at the edge that come from where in a request the engine died, the narrowest first.

    Return none at all if any of them contradicts the values that have passed and failed.
    """
    crash_hints = [
        probe.pointer for probe in evidence.probes if probe.pointer and probe.signature == evidence.signature
    ]
    if not crash_hints:
        return []
    fails_at = min(evidence.values.failing, default=inf)
    passes_at = max((value for value in evidence.values.passing if value < fails_at), default=-inf)
    # If one crash has misled, the fault does not depend on position, and the others will mislead too.
    if not all(_overlaps(hint, passes_at, fails_at) for hint in crash_hints):
        return []
    return sorted(crash_hints, key=lambda hint: hint.at_most - hint.above)


def _overlaps(hint: Hint, passes_at: float, fails_at: float) -> bool:
    """Return True if a hint can be right although these two values have passed and failed."""
    return hint.above < fails_at and passes_at < hint.at_most


def _round_numbers(evidence: Evidence) -> list[Hint]:
    """Return guesses that the edge is at a round number, such as a power of two.

    There are none until something has failed, once a value has both passed and failed, or if passes are too slow.
    """
    if not evidence.failures or evidence.values.mixed:
        return []
    pass_seconds = prices.pass_seconds(evidence, min(evidence.values.failing))
    return evidence.axis.round_numbers() if pass_seconds <= _ROUND_NUMBER_PASS * evidence.boot_seconds else []


def from_prefill(prompt: int, computed: int, scheduled: int, max_tokens: int, k: int) -> Hint | None:
    """Return the range of prompt lengths in which the edge should lie, given the prefill chunk that the engine died in.

    Of the `prompt` tokens, `computed` were done and `scheduled` were in that chunk. A shorter prompt reaches the same
    positions by generating `max_tokens` and drafting `k` more. Return None for the first chunk or the last.
    """
    # A fault that has nothing to do with position also dies in the first chunk or the last.
    if not computed or computed + scheduled >= prompt:
        return None
    # The first length should pass and the second fail, so each lies one beyond what the chunk allows.
    return Hint(computed - max_tokens - k - 1, computed + scheduled + 1)


def from_decode(prompt: int, generated: int, stride: int, max_tokens: int) -> Hint | None:
    """Return the range of prompt lengths in which the edge should lie, given where a long generation died.

    It had `prompt` tokens and had `generated` more, at `stride` tokens a step. An ordinary probe generates
    `max_tokens`, so it reaches the same position from a prompt that much shorter. Return None if that is below
    `prompt`.
    """
    survived = prompt + generated - max_tokens
    return Hint(survived, survived + stride) if survived >= prompt else None
