"""A suite's `summary.md` and `junit.xml`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from urllib.parse import quote

from harness.base.text import count_of, show_duration, show_settings
from harness.records.hunt import BUGS
from harness.records.result import Comparison, Finding
from harness.records.suite import Trend
from harness.report import evidence, facts, hunt as hunt_report, junit, morning, wording
from harness.report.markup import bullets, code, table
from harness.report.reasons import but, worded
from harness.report.remarks import against_expect
from harness.report.tables import Table
from harness.report.view import PublicEntry, PublicHunt, PublicResult, PublicSuite
from harness.rulings.coverage import gaps

_IF_INTENDED = "If that is intended, write `expect: {conclusion: no-failure}`."
_HEADINGS = {
    Comparison.REGRESSED: "Regressed",
    Comparison.DIFFERENT_FAILURE: "A different failure",
    Comparison.BOUNDARY_MOVED: "Boundary moved",
    Comparison.DRAFTING_STOPPED: "Drafting stopped",
    Comparison.FIXED: "Fixed",
    Comparison.NOT_TESTED: "Not tested",
    Comparison.KNOWN: "Known",
    Comparison.AS_EXPECTED: "As expected",
    Comparison.SKIPPED: "Skipped",
}


def totals(suite: PublicSuite) -> str:
    """Return the number of variants with each outcome, the worst first."""
    counts = Counter(outcome for entry in suite.entries for outcome in entry.outcomes)
    said = ", ".join(f"{counts[outcome]} {outcome.words}" for outcome in _HEADINGS if counts[outcome])
    return said or "no scenario was selected"


def lines_of(entry: PublicEntry) -> list[junit.Line]:
    """Return the JUnit test cases of one scenario of a suite.

    There is one for each variant, with its outcome in the suite, or else those of its hunt. An error that stopped the
    scenario adds one that is not tested, and so does having no other.
    """
    run_lines = junit.lines_of(entry.result) if entry.result else []
    lines = []
    for line, outcome, trend in zip(run_lines, entry.outcomes, entry.trends, strict=False):
        reason = f" {but(trend.reason)}" if trend.reason else ""
        lines.append(replace(line, outcome=outcome, verdict=line.verdict + reason))
    lines += hunt_report.lines_of(entry.hunt) if entry.hunt else []
    if entry.trouble or not lines:
        lines.append(junit.Line(entry.scenario, "(the run)" if lines else "", Comparison.NOT_TESTED, entry.trouble))
    return lines


def render_junit(suite: PublicSuite) -> str:
    """Return a suite's `junit.xml`."""
    return junit.render_junit([lines_of(entry) for entry in suite.entries])


def render_summary(suite: PublicSuite, *, links: bool = True) -> str:
    """Return `summary.md`. With `links`, each scenario's name links to its report."""
    return "\n\n".join(filter(None, _paragraphs(suite, links))) + "\n"


def _paragraphs(suite: PublicSuite, links: bool) -> Iterator[str]:
    """Yield the paragraphs of the summary: what changed, a table for each outcome, and facts about the run."""
    headline = morning.lead(suite, code)
    yield f"# crashladder: {headline or totals(suite)}"
    yield headline and f"In all: {totals(suite)}."
    yield from morning.sections(suite, links)
    rows = [row for entry in suite.entries for row in _rows(entry, links)]
    for outcome, heading in _HEADINGS.items():
        if group := [cells for row_outcome, cells in rows if row_outcome == outcome]:
            yield f"## {heading}"
            yield table(Table(["Scenario", "Result", "Since the last run", "Boots"], group).without_empty_columns())
    for entry in suite.entries:
        if entry.hunt and not entry.hunt.skipped:
            yield f"## Hunt on {code(entry.scenario)}"
            yield bullets(_about_the_hunt(entry.hunt, entry.folder if links else None))
    yield "## Run"
    yield bullets(_about_the_suite(suite))


def _linked(name: str, folder: str | None, file: str) -> str:
    """Return a name as a link to a file in a folder, or as it is without a folder."""
    return f"[{code(name)}]({quote(f'{folder}/{file}')})" if folder else code(name)


def _about_the_hunt(hunt: PublicHunt, folder: str | None) -> Iterator[str]:
    """Yield a line for each failure that a hunt met, the new ones first, and then what it covered.

    With `folder`, which is the hunt's, each bug links to its report.
    """
    for find in sorted((*hunt.bugs, *hunt.strays), key=lambda find: find.known):
        label = ""
        if not find.known:
            label = "**Not dealt with.** " if find.met_before else "**New.** "
        if find in hunt.bugs:
            report = _linked(find.bug or "", folder, f"{BUGS}/{find.bug}/report.md")
            yield f"{report}: {label}{' '.join(hunt_report.about_bug(hunt, find, code))}"
        else:
            yield f"{label}{hunt_report.about_unconfirmed(find, code)}"
    yield from (hunt_report.about_coverage(coverage, code) for coverage in hunt.coverage)
    yield f"{count_of(hunt.requests, 'request')}, with seed {hunt.seed}"


def _about_the_suite(suite: PublicSuite) -> Iterator[str]:
    """Yield the last lines of the summary: the effort, the builds, the hardware and any notes."""
    results = [entry.result for entry in suite.entries if entry.result and not entry.result.skipped]
    hunts = [entry.hunt for entry in suite.entries if entry.hunt]
    work: list[PublicResult | PublicHunt] = [*results, *hunts]
    boots, seconds = sum(each.boots for each in work), sum(each.wall_seconds for each in work)
    yield f"{count_of(boots, 'boot')} in {show_duration(seconds)}, from {suite.started}"
    yield from (f"{code(tag)} was pinned to {code(pin)}" for tag, pin in suite.pins.items())
    yield from _what_ran(results, hunts)
    yield from (f"{code(entry.scenario)}: {code(entry.note)}" for entry in suite.entries if entry.note)
    yield from (f"Note: {code(note)}" for note in suite.notes)


def _what_ran(results: list[PublicResult], hunts: list[PublicHunt]) -> Iterator[str]:
    """Yield a line with the versions of vLLM that a suite ran, and one with its hardware, as far as they are known."""
    versions = dict.fromkeys([*facts.vllm_versions(results), *(hunt.vllm for hunt in hunts if hunt.vllm)])
    if versions:
        yield f"vLLM {', '.join(map(code, versions))}"
    hardware = sorted({result.hardware.label for result in results if result.hardware})
    if hardware:
        yield f"On {', '.join(map(code, hardware))}"


def _rows(entry: PublicEntry, links: bool) -> Iterator[tuple[Comparison, list[str]]]:
    """Yield the outcome and the table cells of each variant of a scenario. A hunt has one row.

    The cells are the name, the result, the change since the last run, and the boots. With `links`, the name links to
    its report.
    """
    folder = entry.folder if links else None
    trouble = [code(entry.trouble)] if entry.trouble else []
    if hunt := entry.hunt:
        answer_of_hunt = code(hunt.stopped_because or "") if hunt.skipped else f"Hunt: {hunt_report.headline(hunt)}."
        name = _linked(entry.scenario, folder, "summary.md")
        yield entry.outcomes[0], [name, " ".join([answer_of_hunt, *trouble]), "", str(hunt.boots or "")]
        return
    name = _linked(entry.scenario, folder, "report.md")
    result = entry.result
    if result is None:
        yield Comparison.NOT_TESTED, [name, code(entry.trouble), "", ""]
        return
    for finding, outcome, trend in zip(result.findings, entry.outcomes, entry.trends, strict=True):
        answer = code(finding.reason or "") if result.skipped else wording.verdict(finding, code)
        cells = [
            f"{name} {code(show_settings(finding.variant))}".strip(),
            " ".join([answer, *_details(finding, outcome, trend), *trouble]),
            trend.change.words if trend.change else "",
            _boots(result, finding),
        ]
        yield outcome, cells


def _details(finding: Finding, outcome: Comparison, trend: Trend) -> Iterator[str]:
    """Yield the sentences after a variant's verdict: its failures, what was not tested, and why it fails the suite.

    `outcome` is how it compares with what the scenario expects, and `trend` how it compares with earlier runs.
    """
    for failure in (finding.failure, *finding.other_failures):
        if failure:
            yield wording.failure_sentence(failure, code)
    if finding.saw_failure:  # without a failure, the verdict itself names what was not tested
        yield from (f"Not all was tested: {worded(gap, code)}." for gap in gaps(finding))
    if trend.reason:
        yield but(trend.reason, code)
    if outcome != Comparison.AS_EXPECTED:
        yield from against_expect(finding, code)
    yield from evidence.fix_doubt(finding, code)
    # It failed in the last run, and passes now without proof of a fix: say how to accept that.
    if finding.fix_doubt and trend.before and trend.before.saw_failure:
        yield _IF_INTENDED


def _boots(result: PublicResult, finding: Finding) -> str:
    """Return the cell with the number of boots that one variant of a run used. It is empty for a skipped run."""
    if result.skipped:
        return ""
    if len(result.findings) == 1:
        return str(result.boots)
    variant = result.findings.index(finding)
    return str(len({probe.boot for probe in result.probe_log if probe.variant_index == variant}))
