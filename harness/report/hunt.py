"""A hunt's `summary.md` and `junit.xml`, and what the terminal says at its end."""

import json
from collections.abc import Iterator
from urllib.parse import quote as quote_url

from harness.base.errors import ExitStatus
from harness.base.terms import Likeness, Symptom
from harness.base.text import Quote, count_of, show_duration, show_settings, show_value
from harness.logs.bug import Bug
from harness.records.hunt import BUGS, HUNT_FILE, UNCONFIRMED, Coverage, Fate, Find, Span
from harness.records.result import Comparison
from harness.report import junit, reduced, wording
from harness.report.markup import block, bullets, code, folded, table
from harness.report.tables import Table
from harness.report.view import PublicHunt

_MOST_UNCONFIRMED = 20
_NAMED_WITH_VALUE = ("api", "stream", "ignore_eos")  # the name alone does not say which way they are set
_NAMES = {"length": "prompt and output"}


def render_summary(hunt: PublicHunt) -> str:
    """Return a hunt's `summary.md`."""
    return "\n\n".join(filter(None, _paragraphs(hunt))) + "\n"


def headline(hunt: PublicHunt) -> str:
    """Say how many bugs a hunt found, how many of them are known, and how many other failures it met."""
    known = sum(find.known for find in hunt.bugs)
    said = [count_of(len(hunt.bugs), "bug") if hunt.bugs else "", f"{known} known" if known else ""]
    said += [f"{count_of(len(finds), 'failure')} {title.lower()}" for title, finds in _unconfirmed(hunt).items()]
    return ", ".join(filter(None, said)) or ("no bug" if hunt.exit_status == ExitStatus.OK else "not tested")


def _unconfirmed(hunt: PublicHunt) -> dict[str, list[Find]]:
    """Return the failures that were not shown to be a bug, under their headings."""
    titles = {"Not confirmed": False, "Not reproduced": True}
    found = {title: [find for find in hunt.strays if find.came_once == once] for title, once in titles.items()}
    return {title: finds for title, finds in found.items() if finds}


def closing(hunt: PublicHunt, folder: str) -> str:
    """Return what the terminal says at the end of a hunt, which is in `folder`."""
    if hunt.skipped:
        return f"Skipped: {hunt.stopped_because}."
    lines = [f"{headline(hunt).capitalize()}."]
    lines += [f"- {BUGS}/{find.bug}: {' '.join(about_bug(hunt, find, str))}" for find in hunt.bugs]
    lines += [f"- {about_unconfirmed(find, str)}" for find in hunt.strays[:_MOST_UNCONFIRMED]]
    lines += [*_security(hunt), "", *(about_coverage(each, str) for each in hunt.coverage)]
    lines.append(f"{_effort(hunt)}. Summary: {folder}/summary.md")
    if hunt.stopped_because and (hunt.strays or any(each.not_reached or not each.covered for each in hunt.coverage)):
        lines.append(f"It stopped because {hunt.stopped_because}. To continue, add: --resume --out {folder}")
    return "\n".join(lines)


def lines_of(hunt: PublicHunt) -> list[junit.Line]:
    """Return a line for each bug and each other failure, and one for each server that was hunted on."""

    def line(name: str, outcome: Comparison, text: str) -> junit.Line:
        return junit.Line(hunt.scenario, name, outcome, text)

    def outcome(find: Find) -> Comparison:
        return Comparison.AS_EXPECTED if find.known else Comparison.REGRESSED

    lines = [line(find.bug or "", outcome(find), " ".join(about_bug(hunt, find, str))) for find in hunt.bugs]
    lines += [line(f"failure {find.number}", outcome(find), about_unconfirmed(find, str)) for find in hunt.strays]
    for each in hunt.coverage:
        if hunt.skipped:
            tested = Comparison.SKIPPED
        elif each.trouble or each.unserved or not (each.covered or hunt.finds):
            tested = Comparison.NOT_TESTED
        else:
            tested = Comparison.AS_EXPECTED
        said = hunt.stopped_because if hunt.skipped else about_coverage(each, str)
        lines.append(line(f"hunt {show_settings(each.variant)}".strip(), tested, said or ""))
    return lines


def about_bug(hunt: PublicHunt, find: Find, quote: Quote) -> Iterator[str]:
    """Yield the sentences that describe a bug: its error, what sets it off, and the verdict of its run."""
    yield ("Known. " if find.known else "") + wording.failure_sentence(find.failure, quote)
    if result := hunt.runs.get(str(find.bug)):
        yield wording.verdict(result.findings[0], quote)
        if not result.finished:
            command = f"crashladder run {BUGS}/{find.bug}/scenario.yaml --resume --out {BUGS}/{find.bug}"
            yield f"To finish it, in the hunt's folder: {quote(command)}."
    if find.trigger and find.failure.fatal:
        yield f"The hunt then kept out {_traffic(find, quote)}."
    elif find.trigger:
        yield f"It comes for {_traffic(find, quote)}. It costs no boot, so the hunt went on sending them."
    yield from _about_repeats(hunt, find, quote)
    seen_with = dict.fromkeys(show_settings(each.variant) for each in hunt.finds if each.bug == find.bug)
    if any(seen_with):
        yield f"Seen with {'; '.join(map(quote, seen_with))}."
    if find.like:
        yield f"The logs cannot tell it from {quote(find.like)}, which other traffic sets off."


def _about_repeats(hunt: PublicHunt, find: Find, quote: Quote) -> Iterator[str]:
    """Yield a sentence for each time that a bug stopped the server again, with other traffic than at first."""
    repeats = [each for each in hunt.finds if each.fate == Fate.REPEAT and each.bug == find.bug]
    for again in repeats:
        if again.trigger and again.trigger != find.trigger and again.failure.fatal:
            is_same = Bug(find.failure).likeness(again.failure) == Likeness.SAME
            what = "It" if is_same else "A failure that the logs cannot tell from it"
            yield f"{what} also came in boot {again.boot}, so the hunt kept out {_traffic(again, quote)}."


def _traffic(find: Find, quote: Quote) -> str:
    """Describe the requests that set a failure off, as in "requests with top_k, prompt_tokens from 513"."""
    assert find.trigger is not None
    parts = find.traffic["workload"].get("mix") or [find.traffic["request"]]
    values = {name: part[name] for part in parts for name in _NAMED_WITH_VALUE if name in part}

    def option(name: str) -> str:
        return quote(f"{name}: {show_value(values[name])}" if name in values else name)

    requests = [" and ".join(map(option, options)) for options in find.trigger.options]
    needs = [" beside ".join(each or "another request" for each in requests)] if any(requests) else []
    needs += [f"{_NAMES.get(name) or quote(name)} {_values(span)}" for name, span in find.trigger.sizes.items()]
    return f"requests with {', '.join(needs)}" if needs else "every request"


def _values(span: Span) -> str:
    """Word the sizes that set a failure off, as in "16 to 32 or 40 and every 64 from there"."""
    within = f"from {span.low}" if span.high is None else " to ".join(map(str, dict.fromkeys((span.low, span.high))))
    others = [str(value) for value in span.seen if span.distance(value)]
    return " or ".join([within, *others]) + (f" and every {span.period} from there" if span.period else "")


def about_unconfirmed(find: Find, quote: Quote) -> str:
    """Describe a failure that was not shown to be a bug, and say how far it was tried."""
    if find.came_once:
        fate = f"It did not come again on {count_of(find.retried_on or find.boots, 'new server')}"
    elif find.fate == Fate.REDUCED and find.failure.symptom != Symptom.BOOT:
        fate = f"It came again, and the hunt ended before it was bisected in {quote(f'{BUGS}/{find.bug}')}"
    elif find.boots and find.failure.symptom != Symptom.BOOT:
        fate = f"It came again, but not in the run of its reduced case, which is in {quote(UNCONFIRMED)}"
    else:
        fate = "The hunt ended before it was reproduced and reduced"
    known = "Known. " if find.known else ""
    return f"{known}{wording.failure_sentence(find.failure, quote)} {fate}. Its log is that of boot {find.boot}."


def _security(hunt: PublicHunt) -> Iterator[str]:
    """Point to vLLM's security policy if any bug stops the server with one request."""
    if any(map(reduced.needs_private_report, hunt.runs.values())):
        yield reduced.SECURITY


def about_coverage(coverage: Coverage, quote: Quote) -> str:
    """Say what became of one server's combinations."""
    variant = f"With {quote(show_settings(coverage.variant))}: " if coverage.variant else ""
    counts = {
        "rejected or cut short": coverage.rejected,
        "failed, or kept out after a failure": coverage.kept_out,
        "not reached": coverage.not_reached,
    }
    others = ", ".join(f"{number} {fate}" for fate, number in counts.items() if number)
    said = f"Covered {coverage.covered} of {coverage.covered + sum(counts.values())} combinations of options and edges"
    sentences = []
    if others:
        sentences.append(f"{said} ({others}).")
    elif coverage.covered:
        sentences.append(f"{said}.")
    if coverage.trouble:
        sentences.append(f"Not tested in full: {quote(coverage.trouble)}.")
    if coverage.unserved:
        names = wording.listed(list(map(quote, coverage.unserved)))
        why = next(iter(coverage.unserved.values()))
        sentences.append(f"Not served, though they fit the server: {names} ({quote(why)}).")
    return variant + " ".join(sentences)


def _effort(hunt: PublicHunt) -> str:
    """Say how many requests and boots a hunt took, in what time, and with which seed."""
    spent = f"{count_of(hunt.requests, 'request')} and {count_of(hunt.boots, 'boot')}"
    return f"{spent} in {show_duration(hunt.wall_seconds)}, with seed {hunt.seed}"


def _coverage_lists(coverage: Coverage) -> Iterator[str]:
    """Yield a folded list each for what one server has served, what it has rejected, and what was not reached."""
    lists = {
        "Options that were served": coverage.options,
        "Edges that were served": coverage.edges,
        "Rejected": [f"{name}: {why[:200]}" for name, why in coverage.rejected_features.items()],
        "Not reached, alone or with some option": coverage.unreached_features,
    }
    for title, names in lists.items():
        if names:
            yield folded(f"{title} ({len(names)})", bullets(map(code, names)))


def _paragraphs(hunt: PublicHunt) -> Iterator[str]:
    """Yield the paragraphs of a hunt's summary: its bugs, its other failures, what it covered, and its effort."""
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
    for title, finds in _unconfirmed(hunt).items():
        yield f"## {title}"
        for find in finds[:_MOST_UNCONFIRMED]:
            yield about_unconfirmed(find, code)
            yield folded("Its traffic", block(json.dumps(find.traffic), "json"))
        yield f"`{HUNT_FILE}` has the rest." if len(finds) > _MOST_UNCONFIRMED else ""
    yield "## Coverage"
    for each in hunt.coverage:
        yield about_coverage(each, code)
        yield from _coverage_lists(each)
    yield "## Run"
    stopped = [f"It stopped because {code(hunt.stopped_because)}"] if hunt.stopped_because else []
    build = [f"vLLM {code(hunt.vllm)}"] if hunt.vllm else []
    yield bullets(
        [f"{_effort(hunt)}, from {hunt.started}", *build, *stopped, *(f"Note: {code(note)}" for note in hunt.notes)]
    )
