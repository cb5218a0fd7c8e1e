"""The one table of a run with a matrix, and the words for which of its settings made a difference."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from harness.base.text import Quote, show_settings, show_value
from harness.records.result import Finding, Result
from harness.report import wording
from harness.report.tables import Table, edge_values, outcome_of
from harness.rulings.matrix import matters
from harness.scenario.axes import VARIANT


@dataclass(frozen=True)
class _Grid:
    corner: str
    rows: list[str]
    columns: list[str]
    cells: list[list[str]]

    def turned(self, corner: str) -> "_Grid":
        """Return the grid with its rows and columns swapped."""
        return _Grid(corner, self.columns, self.rows, [list(each) for each in zip(*self.cells, strict=True)])

    def table(self) -> Table:
        return Table([self.corner, *self.columns], [[a, *b] for a, b in zip(self.rows, self.cells, strict=True)])


_MOST_COLUMNS = 6  # a table with more variants than that has a row for each


def table(result: Result, quote: Quote) -> Table | None:
    """Return the table of every variant at every rung and at each one's boundary, or None without a matrix.

    It has a row for each value and a column for each variant, or the other way round if that would be too wide.
    """
    findings = result.findings
    if len(findings) < 2:
        return None
    if not (axis := findings[0].axis):
        return _without_ladder(findings, quote).table()
    values = _values_to_show(findings, result.settings["ladder"][axis])
    value_names = [wording.quoted_value(value, quote) for value in values]
    variant_names = [quote(show_settings(finding.variant)) for finding in findings]
    cells = [[_cell(finding, value, quote) for finding in findings] for value in values]
    grid = _Grid(corner=quote(axis), rows=value_names, columns=variant_names, cells=cells)
    is_too_wide = len(findings) > max(_MOST_COLUMNS, len(values))
    return (grid.turned(quote(axis)) if is_too_wide else grid).table()


def _without_ladder(findings: Sequence[Finding], quote: Quote) -> _Grid:
    """Return the grid of outcomes for a matrix that has no axis.

    It has a row for each value of the matrix's first setting, and a column for each combination of the others.
    """
    first_setting, *other_settings = findings[0].variant
    cells: dict[str, dict[str, str]] = {}
    for finding in findings:
        column = (
            quote(show_settings({name: finding.variant[name] for name in other_settings}))
            if other_settings
            else "Result"
        )
        row_name = wording.quoted_value(finding.variant[first_setting], quote)
        cells.setdefault(row_name, {})[column] = _cell(finding, None, quote)  # without an axis, the value is None
    columns = list(next(iter(cells.values())))
    return _Grid(
        corner=quote(first_setting),
        rows=list(cells),
        columns=columns,
        cells=[list(row.values()) for row in cells.values()],
    )


def _values_to_show(findings: Sequence[Finding], ladder: Sequence[Any]) -> list[Any]:
    """Return the values of the axis that the table shows, each once, and sorted if they are numbers.

    Those are each rung, tried or not, each side of a boundary, and the ends of each range that fails.
    """
    wanted = [rung for rung in ladder if isinstance(rung, int)]  # a scan's rows do not mark the ladder's values
    for finding in findings:
        wanted += [*(row.value for row in finding.tested if row.rung), *finding.not_tried, *edge_values(finding)]
        wanted += [end for ends in finding.failing_ranges for end in ends]
    values = list({show_value(value): value for value in wanted if value is not None}.values())
    return sorted(values) if all(isinstance(value, int | float) for value in values) else values


def _cell(finding: Finding, value: Any, quote: Quote) -> str:
    """Return what happened to one variant at one value, as in "FAILS (2 of 3)".

    The first number counts the probes that failed, or if none did, those that passed.
    """
    row = next((row for row in finding.tested if row.value == value), None)
    if row is None:
        return "not tried"
    failed = row.failures + row.other_failures
    outcome = outcome_of(row, finding, quote)
    probes = failed + row.passes
    return f"{outcome} ({failed or row.passes} of {probes})" if probes else outcome


def remarks(result: Result, quote: Quote) -> Iterator[str]:
    """Name each setting of the matrix that made no difference."""
    for setting in result.findings[0].variant:
        if matters(result.findings, setting) is False:  # None means that it is not known
            values = {show_value(finding.variant[setting]): None for finding in result.findings}
            listed = wording.listed(list(map(quote, values)))
            subject = "The variant" if setting == VARIANT else quote(setting)
            yield f"{subject} makes no difference: the answer is the same for each of {listed}."


def named_variants(result: Result, quote: Quote) -> Iterator[str]:
    """Say which settings each named variant stands for."""
    for name in result.settings.get("matrix", {}).get(VARIANT, ()):
        settings = result.settings["variants"].get(name) or {}
        if settings:
            yield f"The variant {quote(name)} has {quote(show_settings(settings))}."
        else:
            yield f"The variant {quote(name)} changes nothing."


def conditions(result: Result, finding: Finding) -> dict[str, Any]:
    """Return the settings of a finding's variant, without those that made no difference."""
    return {name: value for name, value in finding.variant.items() if matters(result.findings, name) is not False}
