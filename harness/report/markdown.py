"""`report.md`, ready to post: a title, the verdict, the table, the launch, the root error and the environment."""

from collections.abc import Iterator
from dataclasses import dataclass

from harness.base.text import show_settings
from harness.probe.failure import Failure
from harness.records.result import Finding, Result
from harness.report import causes, facts, tables, wording
from harness.report.markup import block, bullets, clipped, code, folded, table, without_html
from harness.report.remarks import remarks
from harness.report.repro.script import render_repro

LONGEST = 65_000  # GitHub takes 65,536 characters, and the poster wants a few of their own
_ROOT_LINES = 6


@dataclass(frozen=True)
class _Budget:
    """How much detail a report has. Smaller budgets are tried until the report fits in a GitHub issue."""

    block: int  # characters for each log, script or launch
    findings: int  # how many are given in full


_BUDGETS = [_Budget(16_000, 32), _Budget(8000, 32), _Budget(8000, 8), _Budget(8000, 2), _Budget(3000, 1)]


def render_markdown(result: Result) -> str:
    """Return `report.md`, with as much detail as fits in a GitHub issue."""
    mask = facts.mask_for(result)
    for budget in _BUDGETS:
        paragraphs = []
        for paragraph in filter(None, _paragraphs(result, budget)):
            paragraphs.append(mask.text(without_html(paragraph)))
            if budget != _BUDGETS[-1] and _length(paragraphs) > LONGEST:
                break
        else:
            break
    while _length(paragraphs) > LONGEST:
        longest = max(range(len(paragraphs)), key=lambda index: len(paragraphs[index]))
        paragraphs[longest] = "(Too long to post: see `report.html`.)"
    return "\n\n".join(paragraphs) + "\n"


def _length(paragraphs: list[str]) -> int:
    """Return an upper bound of the length that GitHub counts: an emoji is two, and so is each line end."""
    return sum(len(text.encode("utf-16-le", "replace")) // 2 + text.count("\n") + 4 for text in paragraphs)


def _paragraphs(result: Result, budget: _Budget) -> Iterator[str]:
    """Yield the paragraphs of the report. Empty ones are dropped by the caller."""
    yield f"# {wording.title(result, code)}"
    several = len(result.findings) > 1
    if several:
        yield bullets([_one_line_summary(finding) for finding in result.findings])
    in_full = sorted(result.findings, key=lambda finding: not finding.saw_failure)[: budget.findings]
    for finding in result.findings:
        if any(finding is each for each in in_full):
            yield f"## {code(show_settings(finding.variant))}" if several else ""
            yield from _finding_section(finding, result, "###" if several else "##", budget.block)
    if len(in_full) < len(result.findings):
        yield "The other variants are given in full in `report.html`."

    if any(result.cases):
        script = render_repro(result)
        yield "## To reproduce"
        yield "`repro.sh` starts the server, sends the requests and says what happened. It runs without crashladder."
        if facts.mask_for(result).text(script) != script:
            yield "In this copy, `HOST` and `~` stand for masked names: put your own in their place."
        yield folded("repro.sh", script, "sh") if len(script) <= budget.block else "It is too long to quote: attach it."
    yield "## Environment"
    distinct = tables.distinct_environments(in_full)
    shown: set[str | None] = {None}
    for finding in distinct:
        yield f"With {code(show_settings(finding.variant))}:" if len(distinct) > 1 else ""
        yield table(tables.environment(result, finding, code))
        if finding.environment and (printed := finding.environment.collect_env) not in shown:
            shown.add(printed)
            yield folded("The output of <code>python -m vllm.collect_env</code>", clipped(printed or "", budget.block))
    yield bullets(facts.about_the_run(result, code))


def _one_line_summary(finding: Finding) -> str:
    what = f" {code(finding.failure.exception or finding.failure.kind)}" if finding.failure else ""
    kind = f" ({finding.failure.kind})" if finding.failure and finding.failure.exception else ""
    return f"{code(show_settings(finding.variant))}: **{wording.verdict(finding, code)}**{what}{kind}"


def _finding_section(finding: Finding, result: Result, heading: str, room: int) -> Iterator[str]:
    """Yield the paragraphs about one finding. `room` limits each block of code."""
    yield f"**{wording.verdict(finding, code)}**"
    if finding.failure:
        yield wording.failure_sentence(finding.failure, code)
    yield bullets(remarks(finding, code))
    if finding.tested:
        yield table(tables.results(result, finding, code))
    if finding.minimized:
        yield f"{heading} Which settings matter"
        yield table(tables.settings_that_matter(finding.minimized, code))
        yield "Needed means needed for the failing request, once the irrelevant settings are gone."
        yield folded("The smallest scenario that still fails", clipped(finding.minimized.scenario, room), "yaml")
    if finding.launch:
        yield f"{heading} Launch"
        yield block(clipped(facts.launch_of(result, finding), room), "sh")
        yield f"Each probe: {code(facts.each_probe(result, finding))}."
    if finding.failure:
        yield f"{heading} Root error"
        yield from _failure_section(finding.failure, room)
        if log := facts.read_log(result.folder, finding.boot, room):
            yield folded(f"The log of boot {finding.boot}", log)
    if finding.diagnosis and finding.diagnosis.failure:
        yield f"{heading} With blocking launches and eager mode"
        yield from _failure_section(finding.diagnosis.failure, room)
    for other in finding.other_failures:
        yield f"{heading} A different failure"
        yield wording.failure_sentence(other, code)
        yield from _failure_section(other, room // 2)


def _failure_section(failure: Failure, room: int) -> Iterator[str]:
    """Yield a failure's last lines, what was seen from outside, and its folded traceback and stacks."""
    lines = failure.excerpt.splitlines()
    if lines:
        yield block(clipped("\n".join(lines[-_ROOT_LINES:]), room // 4))
    if failure.signals:
        yield "Seen from outside: " + "; ".join(map(code, failure.signals)) + "."
    yield from causes.describe_scheduled(failure.scheduled)
    if len(lines) > _ROOT_LINES:
        yield folded("The whole traceback", clipped(failure.excerpt, room))
    if failure.stacks:
        yield folded("Stacks", clipped(failure.stacks, room))
