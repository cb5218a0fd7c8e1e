"""Several servers against midpoint bisection on one, at the H200's prices, on a virtual clock. Simulated.

Its argument is the number of faults. With the default, it fails if a figure is worse than in README.md.
"""

import random
import sys
from dataclasses import replace
from math import inf
from statistics import fmean

from benchmarks.figures import Table, line
from harness.records.problem import Hint, Problem
from tests.simulation import H200, PROBLEM, Fleet, simulate, threshold

BLIND, PREDICTED = "Only pass or fail is known", "The configs predict it"
K_ALIKE, K_IN_ONE = "k from 1 to 15, with and without prefix caching; both fail", "The same; only the first fails"
K = Problem((1, 15), needs_boot=True)
FAULTS = 100
COSTS = ("Minutes", "GPU-minutes", "Servers started")
TABLE = Table(("Case", "Servers", *COSTS, "Times faster"), naming=2, at_most=COSTS)


def searches(case, faults):
    """Yield the problem and the first failing value of each variant, for each fault."""
    if case in (K_ALIKE, K_IN_ONE):
        yield from ([(K, first), (K, first if case == K_ALIKE else inf)] for first in range(2, 16))
        return
    for seed in range(faults):
        first = random.Random(seed).randint(PROBLEM.rungs[0] + 1, PROBLEM.rungs[-1])
        yield [(replace(PROBLEM, limits=(first,) if case == PREDICTED else ()), first)]


def cost(case, servers, faults, *, midpoint=False):
    """Return the mean minutes, the minutes for which one server's GPUs were held, and the servers started."""
    fleets = []
    for variants in searches(case, faults):
        fleets.append(fleet := Fleet(H200, servers))
        for number, (problem, first) in enumerate(variants):
            then = variants[number + 1][0] if number + 1 < len(variants) else None
            guess = Hint(variants[0][1] - 1, variants[0][1]) if number else None
            guessed = replace(problem, midpoint=midpoint, neighbour=guess)
            found = simulate(guessed, threshold(first), steady=False, fleet=fleet, variant=number, then=then).verdict
            assert (found.fails_at, found.confirmed) == (first, True) or (first == inf and found.failure is None)
    return (
        fmean(each.now for each in fleets) / 60,
        fmean(each.gpu_seconds for each in fleets) / 60,
        fmean(each.started for each in fleets),
    )


def rows_of(case, faults):
    baseline = cost(case, 1, faults, midpoint=True)
    yield line([case, "1, midpoint", *(f"{each:.1f}" for each in baseline), ""])
    for servers in (1, 2, 4):
        costs = cost(case, servers, faults)
        yield line(["", servers, *(f"{each:.1f}" for each in costs), f"{baseline[0] / costs[0]:.2f}"])


def main():
    faults = int(sys.argv[1]) if len(sys.argv) > 1 else FAULTS
    print(TABLE.head())
    rows = []
    for case in (BLIND, PREDICTED, K_ALIKE, K_IN_ONE):
        for row in rows_of(case, faults):
            rows.append(row)
            print(row, flush=True)
    if faults == FAULTS:
        TABLE.hold(rows)


if __name__ == "__main__":
    main()
