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
    """Return how many boots, and passes on each, would show that a failure is gone.

    `requests` and `boots` say how it was seen, each as (failures, passes). `steady` says that its kind rarely differs
    from boot to boot, so one boot is enough unless some boot was seen to pass.
    """
    passes_needed = streak_needed(*requests)
    is_within_limit = passes_needed < MOST_PASSES
    _, passing_boots = boots
    if passing_boots:
        boots_needed = max(streak_needed(*boots, luck=_LUCKY_BOOTS), _UNSTEADY_BOOTS)
        sufficient = boots_needed <= MOST_BOOTS and is_within_limit
        return Clearance(boots=min(boots_needed, MOST_BOOTS), passes=passes_needed, sufficient=sufficient)
    if steady:
        return Clearance(boots=1, passes=passes_needed, sufficient=is_within_limit)
    passes_per_boot = ceil(max(passes_needed, _UNSTEADY_PASSES) / _UNSTEADY_BOOTS)
    return Clearance(boots=_UNSTEADY_BOOTS, passes=passes_per_boot, sufficient=is_within_limit)


def streak_needed(failures: int, passes: int, luck: float = _LUCKY_REQUESTS) -> int:
    """Return the fewest passes in a row that a value which still fails would give with a chance of at most `luck`.

    `failures` and `passes` are what was seen of that value. The result is at most MOST_PASSES.
    """
    before = _log_likelihood(failures, passes)
    streaks = (n for n in range(1, MOST_PASSES) if exp(_log_likelihood(failures, passes + n) - before) <= luck)
    return next(streaks, MOST_PASSES)


def rate_missed(passes: int) -> float:
    """Return the failure rate that this many passes would miss one time in twenty."""
    return float(1 - 0.05 ** (1 / passes))


def _log_likelihood(failures: int, passes: int) -> float:
    """Return the log of the chance that a failing value gives one sequence with so many failures and passes.

    The failure rate is unknown. It is 1 with the chance _ALWAYS_FAILS, and otherwise even between 0 and 1, over which
    the likelihood averages to a beta function.
    """
    if not passes:
        return log(_ALWAYS_FAILS + (1 - _ALWAYS_FAILS) / (failures + 1))
    return log(1 - _ALWAYS_FAILS) + lgamma(failures + 1) + lgamma(passes + 1) - lgamma(failures + passes + 2)
