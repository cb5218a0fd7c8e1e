"""Guesses at where the first failing value lies. They choose probes, and never stand in for a pass or a failure.

In order of trust: the last run's boundary; the configs' limits; the step that a crash happened in; round numbers.
"""

from collections.abc import Iterable
from math import inf

from harness.records.problem import Hint, Purpose
from harness.search import prices
from harness.search.evidence import Evidence
from harness.search.model import NextProbe

# A sweep costs a boot if it works. It is tried when it would take no longer than this many boots:
_SWEEP_IF_SHOWN = 2.0  # where a crash has shown that the fault depends on position
_SWEEP_ON_SPEC = 0.1  # where nothing has
# Bisection crosses a bracket this narrow in about as few failures as a sweep and its sequel take.
_NARROW = 128
# A round number is the boundary perhaps one time in six, and then saves about three boots. Trying one
# takes about three passes.
_ROUND_NUMBER_PASS = 0.05  # boots


def in_play(evidence: Evidence, passes_at: float | None = None, fails_at: float = inf) -> list[Hint]:
    """Return the hints that lie inside a bracket and are worth their price, the most trusted first.

    Before any failure, the bracket is everything above the highest pass.
    """
    if evidence.problem.midpoint or evidence.problem.scan:
        return []
    passes_at = max(evidence.passing_values, default=-inf) if passes_at is None else passes_at
    hints = (*predictions(evidence), *_round_numbers(evidence))
    return [hint for hint in hints if hint.above < fails_at and passes_at < hint.at_most]


def predictions(evidence: Evidence) -> list[Hint]:
    """Return where the last run, the configs' limits and the steps that the engine died in put an edge."""
    problem = evidence.problem
    last = [problem.last_boundary] if problem.last_boundary else []
    return [*last, *(Hint(value - 1, value) for value in sorted(problem.limits)), *_pointers(evidence)]


def explains(evidence: Evidence, fails_at: int) -> bool:
    """Return True if the boundary is where a prediction put it."""
    return any(hint.above < fails_at <= hint.at_most for hint in predictions(evidence))


def sweep(evidence: Evidence, start: int, end: int) -> NextProbe | None:
    """Return one request that decodes from one length up to another to see where it dies, if that is affordable."""
    problem = evidence.problem
    paces = [seen.token_seconds for seen in evidence.observations if seen.token_seconds]
    if problem.midpoint or not problem.can_sweep or evidence.mixed or not paces:
        return None
    if end - start <= max(_NARROW, problem.tolerance) or any(seen.span for seen in evidence.observations):
        return None
    affordable = (_SWEEP_IF_SHOWN if _pointers(evidence) else _SWEEP_ON_SPEC) * evidence.boot_seconds
    seconds = prices.pass_seconds(evidence, start) + (end - start) * min(paces[-3:])  # one may be noise
    return NextProbe(start, Purpose.SWEEP, span=end - start) if seconds <= affordable else None


def _standing(evidence: Evidence, hints: Iterable[Hint]) -> list[Hint]:
    """Return the hints that no pass or failure contradicts."""
    fails = min(evidence.failing_values, default=inf)
    passes = max((value for value in evidence.passing_values if value < fails), default=-inf)
    return [hint for hint in hints if hint.above < fails and passes < hint.at_most]


def _pointers(evidence: Evidence) -> list[Hint]:
    """Return the hints from the steps that the engine died in, the narrowest first."""
    found = [seen.pointer for seen in evidence.observations if seen.pointer and seen.signature == evidence.signature]
    # If one crash has misled, the fault does not depend on position, and the others will mislead too.
    trusted = _standing(evidence, found) == found
    return sorted(found, key=lambda hint: hint.at_most - hint.above) if trusted else []


def _round_numbers(evidence: Evidence) -> list[Hint]:
    """Return hints at the lengths where a table or buffer whose size is a power of two would run out."""
    problem = evidence.problem
    if not evidence.failures or evidence.mixed or not problem.reaches:
        return []
    if prices.pass_seconds(evidence, min(evidence.failing_values)) > _ROUND_NUMBER_PASS * evidence.boot_seconds:
        return []
    firsts = {
        2**power + 1 - reach for power in range(5, problem.rungs[-1].bit_length() + 1) for reach in problem.reaches
    }
    return [Hint(value - 1, value) for value in sorted(firsts) if value > problem.rungs[0]]


def from_prefill(prompt: int, computed: int, scheduled: int, max_tokens: int, k: int) -> Hint | None:
    """Return the prompt lengths that would first reach the prefill chunk in which the engine died."""
    # A fault that has nothing to do with position also dies in the first chunk or the last.
    if not computed or computed + scheduled >= prompt:
        return None
    return Hint(computed - max_tokens - k - 1, computed + scheduled + 1)


def from_decode(prompt: int, generated: int, stride: int, max_tokens: int) -> Hint | None:
    """Return the prompt lengths that would first reach the step in which a sweep died, `stride` tokens a step."""
    survived = prompt + generated - max_tokens
    return Hint(survived, survived + stride) if survived >= prompt else None
