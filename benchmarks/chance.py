"""How often the search is right about a failure that comes by chance. Simulated."""

import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import fmean, median

from tests.simulation import search_by_chance

RATES = (0.3, 0.5, 0.8, 1.0)


def row(rate: float, searches: int) -> str:
    counts: Counter[str] = Counter()
    boots, probes, stated = [], [], []
    for seed in range(searches):
        first, search = search_by_chance(rate, seed)
        verdict = search.verdict
        assert verdict is not None
        exact = (verdict.passes_at, verdict.fails_at) == (first - 1, first)
        counts.update(exact=exact, wrong=verdict.confirmed and not exact, missed=verdict.failure is None)
        boots.append(search.boots)
        probes.append(len(search.observations))
        stated += [verdict.confidence] if verdict.confirmed and verdict.confidence else []
    shares = " | ".join(f"{counts[name] / searches:.1%}" for name in ("exact", "wrong", "missed"))
    return f"| {rate} | {shares} | {fmean(stated):.1%} | {median(boots):g} | {median(probes):g} |"


def main() -> None:
    searches = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    print(f"Simulated: {searches} seeded searches a row, between rungs of 120k and 150k, at H200 prices.")
    print("| Rate | Exact | Wrong, confirmed | Never seen | Stated confidence | Boots | Probes |")
    print("|---|---|---|---|---|---|---|")
    with ProcessPoolExecutor() as pool:
        for line in pool.map(partial(row, searches=searches), RATES):
            print(line, flush=True)


if __name__ == "__main__":
    main()
