"""Finds the two ends of a ladder over builds, where its first or last build gives no answer.

An end that has no wheel gives way to the build next to it, since looking for a wheel costs nothing. An end that does
not start is likely to be one of many, so the last build that does is found by bisection.
"""

from harness.records.problem import Purpose
from harness.search import shape
from harness.search.bisection import middle_build
from harness.search.evidence import Evidence
from harness.search.model import NextProbe

_MOST_ABSENT = 100  # in a row at an end. Some variants have one wheel a day, and a day has about 64 commits


def find(evidence: Evidence) -> NextProbe | None:
    """Return the next build to try, or None once two builds disagree or the outermost ones have answered."""
    if not evidence.problem.versions or shape.edges(shape.runs(evidence)):
        return None
    builds = range(evidence.problem.rungs[0], evidence.problem.rungs[-1] + 1)
    for side in (builds[:_MOST_ABSENT], builds[::-1][:_MOST_ABSENT]):
        end = next((value for value in side if value not in evidence.absent), None)
        if end is not None and evidence.untried(end):
            return NextProbe(end, Purpose.RUNG)
    answered, broken = evidence.passing_values | evidence.failing_values, evidence.blocked - evidence.absent
    if answered:
        above, below = first_without_answer(evidence, 1), first_without_answer(evidence, -1)
        gaps = [(known, end) for known, end in ((max(answered), above), (min(answered), below)) if end is not None]
    else:  # one in the middle shows whether any starts
        gaps = [(min(broken), max(broken))] if len(broken) == 2 else []
    value = middle_build(evidence, gaps)
    return None if value is None else NextProbe(value, Purpose.BISECT)


def first_without_answer(evidence: Evidence, step: int) -> int | None:
    """Return the nearest build that exists and gave no answer, beyond all that gave one. `step` is 1 or -1."""
    known = max(value * step for value in evidence.passing_values | evidence.failing_values)
    beyond = (value for value in evidence.blocked - evidence.absent if value * step > known)
    return min(beyond, key=lambda value: value * step, default=None)
