"""`make bench` fails when the search is worse than the figures that the README of the benchmarks states."""

import pytest

from benchmarks import figures, simulated_speed, spares, verdicts

TABLE = figures.Table(("Fault", "Servers", "Right", "Boots"), naming=2, at_most=["Boots"], at_least=["Right"])
PAGE = f"Text.\n\n{TABLE.head()}\n| **Plain** | 1 | 99.0% | 8 / 10 |\n| | 2 | 98.0% | 9 / 12 |\n\nText.\n"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("| Plain | 2 | 98.0% | 9 / 12 |", []),
        ("| Plain | 2 | 100.0% | 8 / 9 |", []),
        ("| Plain | 1 | 99.0% | 8 / 11 |", ["Plain, 1: Boots is 8 / 11, and was 8 / 10"]),
        ("| Plain | 1 | 98.8% | 8 / 10 |", ["Plain, 1: Right is 98.8%, and was 99.0%"]),
        ("| New | 1 | 99.0% | 8 / 10 |", ["New, 1: no such row"]),
    ],
)
def test_only_a_worse_or_missing_figure_is_reported(row, expected):
    assert list(TABLE.worse([row], PAGE)) == expected


@pytest.mark.parametrize("benchmark", [simulated_speed, spares, verdicts])
def test_the_readme_has_each_table(benchmark):
    assert benchmark.TABLE.head() in figures.README.read_text()


def test_a_worse_figure_ends_the_benchmark_with_an_error():
    row = figures.line([spares.PREDICTED, 1, 8.4, 8.4, 3.0, 4.8])
    with pytest.raises(SystemExit, match=r"Servers started is 3\.0, and was 2\.0"):
        spares.TABLE.hold([row])
