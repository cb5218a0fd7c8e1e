"""`report.md`, ready to post: a title, the verdict, the table, the launch, the request, the error and the environment.

Its reader has never heard of crashladder. What that reader needs first is in view, and the rest is folded.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from harness.base.text import show_settings
from harness.records.failure import Failure
from harness.records.result import Finding
from harness.report import causes, excerpt, facts, matrix, reduced, steps, tables, wording
from harness.report.markup import block, bullets, clipped, code, folded, lines_in_view, table, without_html
from harness.report.remarks import against_expect, remarks_for_anyone
from harness.report.view import PublicLog, PublicResult
from harness.rulings.matrix import are_alike

LONGEST = 65_000  # GitHub takes 65,536 characters, and the poster wants a few of their own
MOST_LINES = 80  # in view


@dataclass(frozen=True)
class _Budget:
    """How much detail a report has."""

    rows: int = 12  # of a table or a list
    matrix: int = 24  # rows of a matrix's table that is in view. A longer one is folded, and loses none
    frames: int = 4  # of the traceback that is in view
    width: int = 110  # of a launch's lines
    block: int = 16_000  # characters for each log, script, launch or request
    variants: int = 16  # how many of the others are given in a fold


# The cuts that are made in turn until a report fits in a GitHub issue, and those until it has few enough lines in view.
_CUTS_FOR_LENGTH = [{"block": 8000, "variants": 8}, {"variants": 2}, {"block": 3000, "variants": 0}]
_CUTS_FOR_LINES = [
    {"rows": 7, "width": 160},
    {"rows": 5, "frames": 3},
    {"width": 100_000},
    {"rows": 2, "frames": 2, "matrix": 8},
]


def render_markdown(result: PublicResult) -> str:
    """Return `report.md`, with as much detail as leaves it short and fits in a GitHub issue.

    While it has too many characters, or too many lines outside its folded sections, it is rendered again with less
    detail. If no cut is left and it is still too long, its longest paragraphs are replaced by a pointer to
    `report.html`.
    """
    budget = _Budget()
    length_cuts = iter(_CUTS_FOR_LENGTH)
    line_cuts = iter(_CUTS_FOR_LINES)
    while True:
        paragraphs = [without_html(paragraph) for paragraph in _paragraphs(result, budget) if paragraph]
        cuts = next(length_cuts, {}) if _length(paragraphs) > LONGEST else {}
        if lines_in_view(paragraphs) > MOST_LINES:
            cuts = cuts | next(line_cuts, {})
        if not cuts:
            break
        budget = replace(budget, **cuts)
    while _length(paragraphs) > LONGEST:
        longest = max(range(len(paragraphs)), key=lambda index: len(paragraphs[index]))
        paragraphs[longest] = "(Too long to post: see `report.html`.)"
    return "\n\n".join(paragraphs) + "\n"


def _length(paragraphs: list[str]) -> int:
    """Return an upper bound of the length that GitHub counts: an emoji is two, and so is each line end."""
    return sum(len(text.encode("utf-16-le", "replace")) // 2 + text.count("\n") + 4 for text in paragraphs)


def _paragraphs(result: PublicResult, budget: _Budget) -> Iterator[str]:
    """Yield the paragraphs of `report.md`, with as much detail as `budget` allows. The caller drops the empty ones.

    The report is about one main finding, which is a failing one if any is. A run with a matrix also gets one table of
    all its variants.
    """
    failing_first = sorted(result.findings, key=lambda finding: not finding.saw_failure)
    main = wording.main_finding(result) or failing_first[0]
    others = [finding for finding in failing_first if finding is not main]
    yield f"# {wording.title(result, code)}"
    matrix_table = matrix.table(result, code)
    if matrix_table:
        yield from _verdict(main, matrix.conditions(result, main), result, budget, list(matrix.remarks(result, code)))
        yield (
            table(matrix_table)
            if len(matrix_table.rows) <= budget.matrix
            else folded("Every variant at every value", table(matrix_table))
        )
        yield " ".join(islice(matrix.named_variants(result, code), budget.matrix))
    else:
        yield from _answer(main, result, budget)
    if result.reduction and not result.reduction.hunted:
        yield table(reduced.before_and_after(result.reduction))
    yield _other_answers(main, others, budget.rows)
    yield from steps.launch(result, main, budget.width, budget.block)
    yield from steps.request(result, main, budget.block)
    if main.failure:
        yield from _error_section(main.failure, budget)
    yield "## Environment"
    yield _build_line(result, main)
    yield from _folded_sections(main, others[: budget.variants], result, budget)


def _other_answers(main: Finding, others: list[Finding], most: int) -> str:
    """List the variants whose answer differs from the main one, in at most `most` lines. Return "" if none does."""
    differing = [finding for finding in others if not _adds_nothing(finding, main)]
    if not differing:
        return ""
    lines = [_summary(finding) for finding in differing[:most]]
    if len(differing) > most:
        lines[-1] = f"{len(differing) - most + 1} more, which `report.html` has"
    return f"With other settings:\n{bullets(lines)}"


def _adds_nothing(finding: Finding, main: Finding) -> bool:
    """Return True if a variant has the main finding's answer, and nothing else happened to it."""
    return bool(are_alike(finding, main)) and not (finding.other_failures or finding.deaths)


def _summary(finding: Finding) -> str:
    """Return one line for a variant."""
    what = f" {wording.root_error(finding.failure, code)}" if finding.failure else ""
    return f"{code(show_settings(finding.variant))}: {wording.verdict(finding, code)}{what}"


def _answer(finding: Finding, result: PublicResult, budget: _Budget) -> Iterator[str]:
    """Yield a finding's verdict and its table."""
    yield from _verdict(finding, finding.variant, result, budget, [])
    yield from _results(finding, result, budget)


def _verdict(
    finding: Finding, settings: dict[str, Any], result: PublicResult, budget: _Budget, extra_sentences: list[str]
) -> Iterator[str]:
    """Yield a paragraph with a finding's verdict and error, and then a list of the remarks on it.

    `settings` are those that the verdict holds for, and are named before it. `extra_sentences` go after the error.
    """
    variant = f"With {code(show_settings(settings))}: " if settings else ""
    error = f" {wording.failure_sentence(finding.failure, code)}" if finding.failure else ""
    yield " ".join([f"{variant}**{wording.verdict(finding, code)}**{error}", *extra_sentences])
    request_remarks = reduced.remarks(result, code) if result.reduction else steps.options_sent(result, finding)
    remarks = [*request_remarks, *remarks_for_anyone(finding, code)]
    # A remark is never left out. If there are many, they share lines.
    per_line = max(math.ceil(len(remarks) / budget.rows), 1)
    yield bullets(" ".join(remarks[start : start + per_line]) for start in range(0, len(remarks), per_line))


def _results(finding: Finding, result: PublicResult, budget: _Budget) -> Iterator[str]:
    """Yield a table of the values that were tested, with only the columns that differ between its rows.

    A sentence then gives the figures that all rows share. If no column differs, a list of the values replaces the
    table.
    """
    if not finding.tested:
        return
    full_table = tables.results(result, finding, code, budget.rows)
    differing, shared = tables.what_differs(full_table)
    worth_saying = tables.beyond_the_verdict(shared, finding, len(full_table.rows))
    figures = "; ".join(_figure(name, value) for name, value in worth_saying.items())
    if differing:
        yield table(differing)
        yield figures and f"The same in each row that has it. {figures}."
        return
    sentences = []
    if finding.axis:
        sentences.append(
            f"Values of {full_table.header[0]} tried: {wording.listed([row[0] for row in full_table.rows])}."
        )
    if figures:
        sentences.append(f"The same for each. {figures}." if len(full_table.rows) > 1 else f"{figures}.")
    yield " ".join(sentences)


def _figure(column: str, value: str) -> str:
    """Return a column's one value with its name and its unit, such as `First token: 0.25 s`."""
    name, _, unit = column.partition(", ")
    return f"{name}: {value} {unit}".rstrip()


def _error_section(failure: Failure, budget: _Budget) -> Iterator[str]:
    """Yield the section "Error": a shortened traceback, and what the client saw. A part with no content is "".

    `budget.block` is the most characters for a whole traceback, and a shortened one gets a quarter of that.
    """
    lines = excerpt.short_traceback(failure, budget.frames)
    seen = _circumstances(failure)
    yield "## Error" if lines or seen else ""
    yield block(clipped("\n".join(lines), budget.block // 4)) if lines else ""
    yield seen


def _circumstances(failure: Failure) -> str:
    """Say what the client saw of a failure, and how far its requests had got."""
    seen = ["The client saw: " + "; ".join(map(code, failure.signals)) + "."] if failure.signals else []
    return " ".join([*seen, *causes.describe_scheduled(failure.scheduled)])


def _build_line(result: PublicResult, finding: Finding) -> str:
    """Return one line with vLLM's version, its image and the hardware, as far as those are known."""
    value_by_name = {row[0]: row[1] for row in tables.environment(result, finding, code).rows}
    return "; ".join(
        f"{name}: {value_by_name[name]}"
        for name in ("vLLM", "Image", "Source commit", "Model runner", "Hardware")
        if name in value_by_name
    )


def _folded_sections(main: Finding, others: list[Finding], result: PublicResult, budget: _Budget) -> Iterator[str]:
    """Yield the folded sections at the end of the report: the traceback, what else was tried, and the environment."""
    room = budget.block
    if main.failure:
        paragraphs = list(_traceback_and_stacks(main.failure, room))
        whole_log = result.logs.get(main.boot or 0, PublicLog())
        if log := excerpt.log_before(whole_log.text, main.failure):
            paragraphs += [f"The server's log up to the error. {facts.left_out(whole_log)}", block(clipped(log, room))]
        yield folded("The whole traceback, and the log", *paragraphs)
    yield folded("What else was tried", *_also_tried(main, others, result, budget))
    about_the_run = bullets([*facts.about_the_run(result, code), *against_expect(main, code)])
    yield folded("The whole environment", *_environments([main, *others], result, room), about_the_run)


def _also_tried(main: Finding, others: list[Finding], result: PublicResult, budget: _Budget) -> Iterator[str]:
    """Yield the steps of a reduction, the follow-ups of the main finding, and each variant's own table."""
    if result.reduction:
        yield "### How it was reduced"
        yield table(reduced.steps_tried(result.reduction, code))
    yield from _follow_ups(main, budget.block)
    if len(result.findings) > 1:
        yield f"### {code(show_settings(main.variant))}"
        yield from _results(main, result, budget)
    yield from _variants(others, result, budget)


def _traceback_and_stacks(failure: Failure, room: int) -> Iterator[str]:
    """Yield a failure's whole traceback, and the stacks of a hung server."""
    for text in ("\n".join(excerpt.whole_traceback(failure)), failure.stacks):
        yield block(clipped(text, room)) if text else ""


def _follow_ups(finding: Finding, room: int) -> Iterator[str]:
    """Yield what --minimize and --diagnose found, and the failures that are not the finding's own.

    `room` is the most characters for a traceback.
    """
    if finding.minimized:
        yield "### Which settings matter"
        yield table(tables.settings_that_matter(finding.minimized, code))
        yield "Needed means needed for the failing request, once the irrelevant settings are gone."
    if finding.diagnosis and finding.diagnosis.failure:
        yield "### With blocking launches and eager mode"
        yield from _traceback_and_stacks(finding.diagnosis.failure, room)
    for other in finding.other_failures:
        yield "### A different failure"
        yield f"{wording.failure_sentence(other, code)} {_circumstances(other)}"
        yield from _traceback_and_stacks(other, room // 2)


def _variants(findings: list[Finding], result: PublicResult, budget: _Budget) -> Iterator[str]:
    """Yield a heading, the verdict and the table for each of these variants, and a shortened traceback if it failed.

    `budget.block` is the most characters for a whole traceback, and a shortened one gets a quarter of that.
    """
    for finding in findings:
        yield f"### {code(show_settings(finding.variant))}"
        yield from _answer(finding, result, budget)
        if finding.failure and (lines := excerpt.short_traceback(finding.failure, budget.frames)):
            yield block(clipped("\n".join(lines), budget.block // 4))


def _environments(findings: list[Finding], result: PublicResult, room: int) -> Iterator[str]:
    """Yield each distinct environment of these findings, and each distinct output of `collect_env`."""
    distinct = tables.distinct_environments(findings)
    outputs_shown: set[str | None] = {None}  # so that a missing output is skipped like a repeated one
    for finding in distinct:
        yield f"With {code(show_settings(finding.variant))}:" if len(distinct) > 1 else ""
        yield table(tables.environment(result, finding, code))
        output = finding.environment.collect_env if finding.environment else None
        if output not in outputs_shown:
            outputs_shown.add(output)
            yield "The output of `python -m vllm.collect_env`:"
            yield block(clipped(output or "", room))
