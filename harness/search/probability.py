"""Where an edge probably lies, when a pass may have been luck."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import exp

from harness.search import chance, hints
from harness.search.evidence import Evidence
from harness.search.model import Hint
from harness.search.shape import Edge


@dataclass(frozen=True)
class Stretch:
    """The first failing value is after `start` and no later than `end`, with this relative weight."""

    start: int
    end: int
    weight: float


def _prior(rungs: Sequence[int], guesses: Sequence[Hint], start: int, end: int) -> float:
    """Each gap between two rungs is as likely as any other, and even within itself.

    A hint that has not been refuted is as likely as all of the gaps together.
    """
    low, high = sorted((start, end))
    above = bisect_left(rungs, high)
    weight = (high - low) / (rungs[above] - rungs[above - 1])
    for hint in guesses:
        overlap = max(min(high, hint.at_most) - max(low, hint.above), 0)
        weight += (len(rungs) - 1) * overlap / (hint.at_most - hint.above)
    return weight


def stretches(evidence: Evidence, edge: Edge, more_failures: int = 0) -> list[Stretch]:
    """From the far end of the passing side up to the failing value."""
    failures, passes = tally(evidence, edge)
    failures += more_failures
    far = edge.passing[-1]
    low, high = sorted((far, edge.fails_at))
    rungs = evidence.problem.rungs
    marks = sorted({*edge.passing, edge.fails_at, *(r for r in rungs if low < r < high)}, reverse=edge.step > 0)

    guesses = hints.in_play(evidence) if edge.step > 0 and not evidence.mixed else []
    base = chance.log_likelihood(failures, passes)
    found = []
    for end, start in pairwise([*marks, far - edge.step]):
        passes += evidence.passes[end] if end != edge.fails_at else 0
        # The last stretch stands for there being no edge: the whole passing side was luck.
        prior = 1 if end == far else _prior(rungs, guesses, start, end)
        found.append(Stretch(start, end, prior * exp(chance.log_likelihood(failures, passes) - base)))
    return found[::-1]


def tally(evidence: Evidence, edge: Edge) -> tuple[int, int]:
    """The failures anywhere, since all come at one rate, and the passes on the failing side."""
    passes = evidence.doubtful_passes + sum(evidence.passes[value] for value in edge.failing)
    return len(evidence.failures), passes


def confidence(evidence: Evidence, edge: Edge, more_failures: int = 0) -> float:
    """The chance that the passing side really passes, once `more_failures` have been seen."""
    found = stretches(evidence, edge, more_failures)
    inside = sum(s.weight for s in found if (s.end - edge.passes_at) * edge.step > 0)
    failures, passes = tally(evidence, edge)
    luck = chance.chance_of_luck(evidence.passes[edge.passes_at], failures + more_failures, passes)
    # The second does not rest on any guess of where edges tend to lie.
    return min(inside / sum(s.weight for s in found), 1 - luck)


def quantile(found: Sequence[Stretch], share: float) -> int:
    """The value that has about this share of the weight at or before it."""
    wanted = left = share * sum(stretch.weight for stretch in found)
    for stretch in found:
        if left < stretch.weight:
            width = abs(stretch.end - stretch.start)
            # The stretch's start is no use if little of the weight lies before it.
            steps = max(round(width * left / stretch.weight), left > wanted / 2)
            return stretch.start + steps * (1 if stretch.end > stretch.start else -1)
        left -= stretch.weight
    return found[-1].end
