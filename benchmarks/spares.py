"""Several servers against midpoint bisection on one, at the H200's prices, on a virtual clock. Simulated."""

import random
import sys
from dataclasses import replace
from math import inf
from statistics import fmean

from harness.records.problem import Problem
from harness.search.foresight import Neighbours
from tests.simulation import H200, PROBLEM, Fleet, simulate, threshold

BLIND, PREDICTED = "Only pass or fail is known", "The configs predict it"
K_ALIKE, K_IN_ONE = "k from 1 to 15, with and without prefix caching; both fail", "The same; only the first fails"
K = Problem((1, 15), needs_boot=True)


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
            others = Neighbours(tuple(edge for _, edge in variants[:number]), then)
            shared = {"fleet": fleet, "variant": number, "others": others}
            found = simulate(replace(problem, midpoint=midpoint), threshold(first), steady=False, **shared).verdict
            assert (found.fails_at, found.confirmed) == (first, True) or (first == inf and found.failure is None)
    return (
        fmean(each.now for each in fleets) / 60,
        fmean(each.gpu_seconds for each in fleets) / 60,
        fmean(each.started for each in fleets),
    )


def main():
    faults = int(sys.argv[1]) if len(sys.argv) > 1 else 100
    print("| Case | Servers | Minutes | GPU-minutes | Servers started | Times faster |\n|---|---|---|---|---|---|")
    for case in (BLIND, PREDICTED, K_ALIKE, K_IN_ONE):
        baseline = cost(case, 1, faults, midpoint=True)
        print(f"| {case} | 1, midpoint | {baseline[0]:.1f} | {baseline[1]:.1f} | {baseline[2]:.1f} | |")
        for servers in (1, 2, 4):
            minutes, held, started = cost(case, servers, faults)
            print(
                f"| | {servers} | {minutes:.1f} | {held:.1f} | {started:.1f} | {baseline[0] / minutes:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
