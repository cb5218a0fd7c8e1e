"""Finds both sides of an edge over a number of the launch, from the top down.

Each value costs a boot, whether it passes or fails. So the first boot goes where a failure is likeliest, and the lowest
rung gets none unless all above it fail.
"""

from harness.records.problem import Purpose
from harness.search import hints
from harness.search.evidence.tally import Evidence
from harness.search.probes import NextProbe


def next_probe(evidence: Evidence) -> NextProbe | None:
    """Return the failing side of a guess or, while values have only failed, a lower one. Otherwise None."""
    axis, values = evidence.axis, evidence.values
    if not axis.starts_at_top:
        return None
    if not evidence.all_failures:
        guesses = (hint.at_most for hint in hints.in_play(evidence))
        return next((NextProbe(value, Purpose.HINT) for value in guesses if values.is_untried(value)), None)
    if values.passing or not evidence.wanted:
        return None
    fails_at = min(values.failing)
    guesses = (hint.above for hint in hints.in_play(evidence, fails_at=fails_at) if hint.at_most >= fails_at)
    if (value := next(filter(values.is_untried, guesses), None)) is not None:
        return NextProbe(value, Purpose.HINT)
    value = axis.value_below(fails_at)
    if not values.is_untried(value):
        return None
    return NextProbe(value, Purpose.RUNG if value in axis.rungs else Purpose.BISECT)
