"""The tables of a report, for Markdown and HTML alike."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import median
from typing import Any

from harness.base.terms import Conclusion, Likeness
from harness.base.text import Quote, count_of, show_settings, show_value
from harness.records.followups import Effect, Minimized, Setting
from harness.records.measures import Measures
from harness.records.result import Finding, Result, ValueRow
from harness.report.reasons import CANNOT_TELL, times_served
from harness.report.wording import root_error
from harness.traffic.checks.needle import Needle

_MOST_ROWS = 600
_FINER = {"Seconds", "Mean length", "By position"}  # columns that only the HTML page has room for
_MOST_POSITIONS = 16


@dataclass(frozen=True)
class Table:
    """A table whose cells are ready to show."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    bold: frozenset[int] = frozenset()  # the indexes of the rows to emphasise

    def without_empty_columns(self) -> "Table":
        """Return the table without the columns in which every cell is empty."""
        kept = [n for n in range(len(self.header)) if any(row[n] for row in self.rows)]
        return Table([self.header[n] for n in kept], [[row[n] for n in kept] for row in self.rows], self.bold)


def number(value: float | None, form: str) -> str:
    """Format a number, or return "" for None."""
    return "" if value is None else format(value, form)


def _by_position(measures: Measures) -> str:
    """Return the acceptance rate at each draft position."""
    rates = [f"{rate:.2f}" for rate in measures.acceptance_by_position or ()]
    return ", ".join(rates[:_MOST_POSITIONS]) + (", ..." if len(rates) > _MOST_POSITIONS else "")


def _cache_hits(measures: Measures) -> str:
    hits = measures.cache_hit_tokens
    return f"{hits} ({measures.cache_hit_rate:.0%})" if hits else number(hits, "d")


_MEASURES: dict[str, Callable[[Measures], str]] = {
    "First token, s": lambda measures: number(measures.ttft_seconds, ".2f"),
    "Tokens/s": lambda measures: number(measures.tokens_per_second, ".1f"),
    "Acceptance": lambda measures: number(measures.acceptance_rate, ".1%"),
    "Mean length": lambda measures: number(measures.acceptance_length, ".2f"),
    "By position": _by_position,
    "Cache hits": _cache_hits,
}


def edge_values(finding: Finding) -> list[Any]:
    """Return the values on each side of a boundary, and for a band also the one from which everything failed."""
    far = [] if finding.always_fails_from is None else [finding.always_fails_from]
    return [finding.passes_at, finding.fails_at, *far] if finding.axis else []


def results(result: Result, finding: Finding, quote: Quote, most_rows: int = _MOST_ROWS) -> Table:
    """Return the table of tested values, in at most `most_rows` rows if that leaves room for the boundary's own."""
    boundary = edge_values(finding)
    groups = _groups(finding, most_rows)
    name = quote(finding.axis or "") or "Request"
    header = [name, "Result", "Passed", "Failed", "Boots", "Restarts", "Seconds", *_MEASURES]
    rows = [_row(alike, finding, quote) for alike in groups]
    if result.settings.get("checks", {}).get("needle"):
        header.append("Needle")
        for row, alike in zip(rows, groups, strict=True):
            row.append(_needle_cell(alike, finding))
    bold = frozenset(n for n, alike in enumerate(groups) if alike[0].value in boundary)
    return Table(header, rows, bold).without_empty_columns()


def _groups(finding: Finding, most: int) -> list[list[ValueRow]]:
    """Return the values that share each row of the table. Each side of the boundary has a row of its own.

    So has each rung, and neighbours between them share one if they have the same outcome. If that makes more than
    `most` rows, rungs share too, and then so do neighbours with different outcomes.
    """
    boundary = edge_values(finding)

    def grouped(*, rungs_apart: bool, outcomes_apart: bool) -> list[list[ValueRow]]:
        """Group neighbouring values. The boundary's, and those that are to be kept apart, do not share."""

        def key(row: ValueRow) -> tuple[str, str]:
            stands_alone = row.value in boundary or (rungs_apart and row.rung)
            return repr(row.value) if stands_alone else "", outcome_of(row, finding, str) if outcomes_apart else ""

        return [list(group) for _, group in groupby(finding.tested, key)]

    groups = grouped(rungs_apart=True, outcomes_apart=True)
    if len(groups) > most:
        groups = grouped(rungs_apart=False, outcomes_apart=True)
    if len(groups) > most:
        groups = grouped(rungs_apart=False, outcomes_apart=False)
    return groups


def what_differs(full: Table) -> tuple[Table | None, dict[str, str]]:
    """Split a table of results into the columns that differ between its rows, and the one value of each other column.

    The finer measures are left out. The table is None if nothing differs.
    """
    columns = {name: [row[n] for row in full.rows] for n, name in enumerate(full.header) if n and name not in _FINER}
    if set(columns.get("Cache hits", ())) <= {"", "0"}:
        columns.pop("Cache hits", None)
    filled = {name: list(filter(None, cells)) for name, cells in columns.items()}
    same = {name: cells[0] for name, cells in filled.items() if len(set(cells)) == 1}
    kept = {name: cells for name, cells in columns.items() if name not in same}
    rows = [[row[0], *(cells[n] for cells in kept.values())] for n, row in enumerate(full.rows)]
    differing = Table([full.header[0], *kept], rows, full.bold) if kept else None
    return differing, same


def beyond_the_verdict(same: dict[str, str], finding: Finding, rows: int) -> dict[str, str]:
    """Leave out of the figures that all of a table's rows share those that the verdict and its remarks give.

    `same` has those figures by their column, and `rows` is the number of rows.
    """
    if finding.conclusion == Conclusion.INCONCLUSIVE:
        said = set()
    else:
        said = {"Result", "Passed", "Failed", "Boots"} if rows == 1 else {"Result"}
    # That the engine never restarted is the point of a run without a failure, so only there a zero is news.
    counts = {"Passed", "Failed"} | (set() if finding.conclusion == Conclusion.NO_FAILURE else {"Restarts"})
    return {name: cell for name, cell in same.items() if name not in said and not (name in counts and cell == "0")}


def _needle_cell(alike: Sequence[ValueRow], finding: Finding) -> str:
    """Say whether the replies at these values found the needle. Return "" if they failed in another way."""
    fails_by_missing = finding.failure and finding.failure.kind == Needle.kind
    if fails_by_missing and any(row.failures for row in alike):
        return "missed"
    return "found" if any(row.passes for row in alike) else ""


def _values_cell(alike: Sequence[ValueRow], finding: Finding, quote: Quote) -> str:
    """Name one value, or the first and the last of several neighbouring ones. Only numbers go unquoted."""
    values = show_value(alike[0].value)
    if len(alike) > 1:
        values = f"{len(alike)} values from {values} to {show_value(alike[-1].value)}"
    if isinstance(alike[0].value, int | float):
        return values
    return quote(values) if finding.axis else "as given"


def _row(alike: Sequence[ValueRow], finding: Finding, quote: Quote) -> list[str]:
    """Return the cells for one value, or for neighbouring values with the same outcome."""
    values = _values_cell(alike, finding, quote)
    times = [row.seconds for row in alike if row.seconds is not None]
    outcomes = {outcome_of(row, finding, quote) for row in alike}
    restarts = sum(row.restarts for row in alike)
    return [
        values,
        outcomes.pop() if len(outcomes) == 1 else "mixed",
        str(sum(row.passes for row in alike)),
        str(sum(row.failures + row.other_failures for row in alike)),
        _boots(alike[0]) if len(alike) == 1 else "",
        str(restarts) if restarts or finding.shows_restarts else "",
        f"{median(times):.2f}" if times else "",
        *(show(alike[0].measures) if len(alike) == 1 else "" for show in _MEASURES.values()),
    ]


def _boots(row: ValueRow) -> str:
    """Say on how many boots a value passed and failed. Return "" for a run that did not count them."""
    counts = {"passed": row.passing_boots, "failed": row.failing_boots}
    return ", ".join(f"{verb} on {boots}" for verb, boots in counts.items() if boots)


def outcome_of(row: ValueRow, finding: Finding, quote: Quote) -> str:
    """Return the Result cell for one value."""
    if strays := finding.stray_failures.count(row.value):
        said = count_of(strays, "isolated failure")
        return f"passes, with {said}" if row.passes else said
    if row.failures:
        return "sometimes fails" if row.passes else "FAILS"
    if row.other_failures:
        return "a different failure"
    return "passes" if row.passes else f"not tested: {quote(row.note)}"


def environment(result: Result, finding: Finding, quote: Quote) -> Table:
    """Return the table of the build, the models, the settings in effect and the hardware."""
    resolved = dict(finding.resolved)
    facts = finding.environment
    hardware = result.hardware
    rows: list[tuple[str, object]] = [("vLLM", resolved.pop("vllm", None))]
    if facts:
        rows += [("Image", facts.image), ("Digest", facts.digest), ("Source commit", facts.commit)]
        rows += [("Its Python files were laid over the wheel of", facts.laid_over)]
        rows += [("Patch", f"{file.rpartition('/')[2]}, SHA-256 {digest}") for file, digest in facts.patches.items()]
        for model in facts.models:
            revision = f" at {model.revision}" if model.revision else ""
            limit = f", limit {model.limit}" if model.limit else ""
            changes = f", with {show_settings(model.changes)}" if model.changes else ""
            rows.append((model.role.capitalize(), model.name + revision + limit + changes))
    rows += [("Model runner", resolved.pop("model_runner", None)), ("Settings in effect", show_settings(resolved))]
    if hardware:
        rows += [("Hardware", f"{hardware.label} ({hardware.machine})"), ("Driver", hardware.driver)]
    return Table(["What", "Value"], [[name, quote(str(value))] for name, value in rows if value])


def distinct_environments(findings: Iterable[Finding]) -> list[Finding]:
    """Return one finding for each distinct environment, the failing ones first."""
    distinct: dict[object, Finding] = {}
    for finding in sorted(findings, key=lambda finding: finding.failure is None):
        facts = finding.environment and finding.environment.model_dump_json(exclude={"collect_env"})
        if facts or finding.resolved:
            distinct.setdefault((facts, show_settings(finding.resolved)), finding)
    return list(distinct.values())


_WITHOUT_SETTING = {
    Effect.SERVED: "needed",
    Effect.OTHER_FAILURE: "changes the failure",
    Effect.REFUSED: "could not be tested",
    Effect.UNTESTED: "could not be tested",
    Effect.SAME_FAILURE: "irrelevant",
}
_UNDER_CONTROL = _WITHOUT_SETTING | {Effect.SERVED: "cures it", Effect.SAME_FAILURE: "still fails"}


def settings_that_matter(found: Minimized, quote: Quote) -> Table:
    """Return the table of --minimize: what happened without each setting, and under each control."""

    def evidence(each: Setting) -> str:
        """Return the cell that says what was seen without a setting, or under a control."""
        if each.effect == Effect.SERVED:
            return times_served(each)
        if each.failure and each.likeness == Likeness.UNKNOWN and each.effect != Effect.UNTESTED:
            return f"{root_error(each.failure, quote)}; {CANNOT_TELL}"
        if each.failure and each.effect == Effect.OTHER_FAILURE:
            return root_error(each.failure, quote)
        return quote(each.detail)

    settings = sorted(found.settings, key=lambda each: list(_WITHOUT_SETTING).index(each.effect))
    rows = [[quote(each.name), _WITHOUT_SETTING[each.effect], evidence(each)] for each in settings]
    rows += [[f"Control: {each.name}", _UNDER_CONTROL[each.effect], evidence(each)] for each in found.controls]
    needed = frozenset(n for n, each in enumerate(settings) if each.effect == Effect.SERVED)
    return Table(["Setting", "Is", "Without it, or under the control"], rows, needed)
