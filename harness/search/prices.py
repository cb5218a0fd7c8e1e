"""What a pass and a failure cost in this run, and so how far the search should lean toward passes."""

from collections.abc import Sequence
from math import inf

from harness.search.evidence.tally import Evidence

# Below this, the search would creep up one value at a time to save a fraction of a boot.
_LEAST_RISK = 0.02
_UNPRICED_RISK = 0.25  # until a boot and a pass have been timed, a failure is taken to cost about five passes
_LATER_WAIT = 0.5  # of one server's share of a boot. Tuned with `benchmarks.spares`


def risk(evidence: Evidence, value: int) -> float:
    """Return how far from the passing side to the failing side the next probe, near `value`, should go, as a share.

    That is also its chance of failing. It is a half, as in plain bisection, unless a failure costs a boot and a pass
    does not. Then it is lower, the cheaper a pass is.
    """
    if not (evidence.axis.prefers_passes() and evidence.fatal):
        return 0.5
    if not evidence.boot_seconds or not evidence.served:
        return _UNPRICED_RISK
    witness_seconds = min(probe.seconds for probe in evidence.served)  # a quick probe checks on the server after a pass
    seconds_to_pass = pass_seconds(evidence, value) + witness_seconds
    wait = evidence.axis.restart_seconds(evidence.boot_seconds)
    return best_risk(seconds_to_pass, wait + evidence.probes[evidence.failures[-1].index].seconds)


def wait_with_spares(boot_seconds: float, ages: Sequence[float], servers: int) -> float | None:
    """Return the seconds of waiting that a failure costs, or None if there is no spare and it costs a whole boot.

    `ages` are how long each spare has been booting, and `servers` is how many may run at once. Beside the wait for the
    oldest spare, a failure uses up a server that a later failure will have to wait for.
    """
    if not ages:
        return None
    return max(boot_seconds - max(ages), 0) + _LATER_WAIT * boot_seconds / servers


def pass_in_boots(evidence: Evidence, value: int, discount: float = 1, floor: float = _LEAST_RISK) -> float:
    """Return the time of a pass near a value as a share of a boot's time, times `discount`, and at least `floor`.

    Until a boot and a pass have both been timed, return a fixed guess.
    """
    if not evidence.boot_seconds or not evidence.served:
        return _UNPRICED_RISK
    return max(discount * pass_seconds(evidence, value) / evidence.boot_seconds, floor)


def pass_seconds(evidence: Evidence, value: int) -> float:
    """Estimate the seconds of a pass at a value from the nearest value that passed. It is infinite if none has.

    For a larger value, the time is extended along the line from the quickest pass to the nearest, if the nearest has
    more than twice the quickest's value.
    """
    passes = evidence.served
    if not passes:
        return inf
    nearest = min(reversed(passes), key=lambda probe: abs(probe.value - value))  # of equals, the latest
    cheapest = min(passes, key=lambda probe: probe.seconds)
    if value <= nearest.value or nearest.value <= 2 * cheapest.value:
        return nearest.seconds
    slope = (nearest.seconds - cheapest.seconds) / (nearest.value - cheapest.value)
    return nearest.seconds + slope * (value - nearest.value)


def best_risk(pass_cost: float, fail_cost: float) -> float:
    """Return how far from the passing side to split a gap, as a share r, to find an edge in the least expected time.

    At that split both outcomes buy information at the same price: r^pass_cost = (1-r)^fail_cost. It is solved by
    bisection, and is at most a half.
    """
    low, high = _LEAST_RISK, 0.5
    for _ in range(20):
        middle = (low + high) / 2
        if middle ** (pass_cost / fail_cost) > 1 - middle:
            high = middle
        else:
            low = middle
    return high
