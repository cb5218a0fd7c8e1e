"""How many passes show that a known failure is gone, given how often it was seen to happen.

Requests and boots are counted apart, since a fault that only some boots have passes any number of requests on the
others. For each, the rate is as likely to be 1 beforehand as to be anywhere else between 0 and 1.
"""

from dataclasses import dataclass
from math import ceil, exp, lgamma, log

MOST_PASSES = 300  # at one value; this is enough for a failure rate of about 2%
MOST_BOOTS = 12
_ALWAYS_FAILS = 0.5
_LUCKY_REQUESTS, _LUCKY_BOOTS = 0.01, 0.025  # the chances of a false all-clear that are accepted
# A few failures in a row do not show that a device fault always comes. These are enough for one that spares 30% of
# boots, or fails 30% of requests, to be missed less than 3 times in 100.
_UNSTEADY_BOOTS, _UNSTEADY_PASSES = 3, 12


@dataclass(frozen=True)
class Clearance:
    """The passes at a failing value that would not be luck: so many on each of so many boots."""

    boots: int
    passes: int
    sufficient: bool = True  # False if the failure is so rare that more would be needed than is ever spent


def clearance(requests: tuple[int, int], boots: tuple[int, int], *, steady: bool) -> Clearance:
    """Return what clears a failure. Both pairs are (failures, passes). `steady` says that its kind rarely varies."""
    passes = streak_needed(*requests)
    if boots[1]:
        needed = max(streak_needed(*boots, luck=_LUCKY_BOOTS), _UNSTEADY_BOOTS)
        return Clearance(min(needed, MOST_BOOTS), passes, needed <= MOST_BOOTS and passes < MOST_PASSES)
    if steady:
        return Clearance(1, passes, passes < MOST_PASSES)
    return Clearance(_UNSTEADY_BOOTS, ceil(max(passes, _UNSTEADY_PASSES) / _UNSTEADY_BOOTS), passes < MOST_PASSES)


def streak_needed(failures: int, passes: int, luck: float = _LUCKY_REQUESTS) -> int:
    """Return how many passes in a row a failing value would give with a chance of at most `luck`."""
    before = _log_likelihood(failures, passes)
    streaks = (n for n in range(1, MOST_PASSES) if exp(_log_likelihood(failures, passes + n) - before) <= luck)
    return next(streaks, MOST_PASSES)


def rate_missed(passes: int) -> float:
    """Return the failure rate that this many passes would miss one time in twenty."""
    return float(1 - 0.05 ** (1 / passes))


def _log_likelihood(failures: int, passes: int) -> float:
    """Return the log of the chance of one sequence of probes on the failing side, over all rates."""
    if not passes:
        return log(_ALWAYS_FAILS + (1 - _ALWAYS_FAILS) / (failures + 1))
    return log(1 - _ALWAYS_FAILS) + lgamma(failures + 1) + lgamma(passes + 1) - lgamma(failures + passes + 2)
