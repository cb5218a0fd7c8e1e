"""JUnit XML: a test suite for each scenario, and a test case for each of its variants."""

from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

from harness.base.text import show_settings
from harness.records.result import Comparison
from harness.report import wording
from harness.report.markup import showable
from harness.report.remarks import remarks
from harness.report.view import PublicResult

# The element that marks a test case. None is for one that passes, and any outcome that is not listed is a "failure".
_TAG_BY_OUTCOME = {
    Comparison.AS_EXPECTED: None,
    Comparison.KNOWN: None,
    Comparison.NOT_TESTED: "error",
    Comparison.SKIPPED: "skipped",
}


@dataclass(frozen=True)
class Line:
    """The outcome of one variant of one scenario."""

    scenario: str
    variant: str
    outcome: Comparison
    verdict: str
    details: str = ""
    seconds: float = 0


def lines_of(result: PublicResult) -> list[Line]:
    """Return the outcome of each variant of a run, as a test case for JUnit. They share the run's time equally."""
    seconds_each = result.wall_seconds / len(result.findings)
    lines = []
    for finding in result.findings:
        failure = [wording.failure_sentence(finding.failure)] if finding.failure else []
        details = "\n".join([*failure, *remarks(finding)])
        verdict = (finding.reason or "") if result.skipped else wording.verdict(finding)
        outcome = finding.outcome or Comparison.NOT_TESTED
        variant = show_settings(finding.variant)
        lines.append(Line(result.scenario, variant, outcome, verdict, details, seconds_each))
    return lines


def render_junit(scenarios: Sequence[Sequence[Line]]) -> str:
    """Return JUnit XML with a test suite for each scenario, and a test case for each of that scenario's lines.

    A case that did not pass gets a `failure`, `error` or `skipped` element. One that passed has its text as its output.
    """
    all_lines = [line for lines in scenarios for line in lines]
    root = ElementTree.Element("testsuites", name="crashladder", attrib=_totals(all_lines))
    for lines in scenarios:
        name = showable(lines[0].scenario)
        suite = ElementTree.SubElement(root, "testsuite", name=name, attrib=_totals(lines))
        for line in lines:
            attributes = {"classname": name, "name": showable(line.variant) or name, "time": f"{line.seconds:.1f}"}
            case = ElementTree.SubElement(suite, "testcase", attributes)
            text = showable(f"{line.verdict}\n{line.details}")
            if tag := _TAG_BY_OUTCOME.get(line.outcome, "failure"):
                message = showable(f"{line.outcome.words}: {line.verdict}")
                ElementTree.SubElement(case, tag, type=line.outcome, message=message).text = text
            else:
                ElementTree.SubElement(case, "system-out").text = text
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _totals(lines: Sequence[Line]) -> dict[str, str]:
    """Return the counts and the time that JUnit wants as attributes of a group of test cases."""
    tags = [_TAG_BY_OUTCOME.get(line.outcome, "failure") for line in lines]
    counts = {"failures": tags.count("failure"), "errors": tags.count("error"), "skipped": tags.count("skipped")}
    seconds = f"{sum(line.seconds for line in lines):.1f}"
    return {"tests": str(len(lines)), **{name: str(count) for name, count in counts.items()}, "time": seconds}
