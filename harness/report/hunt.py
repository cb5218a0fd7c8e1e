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
from harness.report import inside, junit, output, reduced, wording
from harness.report.markup import block, bullets, code, folded, table
from harness.report.tables import Table
from harness.report.view import PublicHunt
from harness.rulings.status import of_find

_MOST_UNCONFIRMED = 20
_NAMED_WITH_VALUE = ("api", "stream", "ignore_eos")  # the name alone does not say which way they are set
_NAMES = {"length": "prompt and output"}


def render_summary(hunt: PublicHunt) -> str:
    """Return a hunt's `summary.md`."""
    return "\n\n".join(filter(None, _paragraphs(hunt))) + "\n"


def headline(hunt: PublicHunt) -> str:
    """Say how many bugs a hunt found, how many of them are known, and how many other failures it met."""
    known = sum(find.known for find in hunt.bugs)
    parts = [count_of(len(hunt.bugs), "bug") if hunt.bugs else "", f"{known} known" if known else ""]
    parts += [f"{count_of(len(finds), 'failure')} {title.lower()}" for title, finds in _unconfirmed(hunt).items()]
    return ", ".join(filter(None, parts)) or ("no bug" if hunt.exit_status == ExitStatus.OK else "not tested")


def _unconfirmed(hunt: PublicHunt) -> dict[str, list[Find]]:
    """Return the failures that were not shown to be a bug, under their headings."""
    came_once_by_title = {"Not confirmed": False, "Not reproduced": True}
    by_title = {
        title: [find for find in hunt.strays if find.came_once == came_once]
        for title, came_once in came_once_by_title.items()
    }
    return {title: finds for title, finds in by_title.items() if finds}


def closing(hunt: PublicHunt, folder: str) -> str:
    """Return what the terminal says at the end of a hunt, which is in `folder`.

    That is its bugs, the failures that were not shown to be bugs, what it covered, and how to go on if work is left.
    """
    if hunt.skipped:
        return f"Skipped: {hunt.stopped_because}."
    lines = [f"{headline(hunt).capitalize()}."]
    lines += [f"- {BUGS}/{find.bug}: {' '.join(about_bug(hunt, find, str))}" for find in hunt.bugs]
    lines += [f"- {about_unconfirmed(find, str)}" for find in hunt.strays[:_MOST_UNCONFIRMED]]
    lines += [*_security(hunt), "", *(about_coverage(coverage, str) for coverage in hunt.coverage)]
    lines.append(f"{_effort(hunt)}. Summary: {folder}/summary.md")
    is_work_left = hunt.strays or any(coverage.not_reached or not coverage.covered for coverage in hunt.coverage)
    if hunt.stopped_because and is_work_left:
        lines.append(f"It stopped because {hunt.stopped_because}. To continue, add: --resume --out {folder}")
    return "\n".join(lines)


def lines_of(hunt: PublicHunt) -> list[junit.Line]:
    """Return a hunt's test cases for `junit.xml`: one for each bug, each other failure, and each variant of the server.

    A failure is a regression unless the scenario calls it known. A variant is not tested if it could not be hunted on
    in full, if it did not serve something that fits it, or if nothing was covered and nothing failed.
    """

    def line(name: str, outcome: Comparison, text: str) -> junit.Line:
        return junit.Line(hunt.scenario, name, outcome, text)

    lines = [line(find.bug or "", of_find(find), " ".join(about_bug(hunt, find, str))) for find in hunt.bugs]
    lines += [line(f"failure {find.number}", of_find(find), about_unconfirmed(find, str)) for find in hunt.strays]
    for coverage in hunt.coverage:
        if hunt.skipped:
            variant_outcome = Comparison.SKIPPED
        elif coverage.trouble or coverage.unserved or not (coverage.covered or hunt.finds):
            variant_outcome = Comparison.NOT_TESTED
        else:
            variant_outcome = Comparison.AS_EXPECTED
        description = hunt.stopped_because if hunt.skipped else about_coverage(coverage, str)
        lines.append(line(f"hunt {show_settings(coverage.variant)}".strip(), variant_outcome, description or ""))
    return lines


def about_bug(hunt: PublicHunt, find: Find, quote: Quote) -> Iterator[str]:
    """Yield the sentences that describe a bug: its error, what sets it off, and the verdict of its run.

    `find` is the failure with which the hunt first met the bug. After a bug that stops the server, the hunt keeps out
    the requests that set it off, which means that it sends no more of them.
    """
    yield ("Known. " if find.known else "") + wording.failure_sentence(find.failure, quote)
    if result := hunt.runs.get(str(find.bug)):
        yield wording.verdict(result.findings[0], quote)
        yield from inside.without_it(result.findings[0], quote)
        if not result.finished:
            command = f"crashladder run {BUGS}/{find.bug}/scenario.yaml --resume --out {BUGS}/{find.bug}"
            yield f"To finish it, in the hunt's folder: {quote(command)}."
    if find.trigger and find.failure.fatal:
        yield f"The hunt then kept out {_describe_trigger(find, quote)}."
    elif find.trigger:
        yield f"It comes for {_describe_trigger(find, quote)}. It costs no boot, so the hunt went on sending them."
    yield from _about_repeats(hunt, find, quote)
    seen = (other for other in hunt.finds if other.bug == find.bug and not other.is_hinted_repeat)
    variants = dict.fromkeys(show_settings(other.variant) for other in seen)
    if any(variants):
        yield f"Seen with {'; '.join(map(quote, variants))}."
    if find.like:
        yield f"The logs cannot tell it from {quote(find.like)}, which other traffic sets off."


def _about_repeats(hunt: PublicHunt, find: Find, quote: Quote) -> Iterator[str]:
    """Yield a sentence for each time that a bug stopped the server again, with other traffic than at first."""
    repeats = [other for other in hunt.finds if other.fate == Fate.REPEAT and other.bug == find.bug]
    for repeat in repeats:
        if repeat.trigger and repeat.trigger != find.trigger and repeat.failure.fatal and not repeat.is_hint:
            is_same = Bug(find.failure).likeness(repeat.failure) == Likeness.SAME
            subject = "It" if is_same else "A failure that the logs cannot tell from it"
            yield f"{subject} also came in boot {repeat.boot}, so the hunt kept out {_describe_trigger(repeat, quote)}."


def _describe_trigger(find: Find, quote: Quote) -> str:
    """Describe the requests that set a failure off, as in "requests with top_k, prompt_tokens from 513".

    A trigger has the options of each request that is needed, and the sizes of the first of those. Most options are only
    named. For a few, such as `stream`, the value is taken from the traffic that failed.
    """
    assert find.trigger is not None
    # The traffic is a mix of several requests at once, or else one request.
    sent_requests = find.traffic["workload"].get("mix") or [find.traffic["request"]]
    option_values = {name: request[name] for request in sent_requests for name in _NAMED_WITH_VALUE if name in request}

    def option(name: str) -> str:
        return quote(f"{name}: {show_value(option_values[name])}" if name in option_values else name)

    request_phrases = [" and ".join(map(option, options)) for options in find.trigger.options]
    # Requests that must run together are joined by "beside". One that needs no option has an empty phrase.
    conditions = (
        [" beside ".join(phrase or "another request" for phrase in request_phrases)] if any(request_phrases) else []
    )
    conditions += [
        f"{_NAMES.get(name) or quote(name)} {_describe_sizes(span)}" for name, span in find.trigger.sizes.items()
    ]
    return f"requests with {', '.join(conditions)}" if conditions else "every request"


def _describe_sizes(span: Span) -> str:
    """Word the sizes that set a failure off, as in "16 to 32 or 40 and every 64 from there"."""
    distinct_ends = dict.fromkeys((span.low, span.high))  # just one if they are equal
    range_text = f"from {span.low}" if span.high is None else " to ".join(map(str, distinct_ends))
    outside_range = [str(value) for value in span.seen if span.distance(value) > 0]
    return " or ".join([range_text, *outside_range]) + (f" and every {span.period} from there" if span.period else "")


def about_unconfirmed(find: Find, quote: Quote) -> str:
    """Describe a failure that was not shown to be a bug, and say how far it was tried."""
    failed_at_boot = find.failure.symptom == Symptom.BOOT
    reduced_case_ran = find.boots > 0  # these are the boots of its own run folder, and not the hunt's
    again = "again on a server changed to recover" if find.by_shortcut and find.failure.fatal else "again"
    if find.came_once:
        how_far = f"It did not come again on {count_of(find.retried_on or find.boots, 'new server')}"
    elif find.fate == Fate.REDUCED and not failed_at_boot:
        how_far = f"It came {again}, and the hunt ended before it was bisected in {quote(f'{BUGS}/{find.bug}')}"
    elif reduced_case_ran and not failed_at_boot:
        how_far = f"It came {again}, but not in the run of its reduced case, which is in {quote(UNCONFIRMED)}"
    else:
        how_far = "The hunt ended before it was reproduced and reduced"
    if find.is_hint:
        how_far += ". Only a server that was changed to go on after exceptions has shown it"
    known = "Known. " if find.known else ""
    return f"{known}{wording.failure_sentence(find.failure, quote)} {how_far}. Its log is that of boot {find.boot}."


def _security(hunt: PublicHunt) -> Iterator[str]:
    """Point to vLLM's security policy if any bug stops the server with one request."""
    if any(map(reduced.needs_private_report, hunt.runs.values())):
        yield reduced.SECURITY


def about_coverage(coverage: Coverage, quote: Quote) -> str:
    """Say how many of the combinations that a hunt meant to send to one server were served, and why the rest were not.

    A combination is a request option or an edge, alone or in a pair. An edge is a length or a batch size at which vLLM
    takes another path through its code.
    """
    variant = f"With {quote(show_settings(coverage.variant))}: " if coverage.variant else ""
    uncovered = {
        "rejected or cut short": coverage.rejected,
        "failed, or kept out after a failure": coverage.kept_out,
        "not reached": coverage.not_reached,
    }
    uncovered_text = ", ".join(f"{number} {fate}" for fate, number in uncovered.items() if number)
    covered_text = (
        f"Covered {coverage.covered} of {coverage.covered + sum(uncovered.values())} combinations of options and edges"
    )
    sentences = []
    if uncovered_text:
        sentences.append(f"{covered_text} ({uncovered_text}).")
    elif coverage.covered:
        sentences.append(f"{covered_text}.")
    if coverage.trouble:
        sentences.append(f"Not tested in full: {quote(coverage.trouble)}.")
    if coverage.unserved:
        names = wording.listed(list(map(quote, coverage.unserved)))
        first_reason = next(iter(coverage.unserved.values()))
        sentences.append(f"Not served, though they fit the server: {names} ({quote(first_reason)}).")
    if coverage.first:
        names = wording.listed(list(map(quote, coverage.first)))
        sentences.append(f"Tried as a fresh server's first request: {names}.")
    sentences += output.about(coverage.compared, coverage.sample, None, quote)
    sentences += inside.about(coverage.looked, gpu_paths=coverage.gpu_paths)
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
    for coverage in hunt.coverage:
        yield about_coverage(coverage, code)
        yield from _coverage_lists(coverage)
    yield "## Run"
    stopped = [f"It stopped because {code(hunt.stopped_because)}"] if hunt.stopped_because else []
    build = [f"vLLM {code(hunt.vllm)}"] if hunt.vllm else []
    yield bullets(
        [f"{_effort(hunt)}, from {hunt.started}", *build, *stopped, *(f"Note: {code(note)}" for note in hunt.notes)]
    )
