"""Findings in plain sentences, for the terminal and for reports alike."""

import re
from collections.abc import Sequence
from typing import Any

from harness.base.terms import Conclusion, Kind, Symptom, Variation
from harness.base.text import Quote, count_of, show_duration, show_settings, show_value
from harness.logs.describe import where_raised
from harness.probe.lookalike import is_free_of_text
from harness.records.failure import Failure
from harness.records.followups import Effect, Setting
from harness.records.result import Finding, Result
from harness.report import options
from harness.report.reasons import worded
from harness.rulings import sides
from harness.rulings.coverage import gaps, shows_no_failure
from harness.rulings.matrix import are_alike, matters
from harness.scenario import axes
from harness.scenario.load import request_texts
from harness.scenario.schema import Scenario

_MOST_LISTED = 12
_LONGEST_NAME = 80  # in a title
_MOST_IN_TITLE = 6  # of the model, its settings and the request's options
_LONGEST_MESSAGE = 300  # in a sentence
_SHORTEST_QUOTED, _QUOTED_BY = 4, 12  # characters at the start of a text, by which a message is seen to quote it
RESETS_THE_HOST = "WARNING: this request reset the machine that it was run on."
_SYMPTOMS = {
    Symptom.CRASH: "The engine dies",
    Symptom.HANG: "The engine hangs",
    Symptom.BOOT: "The server fails at boot",
    Symptom.REQUEST_ERROR: "The request fails, though the engine lives",
    Symptom.WRONG_OUTPUT: "The output is wrong",
    Symptom.SANITIZER: "The sanitizer sees a fault",
    Symptom.HOST_RESET: "The host resets",
}


def verdict(finding: Finding, quote: Quote = str) -> str:
    """Return a finding's answer in one sentence, and in another any work that a limit dropped."""
    dropped = f" Not finished: {quote(finding.dropped)}; --resume goes on." if finding.dropped else ""
    return _answer(finding, quote) + dropped


def _answer(finding: Finding, quote: Quote) -> str:
    """Return the sentence that starts with a finding's conclusion, such as "Boundary:", and says where it fails."""
    axis_name = _axis_name(finding, quote)
    fails = quoted_value(finding.fails_at, quote)
    both_sides = f"{axis_name}{quoted_value(finding.passes_at, quote)} passes and {fails} fails"
    certainty = "confirmed" if finding.confirmed else "not confirmed"
    match finding.conclusion:
        case Conclusion.SCATTERED if finding.variation == Variation.FIRST_REQUEST:
            where = f"{axis_name}{_scattered(finding, quote)}"
            return f"First request: {where} fails on a fresh server, and the other values tried pass ({certainty})."
        case Conclusion.BOUNDARY if finding.variation == Variation.FIRST_REQUEST:
            return f"Boundary: as a fresh server's first request, {both_sides} ({certainty})."
        case Conclusion.BOUNDARY:
            return f"Boundary: {both_sides} ({certainty})."
        case Conclusion.BAND if finding.variation == Variation.WARMTH:
            return f"Band: on a fresh server, {both_sides}{_when_warm(finding, quote)} ({certainty})."
        case Conclusion.BAND:
            return f"Band ({certainty}): {_band(finding, quote)}."
        case Conclusion.SCATTERED:
            return f"Scattered: {axis_name}fails at {_scattered(finding, quote)}, and passes at the other values tried."
        case Conclusion.ALWAYS_FAILS:
            return f"Always fails{_all_that_failed(finding, axis_name, fails)} ({certainty})."
        case Conclusion.CUMULATIVE:
            earlier = count_of(len(finding.history) - 1, "earlier probe")
            what = f"{axis_name}{fails}" if finding.axis else "the request"
            return f"Cumulative: {what} fails after {earlier}, and not on a fresh server ({certainty})."
        case Conclusion.FLAKY:
            rate = finding.failure_rate
            where = "it fails" if None in (finding.passes_at, finding.fails_at) else both_sides
            return f"Flaky: {where} by chance, in {rate.failures} of {count_of(rate.trials, 'probe')} ({certainty})."
        case Conclusion.NO_FAILURE:
            return _no_failure(finding, quote)
    return f"Inconclusive: {quote((finding.reason or '').rstrip('.'))}.{_so_far(finding, quote)}"


def _axis_name(finding: Finding, quote: Quote) -> str:
    """Return the name of a finding's axis with a space after it, or "" if it has none."""
    return f"{quote(finding.axis)} " if finding.axis else ""


def _when_warm(finding: Finding, quote: Quote) -> str:
    """Return the clause on where a warm server fails, or "" if there is no value at which it always does."""
    if finding.always_fails_from is None:
        return ""
    return f"; a warm server fails at {quoted_value(finding.always_fails_from, quote)}"


def _scattered(finding: Finding, quote: Quote) -> str:
    """List the ranges of values at which a scattered failure comes, and its period if it has one."""
    ranges = listed([_failing_range(finding, first, last, quote) for first, last in finding.failing_ranges])
    return f"{ranges}, with a period of {finding.period}" if finding.period else ranges


def _no_failure(finding: Finding, quote: Quote) -> str:
    """Return the verdict of a search in which nothing failed. It is "Not shown" if those passes prove too little."""
    probes = count_of(finding.failure_rate.trials, "probe")
    if finding.axis:
        passed = [row.value for row in finding.tested if row.passes]
        probes += f" of {quote(finding.axis)} {_span(passed[0], passed[-1], quote)}"
    if not_covered := "; ".join(worded(gap, quote) for gap in gaps(finding)):
        return f"Not shown: {probes} passed, but {not_covered}."
    if finding.fix_doubt:
        return f"Not shown: {probes} passed, but that is no fix."
    return f"No failure in {probes}."


def _all_that_failed(finding: Finding, name: str, fails: str) -> str:
    """Say after a colon where a failure that never passed was seen, or return "" if nothing was varied.

    `name` is the axis's name with a space after it, and `fails` is the failing value as text.
    """
    if finding.turn:  # a search over builds, in which the newer ones gave no answer
        return f": every {name}that answered, up to {fails}"
    return f": every {name}tried, from {fails}" if finding.fails_at is not None else ""


def _band(finding: Finding, quote: Quote) -> str:
    """Describe a band, which is a range of values in which probes both pass and fail.

    Say up to where nothing failed, how often the values inside it failed, and from where everything did.
    """
    up_to, onward = ("down to", "at and below") if finding.small_values_fail else ("up to", "from")
    parts = [f"nothing was seen to fail {up_to} {quote(finding.axis or '')} {quoted_value(finding.passes_at, quote)}"]
    if rows := [row for row in sides.inside_band(finding) if row.failures or row.passes]:
        failures, probes = sum(row.failures for row in rows), sum(row.failures + row.passes for row in rows)
        parts.append(
            f"{failures} of {count_of(probes, 'probe')} failed at {_span(rows[0].value, rows[-1].value, quote)}"
        )
    if finding.always_fails_from is None:
        parts.append("and there is no value from which every probe failed")
    else:
        parts.append(f"and every probe failed {onward} {quoted_value(finding.always_fails_from, quote)}")
    return ", ".join(parts)


def _so_far(finding: Finding, quote: Quote) -> str:
    """Return the sentence on what an unfinished search knows, with a space before it, or "" if it knows nothing."""
    # `always_fails_from` is also set where only a warm server moves the edge, and that is worded by its two ends.
    looks_like_a_band = finding.always_fails_from is not None and finding.variation != Variation.WARMTH
    if looks_like_a_band:
        return f" So far, {_band(finding, quote)}."
    ends = ((finding.passes_at, "passes"), (finding.fails_at, "fails"))
    known_ends = " and ".join(f"{quoted_value(value, quote)} {verb}" for value, verb in ends if value is not None)
    return f" So far, {_axis_name(finding, quote)}{known_ends}." if known_ends else ""


def brief(finding: Finding) -> str:
    """Return a finding's answer in a few words, for a table or a chart, as in "512 / 513 IndexError".

    That is where it fails, or else its conclusion, and then the exception, the kind of failure or the symptom.
    """
    failure = finding.failure or next(iter(finding.other_failures), None)
    if failure is None:
        return "no failure" if shows_no_failure(finding) else "no answer"
    error = failure.exception if failure.kind == Kind.PYTHON_EXCEPTION else failure.kind
    edge = f"{show_value(finding.passes_at)} / {show_value(finding.fails_at)}"
    band_end = "..." if finding.always_fails_from is None else show_value(finding.always_fails_from)
    shapes = {Conclusion.BOUNDARY: edge, Conclusion.BAND: f"band {show_value(finding.passes_at)} to {band_end}"}
    shape = shapes.get(finding.conclusion, finding.conclusion)
    return f"{shape} {failure.symptom if failure.kind == Kind.UNKNOWN else error}"


def main_finding(result: Result) -> Finding | None:
    """Return the finding that the title names and repro.sh repeats: the first failure, confirmed if possible."""
    failing = (finding for finding in result.findings if finding.failure)
    return max(failing, key=lambda finding: finding.confirmed, default=None)


def short_model_name(model: str) -> str:
    """Return the last part of a Hub name or a path. For a snapshot in the Hub's cache, use the model's name."""
    cached = re.search(r"models--(?:[^/]+--)?([^/]+)/snapshots/[^/]+/?$", model)
    return cached[1] if cached else model.rstrip("/").rpartition("/")[2]


def title(result: Result, quote: Quote = str) -> str:
    """Return a title for a bug report: the error, the value at which it starts, the model, and unusual options."""
    finding = main_finding(result)
    if finding is None or finding.failure is None:
        answer = "no failure" if all(map(shows_no_failure, result.findings)) else "no answer"
        return f"{quote(result.scenario)}: {answer}"
    kernel = finding.failure.kernel or (finding.diagnosis.kernel if finding.diagnosis else None)
    message = _without_request_texts(finding.failure.message, result)
    headline = _what_happens(finding.failure.model_copy(update={"kernel": kernel, "message": message}), quote)
    failing_setting = {}
    if finding.axis and any(row.failures for row in finding.tested):
        failing_setting[finding.axis] = finding.fails_at
        headline += " " + _where_it_fails(finding, finding.axis, quote)
    if finding.variation == Variation.FIRST_REQUEST:
        headline += " as the first request"
    context = ", ".join(
        quote(part[:_LONGEST_NAME]) for part in _circumstances(result, finding, failing_setting) if part
    )
    tag = "[Perhaps the model]" if finding.may_be_the_model else "[Bug]"
    return f"{tag}: {headline} ({context})"


def _where_it_fails(finding: Finding, axis: str, quote: Quote) -> str:
    """Word the failing value for a title, as in "from prompt_tokens 513". The text of a request is not quoted."""
    if _has_request_text(axis, finding.fails_at):
        return f"for one value of {quote(axis)}"
    preposition = "at"
    if has_numeric_edge(finding) and sides.fails_beyond(finding):
        preposition = "up to" if finding.small_values_fail else "from"
    return f"{preposition} {quote(axis)} {quoted_value(finding.fails_at, quote)}"


def _circumstances(result: Result, finding: Finding, failing_setting: dict[str, Any]) -> list[str]:
    """Return what a title lists in brackets: the model, the settings that matter, and the request's unusual options.

    `failing_setting` has the axis with its failing value, if there is one. A setting whose value is a request's text is
    named without it.
    """
    point = axes.point_at(Scenario.model_validate(result.settings), finding.settings | failing_setting)
    matrix_settings = [
        name if _has_request_text(name, value) else show_settings({name: value})
        for name, value in finding.variant.items()
        if name != "model" and matters(result.findings, name)
    ]
    # The speculative method is named below, in place of the setting.
    needed = [setting.name for setting in needed_settings(finding) if setting.name != "speculative"]
    request_options = options.unusual(options.of_failing_request(finding, point))
    named = [_speculative_method(result, finding, failing_setting), *matrix_settings, *needed, *request_options]
    return [short_model_name(point.server.model), *dict.fromkeys(filter(None, named))][:_MOST_IN_TITLE]


def _speculative_method(result: Result, finding: Finding, failing_setting: dict[str, Any]) -> str | None:
    """Return the speculative method that a finding ran with, for its title.

    Return None without one, or if a variant with another method has the same answer. `failing_setting` has the axis
    with its failing value.
    """
    scenario = Scenario.model_validate(result.settings)
    alike = [other for other in result.findings if other is finding or are_alike(other, finding)]
    methods = {
        (axes.point_at(scenario, other.variant | failing_setting).server.draft or {}).get("method") for other in alike
    }
    return methods.pop() if len(methods) == 1 else None


def _has_request_text(name: str, value: Any) -> bool:
    """Return True if the value of a setting is, or holds, free text of a request."""
    return not all(map(is_free_of_text, request_texts({name: value})))


def _without_request_texts(message: str, result: Result) -> str:
    """Return an error's message up to where it quotes free text of one of the scenario's requests.

    A quotation is recognised by the first few characters of such a text.
    """
    texts: list[str] = []
    axes.map_text(request_texts(result.settings), texts.append)  # collects each string, however deep
    openings = (text.strip()[:_QUOTED_BY] for text in texts if not is_free_of_text(text))
    quote_starts = [
        message.find(opening) for opening in openings if len(opening) >= _SHORTEST_QUOTED and opening in message
    ]
    return message[: min(quote_starts)].rstrip(" '\"[") + "..." if quote_starts else message


def _what_happens(failure: Failure, quote: Quote) -> str:
    """Return the start of a title: the symptom, with the error if there is one, as in "Engine dies with IndexError".

    The error's place is its kernel if that is known, and otherwise its function and file, without the line.
    """
    # "The request fails, though the engine lives" becomes "Request fails".
    symptom = _symptom(failure).removeprefix("The ").partition(",")[0].capitalize()
    if failure.kind == Kind.UNKNOWN and failure.symptom != Symptom.REQUEST_ERROR:
        return symptom
    if failure.kind == Kind.OUT_OF_BOUNDS:
        return f"Out-of-bounds access to {quote(failure.tensor or '')} in {quote(failure.kernel or '')}"
    if failure.kind == Kind.NON_FINITE:
        return "NaN in the logits"
    if failure.difference:
        return f"Wrong output ({failure.message})"
    # The frame of an asynchronous error may be innocent, and the kernel says more than any frame.
    place = failure.kernel or (None if failure.asynchronous else failure.function)
    file = None if failure.kernel else failure.file
    for_title = failure.model_copy(update={"function": place and place[:_LONGEST_NAME], "file": file, "line": None})
    return f"{symptom} with {root_error(for_title, quote, _LONGEST_NAME)}"


def needed_settings(finding: Finding) -> list[Setting]:
    """Return the server's settings without which --minimize saw the failing request served."""
    return [each for each in finding.minimized.settings if each.effect == Effect.SERVED] if finding.minimized else []


def has_numeric_edge(finding: Finding) -> bool:
    """Return True for a boundary or a band on an axis of numbers."""
    return finding.conclusion in {Conclusion.BOUNDARY, Conclusion.BAND} and type(finding.fails_at) in (int, float)


def effort(result: Result) -> str:
    """Return the number of boots and probes, and the time that they took."""
    boots = boots_used(result.boots, result.unused_spares)
    probes = count_of(result.probes, "probe")
    reducing = f", after {count_of(result.reduction.boots, 'boot')} to reduce it" if result.reduction else ""
    return f"{boots} and {probes} in {show_duration(result.wall_seconds)}{reducing}"


def boots_used(boots: int, unused_spares: int) -> str:
    """Return a number of boots, and that of the spare servers that were started in vain."""
    return count_of(boots, "boot") + (f" (and {count_of(unused_spares, 'unused server')})" if unused_spares else "")


def failure_sentence(failure: Failure, quote: Quote = str) -> str:
    """Return a failure's symptom and root error, and its kernel if the log names one."""
    kernel = f" The kernel is {quote(failure.kernel)}." if failure.kernel and not failure.check else ""
    return f"{_symptom(failure)}: {root_error(failure, quote)}.{kernel}"


def _symptom(failure: Failure) -> str:
    """Return the start of a sentence that says what happens, and in which half of a pair."""
    what, comma, rest = _SYMPTOMS[failure.symptom].partition(",")
    return f"{what} in the {failure.half} half{comma}{rest}" if failure.half else what + comma + rest


def root_error(failure: Failure, quote: Quote = str, room: int = _LONGEST_MESSAGE) -> str:
    """Return a failure's exception, at most `room` characters of its message, and the function that raised it."""
    message = failure.message if len(failure.message) <= room else failure.message[:room].rstrip() + "..."
    raised = ": ".join(part for part in (failure.exception, message) if part) or failure.kind.replace("-", " ")
    return quote(raised) + where_raised(failure, quote)


def quoted_value(item: Any, quote: Quote) -> str:
    """Return a value as text, quoted unless it is a number."""
    return show_value(item) if isinstance(item, int | float) else quote(show_value(item))


def _span(first: Any, last: Any, quote: Quote) -> str:
    """Return "first to last", or one value if they are equal."""
    return quoted_value(first, quote) + ("" if first == last else f" to {quoted_value(last, quote)}")


def _failing_range(finding: Finding, first: Any, last: Any, quote: Quote) -> str:
    """Describe a range of failing values. If some values in it were not tried, say how many were."""
    if isinstance(first, int) and isinstance(last, int):
        seen_to_fail = sum(first <= row.value <= last and row.failures > 0 for row in finding.tested)
        values_in_range = last - first + 1
        if seen_to_fail < values_in_range:
            return f"the {seen_to_fail} values tried from {first} to {last}"
    return _span(first, last, quote)


def quoted_values(items: Sequence[Any], quote: Quote) -> str:
    """Return values as a list in a sentence."""
    return listed([quoted_value(item, quote) for item in items])


def listed(words: Sequence[str]) -> str:
    """Join words with commas. Count the ones that do not fit instead of listing them."""
    more = len(words) - _MOST_LISTED
    return ", ".join(words[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
