"""How often the search is right about faults that behave as they might on a GPU. Simulated.

Its arguments are the number of searches, and the start of the name of each fault to run. With the default number, it
fails if a figure is worse than in README.md.
"""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import fmean, median
from typing import NamedTuple

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # each search has a process of its own

from benchmarks.figures import Table, line
from tests.fault_models import MODELS, TOO_HARD, grade, is_cleared, run

SEARCHES = 500
WRONG, BOOTS, CLEARED = "Wrong, confirmed", "Boots, median / most", "False all-clear"
HEADINGS = ("Fault", "Met", "Right", WRONG, "Stated confidence", BOOTS, CLEARED)
TABLE = Table(HEADINGS, naming=1, at_most=[WRONG, BOOTS, CLEARED], at_least=["Right"])


class Graded(NamedTuple):
    grade: str
    boots: int
    stated: float | None  # the confidence of a confirmed answer
    cleared: bool  # the same fault would then have been called gone


def graded(name: str, seed: int) -> Graded:
    planted, search = run(name, seed)
    verdict = search.verdict
    cleared = verdict.failure is not None and is_cleared(planted, verdict)
    return Graded(grade(planted, search), search.boots, verdict.confidence if verdict.confirmed else None, cleared)


def row(name: str, runs: list[Graded]) -> str:
    seen = [each for each in runs if each.grade != "unseen"]
    right, wrong = (fmean(each.grade == grade for each in seen) for grade in ("right", "wrong"))
    confidences, boots = [each.stated for each in seen if each.stated], [each.boots for each in seen]
    stated = f"{fmean(confidences):.1%}" if confidences else "none"
    cleared = fmean(each.cleared for each in seen)
    cells = [name, len(seen), f"{right:.1%}", f"{wrong:.1%}", stated, f"{median(boots):g} / {max(boots)}"]
    return line([*cells, f"{cleared:.1%}"])


def main() -> None:
    searches = int(sys.argv[1]) if len(sys.argv) > 1 else SEARCHES
    chosen = tuple(sys.argv[2:])
    print(f"Simulated: {searches} seeded searches of each fault, at H200 prices. Shares are of the runs that met it.")
    print(TABLE.head())
    rows, everything = [], []
    with ProcessPoolExecutor() as pool:
        for name in (name for name in (*MODELS, *TOO_HARD) if name.startswith(chosen or "")):
            runs = list(pool.map(partial(graded, name), range(searches), chunksize=5))
            everything += runs
            rows.append(row(name, runs))
            print(rows[-1], flush=True)
    total = row("All", everything)
    print(total)
    if searches == SEARCHES:
        TABLE.hold(rows if chosen else [*rows, total])


if __name__ == "__main__":
    main()
