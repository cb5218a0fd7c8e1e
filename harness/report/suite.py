"""A suite's `summary.md` and `junit.xml`."""

from collections import Counter
from collections.abc import Iterator
from urllib.parse import quote

from harness.base import privacy
from harness.base.text import count_of, show_duration, show_settings, show_value
from harness.records.comparisons import refused_rungs
from harness.records.result import Comparison
from harness.records.suite import Entry, Suite
from harness.report import evidence, facts, junit, wording
from harness.report.markup import bullets, code, table
from harness.report.remarks import against_expect
from harness.report.tables import Table

_HEADINGS = {
    Comparison.REGRESSED: "Regressed",
    Comparison.DIFFERENT_FAILURE: "A different failure",
    Comparison.BOUNDARY_MOVED: "Boundary moved",
    Comparison.FIXED: "Fixed",
    Comparison.NOT_TESTED: "Not tested",
    Comparison.AS_EXPECTED: "As expected",
    Comparison.SKIPPED: "Skipped",
}


def headline(suite: Suite) -> str:
    """Return the number of variants with each outcome, the worst first."""
    counts = Counter(outcome for entry in suite.entries for outcome in entry.outcomes)
    said = ", ".join(f"{counts[outcome]} {outcome.words}" for outcome in _HEADINGS if counts[outcome])
    return said or "no scenario was selected"


def lines_of(entry: Entry) -> list[junit.Line]:
    """Return a line for each variant of a scenario, and one for an error that stopped its run."""
    lines = junit.lines_of(entry.result) if entry.result else []
    if entry.trouble or not lines:
        trouble = privacy.masked_here(entry.trouble)
        lines.append(junit.Line(entry.scenario, "(the run)" if lines else "", Comparison.NOT_TESTED, trouble))
    return lines


def render_junit(suite: Suite) -> str:
    """Return a suite's `junit.xml`."""
    return junit.render_junit([lines_of(entry) for entry in suite.entries])


def render_summary(suite: Suite, *, links: bool = True) -> str:
    """Return `summary.md`. With `links`, each scenario's name links to its report."""
    return privacy.masked_here("\n\n".join(filter(None, _paragraphs(suite, links)))) + "\n"


def _paragraphs(suite: Suite, links: bool) -> Iterator[str]:
    """Yield the paragraphs of the summary: what changed, a table for each outcome, and facts about the run."""
    yield f"# crashladder: {headline(suite)}"
    rows = [row for entry in suite.entries for row in _rows(entry, links)]
    changed = [f"{cells[0]}: {cells[2]}" for _, cells in rows if cells[2] not in {"", "unchanged", "not tested"}]
    yield "Since the last run:\n\n" + bullets(changed) if changed else ""
    for outcome, heading in _HEADINGS.items():
        if group := [cells for each, cells in rows if each == outcome]:
            yield f"## {heading}"
            yield table(Table(["Scenario", "Result", "Since the last run", "Boots"], group).without_empty_columns())
    yield "## Run"
    yield bullets(_about_the_suite(suite))


def _about_the_suite(suite: Suite) -> Iterator[str]:
    """Yield the last lines of the summary: the effort, the builds, the hardware and any notes."""
    results = [entry.result for entry in suite.entries if entry.result and not entry.result.skipped]
    boots, spent = sum(result.boots for result in results), sum(result.wall_seconds for result in results)
    yield f"{count_of(boots, 'boot')} in {show_duration(spent)}, from {suite.started}"
    yield from (f"{code(tag)} was pinned to {code(pin)}" for tag, pin in suite.pins.items())
    if versions := facts.vllm_versions(results):
        yield f"vLLM {', '.join(map(code, versions))}"
    if hardware := sorted({result.hardware.label for result in results if result.hardware}):
        yield f"On {', '.join(map(code, hardware))}"
    yield from (f"{code(entry.scenario)}: {code(entry.note)}" for entry in suite.entries if entry.note)
    yield from (f"Note: {code(note)}" for note in suite.notes)


def _rows(entry: Entry, links: bool) -> Iterator[tuple[Comparison, list[str]]]:
    """Yield the outcome and the table cells of each variant of a scenario."""
    name, result = code(entry.scenario), entry.result
    if result is None:
        yield Comparison.NOT_TESTED, [name, code(entry.trouble), "", ""]
        return
    name = f"[{name}]({quote(entry.folder or '')}/report.md)" if links else name
    for finding, outcome, change in zip(result.findings, entry.outcomes, entry.changes, strict=True):
        said = [code(finding.reason or "") if result.skipped else wording.verdict(finding, code)]
        said += [wording.failure_sentence(each, code) for each in (finding.failure, *finding.other_failures) if each]
        if refused := refused_rungs(finding):
            said.append(f"Could not be tested: {code(', '.join(map(show_value, refused)))}.")
        said += against_expect(finding, code) if outcome != Comparison.AS_EXPECTED else []
        said += evidence.fix_doubt(finding, code)
        said += [code(entry.trouble)] if entry.trouble else []
        boots = {probe.boot for probe in result.probe_log if probe.variant_index == result.findings.index(finding)}
        cells = [
            f"{name} {code(show_settings(finding.variant))}".strip(),
            " ".join(said),
            change.words if change else "",
            "" if result.skipped else str(len(boots) if len(result.findings) > 1 else result.boots),
        ]
        yield outcome, [facts.mask_for(result).text(cell) for cell in cells]
