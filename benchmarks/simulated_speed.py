"""The priced search against midpoint bisection, on a virtual clock. Simulated.

Its argument is the number of faults. With the default, it fails if a figure is worse than in README.md.
"""

import random
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from itertools import product

from benchmarks.figures import Table, line
from tests.simulation import H200, MAX_TOKENS, PROBLEM, SPARK, Hardware, K, by_position, simulate, threshold

PREDICTED = "The configs predict the boundary"
SHOWN = "The fault depends on position, and the crash shows it"
SHOWN_IN_STRIDES = "The same, with 1 to 6 tokens a decode step"
BLIND = "Only pass or fail is known"
MISLED = "The same, with a wrong hint from the configs"
RECOVERED = "A Python exception, and only pass or fail is known"
RECOVERED_SHOWN = "A Python exception, whose crash shows the position"
FAULTS = 500
TABLE = Table(("Case", "Hardware", "Midpoint", "Priced", "Times faster"), naming=2, at_most=["Priced"])


@dataclass(frozen=True)
class Cost:
    boots: float
    minutes: float


def cost(case: str, hardware: Hardware, midpoint: bool, faults: int) -> Cost:
    searches = []
    for seed in range(faults):
        dice = random.Random(seed)
        first, elsewhere = (dice.randint(PROBLEM.rungs[0] + 1, PROBLEM.rungs[-1]) for _ in range(2))
        limits = {PREDICTED: (first,), MISLED: (elsewhere,)}.get(case, ())
        strides = {SHOWN: (1,), RECOVERED_SHOWN: (1,), SHOWN_IN_STRIDES: (1, 2, 3, 4, 5, 6)}.get(case)
        shows = strides and by_position(first, hardware, MAX_TOKENS, K, strides)
        problem = replace(PROBLEM, limits=limits, midpoint=midpoint)
        raises = case in (RECOVERED, RECOVERED_SHOWN)
        search = simulate(problem, threshold(first), hardware, MAX_TOKENS, shows=shows, steady=raises, recovers=raises)
        verdict = search.verdict
        assert (verdict.passes_at, verdict.fails_at, verdict.confirmed) == (first - 1, first, True)
        searches.append(search)
    boots = [search.boots for search in searches]
    return Cost(sum(boots) / faults, sum(search.seconds for search in searches) / faults / 60)


def row(case: str, name: str, faults: int) -> str:
    hardware = {"H200": H200, "DGX Spark": SPARK}[name]
    old, new = (cost(case, hardware, midpoint, faults) for midpoint in (True, False))
    cells = [f"{each.boots:.2f} boots, {each.minutes:.1f} min" for each in (old, new)]
    return line([case, name, *cells, f"{old.minutes / new.minutes:.2f}"])


def main() -> None:
    faults = int(sys.argv[1]) if len(sys.argv) > 1 else FAULTS
    print(f"Simulated: the mean of {faults} seeded faults. Every answer was exact and confirmed.")
    print(TABLE.head())
    cases = product(
        (PREDICTED, SHOWN, SHOWN_IN_STRIDES, BLIND, MISLED, RECOVERED, RECOVERED_SHOWN), ("H200", "DGX Spark")
    )
    with ProcessPoolExecutor() as pool:
        futures = [pool.submit(row, case, name, faults) for case, name in cases]
        rows = [future.result() for future in futures]
    print(*rows, sep="\n")
    if faults == FAULTS:
        TABLE.hold(rows)


if __name__ == "__main__":
    main()
