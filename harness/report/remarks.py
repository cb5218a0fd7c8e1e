"""What a reader must know beside a verdict, and what the terminal says at the end of a run."""

from itertools import groupby

from harness.base.terms import Conclusion
from harness.base.text import Quote, count_of, show_settings
from harness.probe.failure import Failure, InFlight, one_line
from harness.records.followups import Diagnosis, Effect
from harness.records.result import Comparison, Finding, Result
from harness.report.causes import ASYNCHRONOUS
from harness.report.wording import effort, failure_sentence, listed, quoted_value, quoted_values, verdict
from harness.scenario import axes
from harness.search.chance import rate_missed

_MOST_IN_FLIGHT = 4


def closing(result: Result) -> str:
    if result.skipped:
        return f"Skipped: {result.stopped_because}."
    paragraphs = []
    for finding in result.findings:
        lines = [f"With {show_settings(finding.variant)}:"] if finding.variant else []
        lines += [verdict(finding), *([failure_sentence(finding.failure)] if finding.failure else [])]
        paragraphs.append("\n".join([*lines, *(f"- {remark}" for remark in remarks(finding))]))
    report = result.folder / "report.md"
    last = [f"{effort(result)}. " + (f"Report: {report}" if report.exists() else "The report could not be written.")]
    if not result.finished:
        last.append(f"To go on, repeat the command with: --resume --out {result.folder}")
    return "\n\n".join([*paragraphs, "\n".join(last)])


def remarks(finding: Finding, quote: Quote = str) -> list[str]:
    said = against_expect(finding, quote)
    if finding.failure:
        said += _about_failure(finding, finding.failure, quote)
    for other in finding.other_failures:
        where = f" at {quoted_values(other.values, quote)}" if other.values and finding.axis else ""
        said.append(
            f"A different failure{where}, seen {count_of(other.count, 'time')}. {failure_sentence(other, quote)}"
        )
    if finding.untested and any(row.passes or row.failures for row in finding.tested):
        note = next(row.note for row in finding.tested if row.note)
        said.append(f"Could not be tested: {quoted_values(finding.untested, quote)} ({quote(note)}).")
    if rejected := max((row.rejected for row in finding.tested), default=0):
        said.append(f"The server rejected {rejected} of the replayed requests, so those were not exercised.")
    if finding.not_tried and any(not row.note for row in finding.tested):
        said.append(f"Rungs not tried: {quoted_values(finding.not_tried, quote)}.")
    if finding.conclusion == Conclusion.NO_FAILURE:
        least = min(row.passes for row in finding.tested if row.passes)
        said.append(
            f"With {count_of(least, 'trial')} of a value, a failure that comes up to {rate_missed(least):.0%} "
            "of the time could have been missed (at 95% confidence). Raise repeats to lower that."
        )
    return said


def against_expect(finding: Finding, quote: Quote = str) -> list[str]:
    if finding.outcome == Comparison.FIXED:
        return ["The failure that the scenario expects is gone, and its request is served. Update expect."]
    if finding.outcome == Comparison.NOT_TESTED and finding.conclusion == Conclusion.NO_FAILURE:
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
        said.append(
            f"It is first {'fixed' if finding.small_values_fail else 'broken'} in {quoted_value(first, quote)}."
        )
    elif finding.small_values_fail:
        said.append("The smaller values are the ones that fail.")
    if finding.gap and finding.conclusion != Conclusion.INCONCLUSIVE:
        said.append("The values between the two gave no answer, so the failure may begin anywhere in that gap.")
    if finding.conclusion == Conclusion.SCATTERED and any(r.rung and type(r.value) is int for r in finding.tested):
        said.append("Values between those tried may pass or fail; --scan tries every one.")
    if finding.history and finding.axis:
        runs = [(item, len(list(same))) for item, same in groupby(finding.history)]
        steps = [quoted_value(item, quote) + (f" ({times} times)" if times > 1 else "") for item, times in runs]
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
        said.append(
            f"It needs {listed(needed) or 'no setting that was tried'}, and fails without {count_of(spare, 'other')}."
        )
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
            f"It failed in {rate.failures} of {count_of(rate.trials, 'trial')}. The passing side is clean with "
            f"{min(int(finding.confidence * 1000), 999) / 10}% confidence, assuming that {finding.assumption}."
        )
    return said


def _about_traffic(finding: Finding, failure: Failure, quote: Quote) -> list[str]:
    said = []
    if failure.sent > 1 and failure.in_flight:
        each = [f"{_named(request.request)} ({_progress(request)})" for request in failure.in_flight[:_MOST_IN_FLIGHT]]
        which = ", ".join(each) + f" and {failure.at_once - len(each)} more" * (failure.at_once > len(each))
        said.append(f"It failed once {failure.sent} requests had been sent, with {failure.at_once} in flight: {which}.")
    if shrunk := finding.shrunk:
        enough = f"{len(shrunk.lines)} of the replay's {count_of(shrunk.of, 'request')} will do"
        said.append(f"{enough}, and shrunk.jsonl has that: line {quoted_values(shrunk.lines, quote)}.")
        said += ["Shrinking ran out of boots, so fewer may do."] * (not shrunk.smallest)
        said += ["Text that looks like a secret is masked there, so repro.sh reads the original file."] * shrunk.masked
    if finding.without_speculation == Effect.SERVED:
        said.append("Without speculation, the same request passes the check.")
    if finding.may_be_the_model:
        also = "Without speculation it fails the check too. " * (finding.without_speculation == Effect.SAME_FAILURE)
        said.append(f"{also}This may be the model's own limit, and no fault of vLLM.")
    return said


def _named(request: str) -> str:
    """From `1:0:7`, which is request 7 of part 0 of part 1."""
    *parts, own = request.split(":")
    own = f"request {own}" if own[:1].isdigit() else own
    return f"{own} of part {'.'.join(parts)}" if parts else own


def _progress(request: InFlight) -> str:
    return f"{request.prompt_tokens} in, " * bool(request.prompt_tokens) + f"{request.generated_tokens} out"


def _diagnosis(found: Diagnosis, quote: Quote) -> str:
    start = f"With {quote('CUDA_LAUNCH_BLOCKING=1')}" + " and eager mode" * (not found.was_eager)
    if found.effect == Effect.SERVED:
        suspects = "CUDA graphs, compiled code, or " * (not found.was_eager) + "a race that blocking hides"
        served = f"the request was served {count_of(found.served, 'time')}"
        if not found.conclusive:
            return f"{start}, {served}. That may be luck, since it fails by chance."
        return f"{start}, the failure went away: {served}. That points to {suspects}."
    if found.failure and found.effect in {Effect.SAME_FAILURE, Effect.OTHER_FAILURE}:
        how = "the same way" if found.effect == Effect.SAME_FAILURE else "in another way"
        how += ", and this frame can be trusted" * found.true_frame
        return f"{start}, it fails {how}: {one_line(found.failure, quote)}."
    return f"{start}, it could not be tested: {quote(found.detail)}."
