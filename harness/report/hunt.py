"""A hunt's `summary.md` and `junit.xml`, and what the terminal says at its end."""

import json
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import quote as quote_url

from harness.base import privacy
from harness.base.errors import UsageError
from harness.base.files import write_file
from harness.base.text import Quote, count_of, show_duration, show_settings
from harness.records.hunt import BUGS, HUNT_FILE, Coverage, Fate, Find, Hunt, Span
from harness.records.result import Comparison
from harness.records.summarize import load_result
from harness.report import junit, reduced, wording
from harness.report.markup import block, bullets, code, folded, table
from harness.report.tables import Table

_MOST_STRAYS = 20
_NAMES = {"length": "prompt and output"}


def save(hunt: Hunt) -> Hunt:
    """Write a hunt's files, and return it."""
    write_file(hunt.folder / HUNT_FILE, hunt.model_dump_json(indent=2) + "\n")
    write_file(hunt.folder / "summary.md", privacy.masked_here("\n\n".join(filter(None, _paragraphs(hunt)))) + "\n")
    write_file(hunt.folder / "junit.xml", junit.render_junit([lines_of(hunt)]))
    return hunt


def headline(hunt: Hunt) -> str:
    """Say how many bugs a hunt found, how many of them are known, and how many other failures it met."""
    known = sum(find.known for find in hunt.bugs)
    said = [count_of(len(hunt.bugs), "bug") if hunt.bugs else "no bug", f"{known} known" if known else ""]
    said.append(f"{count_of(len(hunt.strays), 'failure')} not reproduced" if hunt.strays else "")
    was_tested = hunt.finds or any(each.covered for each in hunt.coverage)
    return ", ".join(filter(None, said)) if was_tested else "not tested"


def closing(hunt: Hunt) -> str:
    """Return what the terminal says at the end of a hunt."""
    if hunt.skipped:
        return f"Skipped: {hunt.stopped_because}."
    lines = [f"{headline(hunt).capitalize()}."]
    lines += [f"- {BUGS}/{find.bug}: {' '.join(about_bug(hunt, find, str))}" for find in hunt.bugs]
    lines += [f"- {_about_stray(find, str)}" for find in hunt.strays[:_MOST_STRAYS]]
    lines += [*_security(hunt), "", *(_covered(each, str) for each in hunt.coverage)]
    lines.append(f"{_effort(hunt)}. Summary: {hunt.folder / 'summary.md'}")
    if hunt.stopped_because and (hunt.strays or any(each.not_reached or not each.covered for each in hunt.coverage)):
        lines.append(f"It stopped because {hunt.stopped_because}. To continue, add: --resume --out {hunt.folder}")
    return "\n".join(lines)


def lines_of(hunt: Hunt) -> list[junit.Line]:
    """Return a line for each bug and each other failure, and one for each server that was hunted on."""

    def line(name: str, outcome: Comparison, text: str) -> junit.Line:
        return junit.Line(hunt.scenario, privacy.masked_here(name), outcome, privacy.masked_here(text))

    def outcome(find: Find) -> Comparison:
        return Comparison.AS_EXPECTED if find.known else Comparison.REGRESSED

    lines = [line(find.bug or "", outcome(find), " ".join(about_bug(hunt, find, str))) for find in hunt.bugs]
    lines += [line(f"failure {find.number}", outcome(find), _about_stray(find, str)) for find in hunt.strays]
    for each in hunt.coverage:
        untested = each.trouble or not (each.covered or hunt.finds)
        tested = Comparison.SKIPPED if hunt.skipped else Comparison.NOT_TESTED if untested else Comparison.AS_EXPECTED
        said = hunt.stopped_because if hunt.skipped else _covered(each, str)
        lines.append(line(f"hunt {show_settings(each.variant)}".strip(), tested, said or ""))
    return lines


def about_bug(hunt: Hunt, find: Find, quote: Quote) -> Iterator[str]:
    """Yield the sentences that describe a bug: its error, what sets it off, and the verdict of its run."""
    yield ("Known. " if find.known else "") + wording.failure_sentence(find.failure, quote)
    if needs := ", ".join(_needs(find, quote)):
        yield f"Kept out since: {needs}."
    with suppress(UsageError):  # its folder has been removed
        yield wording.verdict(load_result(hunt.folder / BUGS / str(find.bug)).findings[0], quote)
    seen_with = dict.fromkeys(show_settings(each.variant) for each in hunt.finds if each.bug == find.bug)
    if any(seen_with):
        yield f"Seen with {'; '.join(map(quote, seen_with))}."
    if find.like:
        yield f"The logs cannot tell it from {quote(find.like)}, which other traffic sets off."


def _needs(find: Find, quote: Quote) -> Iterator[str]:
    if find.trigger:
        requests = [" and ".join(map(quote, options)) for options in find.trigger.options]
        if any(requests):
            yield " beside ".join(each or "another request" for each in requests)
        yield from (f"{_NAMES.get(name) or quote(name)} {_values(span)}" for name, span in find.trigger.sizes.items())


def _values(span: Span) -> str:
    if span.high is None:
        return f"from {span.low}"
    return str(span.low) if span.low == span.high else f"{span.low} to {span.high}"


def _about_stray(find: Find, quote: Quote) -> str:
    fate = (
        "It did not come again on a new server"
        if find.fate == Fate.NOT_REPRODUCED
        else "It was not tried again to the end"
    )
    known = "Known. " if find.known else ""
    return f"{known}{wording.failure_sentence(find.failure, quote)} {fate}. Its log is that of boot {find.boot}."


def _security(hunt: Hunt) -> Iterator[str]:
    """Point to vLLM's security policy if any bug stops the server with one request."""
    for find in hunt.bugs:
        with suppress(UsageError):
            if reduced.is_denial_of_service(load_result(hunt.folder / BUGS / str(find.bug))):
                yield reduced.SECURITY
                return


def _covered(coverage: Coverage, quote: Quote) -> str:
    variant = f"With {quote(show_settings(coverage.variant))}: " if coverage.variant else ""
    counts = {
        "rejected by the server": coverage.rejected,
        "kept out after a failure": coverage.kept_out,
        "not reached": coverage.not_reached,
    }
    others = ", ".join(f"{number} {fate}" for fate, number in counts.items() if number)
    said = f"Covered {coverage.covered} of {coverage.covered + sum(counts.values())} combinations of options and edges"
    said = said + (f" ({others})." if others else ".") if coverage.covered or others else ""
    return variant + " ".join(
        filter(None, (said, coverage.trouble and f"Not tested further: {quote(coverage.trouble)}."))
    )


def _effort(hunt: Hunt) -> str:
    spent = f"{count_of(hunt.requests, 'request')} and {count_of(hunt.boots, 'boot')}"
    return f"{spent} in {show_duration(hunt.wall_seconds)}, with seed {hunt.seed}"


def _paragraphs(hunt: Hunt) -> Iterator[str]:
    yield f"# Hunt on {code(hunt.scenario)}: {headline(hunt)}"
    yield from _security(hunt)
    if hunt.bugs:
        yield "## Bugs"
        links = (f"[{code(find.bug or '')}]({BUGS}/{quote_url(find.bug or '')}/report.md)" for find in hunt.bugs)
        rows = [
            [link, " ".join(about_bug(hunt, find, code)), f"request {find.requests}"]
            for link, find in zip(links, hunt.bugs, strict=True)
        ]
        yield table(Table(["Report", "What", "First hit by"], rows))
    if hunt.strays:
        yield "## Not reproduced"
        for find in hunt.strays[:_MOST_STRAYS]:
            yield _about_stray(find, code)
            yield folded("Its traffic", block(json.dumps(find.traffic), "json"))
        yield f"`{HUNT_FILE}` has the rest." if len(hunt.strays) > _MOST_STRAYS else ""
    yield "## Coverage"
    for each in hunt.coverage:
        yield _covered(each, code)
        lists = {"Options that were served": each.options, "Edges that were served": each.edges}
        lists["Rejected"] = [f"{name}: {why[:200]}" for name, why in each.rejected_features.items()]
        lists["Not reached, alone or with some option"] = each.unreached_features
        yield from (
            folded(f"{title} ({len(names)})", bullets(map(code, names))) for title, names in lists.items() if names
        )
    yield "## Run"
    stopped = [f"It stopped because {code(hunt.stopped_because)}"] if hunt.stopped_because else []
    build = [f"vLLM {code(hunt.vllm)}"] if hunt.vllm else []
    yield bullets(
        [f"{_effort(hunt)}, from {hunt.started}", *build, *stopped, *(f"Note: {code(note)}" for note in hunt.notes)]
    )
