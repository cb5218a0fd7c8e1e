"""What a pass and a failure cost in this run, and so how far the search should lean toward passes."""

from math import inf

from harness.search.evidence import Evidence

# Below this, the search would creep up one value at a time to save a fraction of a boot.
_LEAST_RISK = 0.02
_UNPRICED_RISK = 0.25


def risk(evidence: Evidence, value: int) -> float:
    """Return the chance of failing that the next probe, near `value`, should take."""
    problem = evidence.problem
    if (
        problem.midpoint
        or problem.needs_boot
        or problem.accumulates
        or (evidence.example and not evidence.example.fatal)
    ):
        return 0.5
    if not evidence.boot_seconds or not evidence.served:
        return _UNPRICED_RISK
    passing = pass_seconds(evidence, value) + min(seen.seconds for seen in evidence.served)  # and its witness
    failing = evidence.boot_seconds + evidence.observations[evidence.failures[-1].index].seconds
    return best_risk(passing, failing)


def pass_in_boots(evidence: Evidence, value: int, discount: float = 1, floor: float = _LEAST_RISK) -> float:
    """Return the price of a pass near a value, as a share of a boot."""
    if not evidence.boot_seconds or not evidence.served:
        return _UNPRICED_RISK
    return max(discount * pass_seconds(evidence, value) / evidence.boot_seconds, floor)


def pass_seconds(evidence: Evidence, value: int) -> float:
    """Estimate the time of a pass from the nearest one, scaled up if larger values seem to take longer."""
    passes = evidence.served
    if not passes:
        return inf
    nearest = min(reversed(passes), key=lambda seen: abs(seen.value - value))
    cheapest = min(passes, key=lambda seen: seen.seconds)
    if value <= nearest.value or nearest.value <= 2 * cheapest.value:
        return nearest.seconds
    slope = (nearest.seconds - cheapest.seconds) / (nearest.value - cheapest.value)
    return nearest.seconds + slope * (value - nearest.value)


def best_risk(pass_cost: float, fail_cost: float) -> float:
    """Return the split that finds an edge in the least expected time.

    It is the one at which both outcomes buy information at the same price: r^pass_cost = (1-r)^fail_cost.
    """
    low, high = _LEAST_RISK, 0.5
    for _ in range(20):
        middle = (low + high) / 2
        if middle ** (pass_cost / fail_cost) > 1 - middle:
            high = middle
        else:
            low = middle
    return high
