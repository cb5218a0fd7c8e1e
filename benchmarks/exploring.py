"""Whether exploring on a server that recovers makes a search wrong more often, and what it saves. Simulated.

Its argument is the number of searches of each fault. With the default, it fails if a figure is worse than in README.md.
"""

import os
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from statistics import fmean

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # each search has a process of its own

from benchmarks.figures import Table, line
from tests.fault_models import MODELS, TOO_HARD, grade, run_as_exception

SEARCHES = 100
COSTS = ("Wrong, confirmed", "Boots", "Minutes")
TABLE = Table(("Servers", "Met", "Right", *COSTS), naming=1, at_most=COSTS, at_least=["Right"])
OF_REQUESTS = [name for name, plant in (MODELS | TOO_HARD).items() if not plant(random.Random(0)).problem.needs_boot]


def searched(recovers: bool, fault: tuple[str, int]) -> tuple[str, int, float]:
    planted, search = run_as_exception(*fault, recovers=recovers)
    return grade(planted, search), search.boots, search.seconds / 60


def row(recovers: bool, searches: int) -> str:
    with ProcessPoolExecutor() as pool:
        runs = pool.map(partial(searched, recovers), product(OF_REQUESTS, range(searches)), chunksize=5)
        grades, boots, minutes = zip(*(each for each in runs if each[0] != "unseen"), strict=True)
    shares = (f"{grades.count(each) / len(grades):.1%}" for each in ("right", "wrong"))
    name = "One that recovers, then stock" if recovers else "Stock alone"
    return line([name, len(grades), *shares, f"{fmean(boots):.1f}", f"{fmean(minutes):.0f}"])


def main() -> None:
    searches = int(sys.argv[1]) if len(sys.argv) > 1 else SEARCHES
    print(TABLE.head())
    rows = [row(recovers, searches) for recovers in (False, True)]
    print(*rows, sep="\n")
    if searches == SEARCHES:
        TABLE.hold(rows)


if __name__ == "__main__":
    main()
