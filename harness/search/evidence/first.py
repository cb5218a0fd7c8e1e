"""Tells whether a failure needs a fresh server: whether an earlier request disarms it."""

from collections.abc import Iterable, Sequence

from harness.search.evidence.blame import Failed
from harness.search.probes import ScoredProbe

# A failure that comes by chance 3 times in 10 gives so many passes in a row 6 times in 100. Later boots add more.
USED_PASSES = 8
USED_BOOTS = 3  # one boot may have been immune


def used_passes(failures: Sequence[Failed], passes: Iterable[ScoredProbe]) -> list[ScoredProbe] | None:
    """Return the passes of failing values on used servers, which had been sent another value first.

    Return None if there is no failure, or if some failure was not its server's first request.
    """
    if not failures or not all(failure.fresh for failure in failures):
        return None
    failing_values = {failure.value for failure in failures}
    at_failing_values = [probe for probe in passes if probe.value in failing_values]
    spared_boots = {probe.boot for probe in at_failing_values if probe.fresh}
    return [probe for probe in at_failing_values if probe.boot not in spared_boots]
