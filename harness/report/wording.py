"""Findings in plain sentences, for the terminal and for reports alike."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from harness.answers import Diagnosis, Effect, Retrial
from harness.diagnosis.failure import Failure, InFlight, Kind, Symptom
from harness.report.causes import ASYNCHRONOUS, Quote, one_line
from harness.result import Finding, Outcome, Result
from harness.scenario import axes
from harness.scenario.schema import Scenario
from harness.search.chance import rate_missed
from harness.search.model import Conclusion

_MOST_LISTED = 12
_MOST_IN_FLIGHT = 4
_SYMPTOMS = {
    Symptom.CRASH: "The engine dies",
    Symptom.HANG: "The engine hangs",
    Symptom.BOOT: "The server fails at boot",
    Symptom.REQUEST_ERROR: "The request fails, though the engine lives",
    Symptom.WRONG_OUTPUT: "The output is wrong",
    Symptom.HOST_RESET: "The host resets",
}


def value(item: Any) -> str:
    return item if isinstance(item, str) else json.dumps(item)


def settings(variant: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value(item)}" for name, item in variant.items())


def duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 120 else f"{minutes // 60} h {minutes % 60} min"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def verdict(finding: Finding, quote: Quote = str) -> str:
    """One sentence."""
    name = f"{quote(finding.axis)} " if finding.axis else ""
    passes, fails = (_value(item, quote) for item in (finding.passes_at, finding.fails_at))
    bracketed = finding.passes_at is not None and finding.fails_at is not None
    edge = f"{name}{passes} passes and {fails} fails"
    sure = "confirmed" if finding.confirmed else "not confirmed"
    rate = finding.failure_rate
    match finding.conclusion:
        case Conclusion.BOUNDARY:
            return f"Boundary: {edge} ({sure})."
        case Conclusion.SCATTERED:
            ranges = _listed([_range(finding, first, last, quote) for first, last in finding.failing_ranges])
            period = f", with a period of {finding.period}" if finding.period else ""
            return f"Scattered: {name}fails at {ranges}{period}, and passes at the other values tried."
        case Conclusion.ALWAYS_FAILS:
            where = f"every {name}tried, from {fails}" if finding.fails_at is not None else "every try"
            return f"Always fails: {where} ({sure})."
        case Conclusion.CUMULATIVE:
            earlier = count(len(finding.history) - 1, "earlier probe")
            what = f"{name}{fails}" if finding.axis else "the request"
            return f"Cumulative: {what} fails after {earlier}, and not on a fresh server ({sure})."
        case Conclusion.FLAKY:
            where = f"{edge} by chance" if bracketed else "it fails by chance"
            return f"Flaky: {where}, in {rate.failures} of {count(rate.trials, 'trial')} ({sure})."
        case Conclusion.NO_FAILURE:
            passed = [row.value for row in finding.tested if row.passes]
            where = f" of {name}{_span(passed[0], passed[-1], quote)}" if finding.axis else ""
            return f"No failure in {count(rate.trials, 'trial')}{where}."
    so_far = ""
    if bracketed:
        so_far = f" So far, {edge}."
    elif finding.passes_at is not None or finding.fails_at is not None:
        so_far = f" So far, {name}" + (f"{passes} passes." if finding.fails_at is None else f"{fails} fails.")
    return f"Inconclusive: {quote((finding.reason or '').rstrip('.'))}.{so_far}"


def brief(finding: Finding) -> str:
    """A few words, for a table."""
    failure = finding.failure or next(iter(finding.other_failures), None)
    if failure is None:
        return "no failure" if finding.conclusion == Conclusion.NO_FAILURE else "no answer"
    what = failure.exception if failure.kind == Kind.PYTHON_EXCEPTION else failure.kind
    edge = f"{value(finding.passes_at)} / {value(finding.fails_at)}"
    shape = edge if finding.conclusion == Conclusion.BOUNDARY else finding.conclusion
    return f"{shape} {failure.symptom if failure.kind == Kind.UNKNOWN else what}"


def foremost(result: Result) -> Finding | None:
    """The finding that the title names and the script repeats."""
    failing = (finding for finding in result.findings if finding.failure)
    return max(failing, key=lambda finding: finding.confirmed, default=None)


def title(result: Result, quote: Quote = str) -> str:
    """A title for a bug report: the failure, where it starts, and with what."""
    finding = foremost(result)
    if finding is None or finding.failure is None:
        if any(each.saw_failure or each.conclusion != Conclusion.NO_FAILURE for each in result.findings):
            return f"{quote(result.scenario)}: no answer"
        partly = " in what could be tested" * any(each.untested for each in result.findings)
        return f"{quote(result.scenario)}: no failure{partly}"
    failure = finding.failure
    named = failure.kind == Kind.PYTHON_EXCEPTION and failure.exception
    what = quote(named) if named else failure.kind.replace("-", " ")
    what += f" in {quote(failure.function)}" if named and failure.function else ""
    words = [_SYMPTOMS[failure.symptom].removeprefix("The ").partition(",")[0].capitalize()]
    words += [f"with {what}"] * (failure.kind != Kind.UNKNOWN)
    at = {finding.axis: finding.fails_at} if finding.axis and any(row.failures for row in finding.tested) else {}
    for axis, where in at.items():
        counts = finding.conclusion == Conclusion.BOUNDARY and type(where) in (int, float)
        edge = "up to" if finding.small_values_fail else "from"
        words.append(f"{edge if counts else 'at'} {quote(axis)} {_value(where, quote)}")
    server = axes.point_at(Scenario.model_validate(result.settings), finding.variant | at).server
    varied = settings({name: item for name, item in finding.variant.items() if name != "model"})
    context = [server.model.rstrip("/").rpartition("/")[2], (server.draft or {}).get("method"), varied]
    return f"[Bug]: {' '.join(words)} ({', '.join(quote(part[:80]) for part in context if part)})"


def effort(result: Result) -> str:
    return f"{count(result.boots, 'boot')} and {count(result.probes, 'probe')} in {duration(result.wall_seconds)}"


def closing(result: Result) -> str:
    """What the terminal says at the end of a run."""
    if result.skipped:
        return f"Skipped: {result.stopped_because}."
    paragraphs = []
    for finding in result.findings:
        lines = [f"With {settings(finding.variant)}:"] if finding.variant else []
        lines += [verdict(finding), *([failure_sentence(finding.failure)] if finding.failure else [])]
        paragraphs.append("\n".join([*lines, *(f"- {remark}" for remark in remarks(finding))]))
    report = result.folder / "report.md"
    last = [f"{effort(result)}. " + (f"Report: {report}" if report.exists() else "The report could not be written.")]
    if not result.finished:
        last.append(f"To go on, repeat the command with: --resume --out {result.folder}")
    return "\n\n".join([*paragraphs, "\n".join(last)])


def failure_sentence(failure: Failure, quote: Quote = str) -> str:
    return f"{_SYMPTOMS[failure.symptom]}: {one_line(failure, quote)}."


def remarks(finding: Finding, quote: Quote = str) -> list[str]:
    """What a reader must know before relying on the verdict."""
    said = against_expect(finding, quote)
    if finding.failure:
        said += _about_failure(finding, finding.failure, quote)
    for other in finding.other_failures:
        where = f" at {_values(other.values, quote)}" if other.values and finding.axis else ""
        said.append(f"A different failure{where}, seen {count(other.count, 'time')}. {failure_sentence(other, quote)}")
    if finding.untested and any(row.passes or row.failures for row in finding.tested):
        note = next(row.note for row in finding.tested if row.note)
        said.append(f"Could not be tested: {_values(finding.untested, quote)} ({quote(note)}).")
    if rejected := max((row.rejected for row in finding.tested), default=0):
        said.append(f"The server rejected {rejected} of the replayed requests, so those were not exercised.")
    if finding.not_tried and any(not row.note for row in finding.tested):
        said.append(f"Rungs not tried: {_values(finding.not_tried, quote)}.")
    if finding.conclusion == Conclusion.NO_FAILURE:
        least = min(row.passes for row in finding.tested if row.passes)
        said.append(
            f"With {count(least, 'trial')} of a value, a failure that comes up to {rate_missed(least):.0%} "
            "of the time could have been missed (at 95% confidence). Raise repeats to lower that."
        )
    return said


def against_expect(finding: Finding, quote: Quote = str) -> list[str]:
    if finding.outcome == Outcome.FIXED:
        return ["The failure that the scenario expects is gone, and its request is served. Update expect."]
    if finding.outcome == Outcome.NOT_TESTED and finding.conclusion == Conclusion.NO_FAILURE:
        return ["Not every request that matters was served in full, so this is no all-clear."]
    said = [f"Not as expected: {quote(difference)}." for difference in finding.unexpected]
    return said + ["This is what the scenario expects."] * bool(finding.as_expected)


def _about_failure(finding: Finding, failure: Failure, quote: Quote) -> list[str]:
    said = []
    if finding.matches:
        said.append(f"This matches a limit: {finding.matches}. That is a match, not a proof of the cause.")
    if finding.tolerance > 1 and finding.conclusion != Conclusion.INCONCLUSIVE:
        said.append(f"The search was asked to stop at a bracket {finding.tolerance} wide.")
    if finding.axis in axes.VERSION_AXES and finding.conclusion == Conclusion.BOUNDARY and not finding.gap:
        first = finding.passes_at if finding.small_values_fail else finding.fails_at
        said.append(f"It is first {'fixed' if finding.small_values_fail else 'broken'} in {_value(first, quote)}.")
    elif finding.small_values_fail:
        said.append("The smaller values are the ones that fail.")
    if finding.gap and finding.conclusion != Conclusion.INCONCLUSIVE:
        said.append("The values between the two gave no answer, so the failure may begin anywhere in that gap.")
    if finding.conclusion == Conclusion.SCATTERED and any(r.rung and type(r.value) is int for r in finding.tested):
        said.append("Values between those tried may pass or fail; --scan tries every one.")
    if finding.history and finding.axis:
        runs = [(item, len(list(same))) for item, same in groupby(finding.history)]
        steps = [_value(item, quote) + (f" ({times} times)" if times > 1 else "") for item, times in runs]
        said.append(f"The history that it needs, the failing probe last: {', '.join(steps)}.")
        said.append("The number of requests may be what matters, and not these values.")
        said += ["To bisect the other failure, name it in look_for."] * bool(finding.other_failures)
    if finding.answered_first:
        said.append("The failing request is answered in full; the server then serves nothing more.")
    if failure.asynchronous and not (finding.diagnosis and finding.diagnosis.true_frame):
        said.append(ASYNCHRONOUS + " --diagnose looks for the true one." * (not finding.diagnosis))
    if finding.minimized:
        needed = [quote(each.name) for each in finding.minimized.settings if each.effect == Effect.SERVED]
        spare = sum(each.effect == Effect.SAME_FAILURE for each in finding.minimized.settings)
        said.append(f"It needs {_listed(needed) or 'no setting that was tried'}, and fails without {spare} others.")
    if finding.diagnosis:
        said.append(_diagnosis(finding.diagnosis, quote))
    said += _about_traffic(finding, failure, quote)
    if failure.xids:
        said.append(f"The GPU's driver reported Xid {', '.join(map(str, failure.xids))}.")
    if failure.restarted:
        said.append("The server came back by itself afterwards; that still counts as a crash.")
    if finding.confidence is not None:
        rate = finding.failure_rate
        said.append(
            f"It failed in {rate.failures} of {count(rate.trials, 'trial')}. The passing side is clean with "
            f"{min(int(finding.confidence * 1000), 999) / 10}% confidence, assuming that {finding.assumption}."
        )
    return said


def _about_traffic(finding: Finding, failure: Failure, quote: Quote) -> list[str]:
    said = []
    if failure.sent > 1 and failure.in_flight:
        each = [f"{quote(request.request)} ({_progress(request)})" for request in failure.in_flight[:_MOST_IN_FLIGHT]]
        listed = ", ".join(each) + f" and {failure.at_once - len(each)} more" * (failure.at_once > len(each))
        said.append(
            f"It failed once {failure.sent} requests had been sent, with {failure.at_once} in flight: {listed}."
        )
    if shrunk := finding.shrunk:
        enough = f"{len(shrunk.lines)} of the replay's {count(shrunk.of, 'request')} will do"
        said.append(f"{enough}, and shrunk.jsonl has that: line {_values(shrunk.lines, quote)}.")
    if finding.without_speculation == Effect.SERVED:
        said.append("Without speculation, the same request passes the check.")
    if finding.without_speculation == Effect.SAME_FAILURE:
        said.append("Without speculation it fails the check too, so this may be the model's own limit.")
    return said


def _progress(request: InFlight) -> str:
    return f"{request.prompt_tokens} in, " * bool(request.prompt_tokens) + f"{request.generated_tokens} out"


def happened(tried: Retrial) -> str:
    if tried.failure and tried.effect != Effect.UNTESTED:
        how = "the same way" if tried.effect == Effect.SAME_FAILURE else "in another way"
        return f"it fails {how}: {one_line(tried.failure)}"
    if tried.effect == Effect.SERVED:
        return f"the request was served {count(tried.served, 'time')}"
    return f"it {'is refused' if tried.effect == Effect.REFUSED else 'could not be tested'}: {tried.detail}"


def _diagnosis(found: Diagnosis, quote: Quote) -> str:
    start = f"With {quote('CUDA_LAUNCH_BLOCKING=1')}" + " and eager mode" * (not found.was_eager)
    if found.effect == Effect.SERVED:
        suspects = "CUDA graphs, compiled code, or " * (not found.was_eager) + "a race that blocking hides"
        served = f"the request was served {count(found.served, 'time')}"
        if not found.conclusive:
            return f"{start}, {served}. That may be luck, since it fails by chance."
        return f"{start}, the failure went away: {served}. That points to {suspects}."
    if found.failure and found.effect in {Effect.SAME_FAILURE, Effect.OTHER_FAILURE}:
        how = "the same way" if found.effect == Effect.SAME_FAILURE else "in another way"
        how += ", and this frame can be trusted" * found.true_frame
        return f"{start}, it fails {how}: {one_line(found.failure, quote)}."
    return f"{start}, it could not be tested: {quote(found.detail)}."


def _value(item: Any, quote: Quote) -> str:
    return value(item) if isinstance(item, int | float) else quote(value(item))


def _span(first: Any, last: Any, quote: Quote) -> str:
    return _value(first, quote) + ("" if first == last else f" to {_value(last, quote)}")


def _range(finding: Finding, first: Any, last: Any, quote: Quote) -> str:
    """A range claims no more than the values in it that were tried."""
    if isinstance(first, int) and isinstance(last, int):
        tried = sum(first <= row.value <= last and row.failures > 0 for row in finding.tested)
        if tried <= last - first:
            return f"the {tried} values tried from {first} to {last}"
    return _span(first, last, quote)


def _values(items: Sequence[Any], quote: Quote) -> str:
    return _listed([_value(item, quote) for item in items])


def _listed(words: Sequence[str]) -> str:
    more = len(words) - _MOST_LISTED
    return ", ".join(words[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
