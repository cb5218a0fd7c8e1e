"""The remarks on how far a finding can be trusted: what was seen on how many boots, and what varies.

A run that was saved before boots were counted has zeros there, and gets no remark about its boots.
"""

from collections.abc import Iterator

from harness.base.terms import Conclusion, Variation
from harness.base.text import Quote, count_of, show_duration
from harness.models.shapes import is_shape
from harness.records.result import Finding
from harness.report.wording import has_numeric_edge, quoted_value, quoted_values
from harness.rulings import sides
from harness.scenario import axes


def extent(finding: Finding, quote: Quote) -> Iterator[str]:
    """Yield a warning if the value at a numeric boundary is the only one that was seen to fail in this way.

    It says whether values beyond that one were tried.
    """
    if not has_numeric_edge(finding) or sides.fails_beyond(finding):
        return
    beyond = f"{'below' if finding.small_values_fail else 'above'} {quoted_value(finding.fails_at, quote)}"
    if len(sides.failing_side(finding)) > 1:
        yield f"No value {beyond} was seen to fail in this way."
    else:
        yield f"Nothing {beyond} was tried, so it is not known whether those values fail too."


def variation(finding: Finding, quote: Quote) -> Iterator[str]:
    """Yield a sentence on what makes one value pass at one time and fail at another, if the search found that.

    It is the boot, whether the server has already served a request (warmth), the prompt, or chance.
    """
    boots, probes = finding.boot_rate, finding.failure_rate
    rate = f"{probes.failures} of {count_of(probes.trials, 'probe')} on the failing side failed"
    on_boots = f"it showed on {boots.failures} of {count_of(boots.trials, 'boot')}"
    match finding.variation:
        case Variation.BOOT if finding.conclusion == Conclusion.BAND or finding.always_fails_from is not None:
            # The furthest value that passed on the failing side, or else the passing value itself, is the one to name.
            values_that_passed = [row.value for row in sides.failing_side(finding) if row.passes] or [finding.passes_at]
            fails, passes = (quoted_value(value, quote) for value in (finding.fails_at, values_that_passed[-1]))
            sentence = f"The edge moves from boot to boot: {fails} failed on one, and {passes} passed on another"
        case Variation.BOOT:
            sentence = f"Only some boots have the fault: {on_boots}"
        case Variation.WARMTH:
            sentence = "Warmth moves the edge: a server that has already served a request takes more than a fresh one"
        case Variation.FIRST_REQUEST:
            sentence = "It must come first: a server that has already served a request serves this one too"
            sentence += f". Even then, {on_boots}" if boots.failures < boots.trials else ""
        case Variation.PROMPT:
            sentence = f"It depends on the prompt: {rate}, and a prompt that passed kept passing"
        case Variation.CHANCE if finding.conclusion != Conclusion.FLAKY:  # the verdict of a flaky one says so
            sentence = f"It fails by chance: {rate}"
        case _:
            return
    yield f"{sentence}." if finding.confirmed else f"{sentence} (not confirmed)."


def first_requests(finding: Finding, quote: Quote) -> Iterator[str]:
    """Say which values were a server's first request, if nothing failed or only such requests count.

    Where each value has a server of its own, they all were, so it is not known whether a failure must come first.
    """
    first = finding.sent_first
    has_own_servers = axes.needs_boot(finding.axis) or axes.accumulates(finding.axis)
    was_always_first = has_own_servers or finding.conclusion == Conclusion.ALWAYS_FAILS
    if was_always_first and finding.fails_at in (first or ()) and is_shape(finding.matches or ""):
        yield "It failed as a server's first request. An earlier one may hide it, so send nothing before it."
    if first is None or has_own_servers or not (finding.only_first or finding.conclusion == Conclusion.NO_FAILURE):
        return
    if not finding.axis:
        if not first:
            yield "Its server had served another variant first, which can hide a failure."
        return
    sentence = f"Tried as a fresh server's first request: {quoted_values(first, quote) or 'no value'}."
    if any(row.passes and row.value not in first for row in finding.tested):
        sentence += " The others came after another request, which can hide a failure."
    yield sentence


def ends_of_band(finding: Finding, quote: Quote) -> Iterator[str]:
    """Warn that a band's ends are not limits."""
    if finding.conclusion == Conclusion.BAND:
        yield "The ends are only what was seen. Another try may fail on the passing side, or pass beyond the band."


def strays(finding: Finding, quote: Quote) -> Iterator[str]:
    """Yield a sentence on the isolated failures that look like the finding's own, but came at values that pass."""
    if values := finding.stray_failures:
        distinct = [row.value for row in finding.tested if row.value in values]
        yield (
            f"On the passing side, {count_of(len(values), 'isolated failure')} looked the same, "
            f"at {quoted_values(distinct, quote)}. That does not move the edge."
        )


def how_it_ends(finding: Finding) -> str:
    """Say how a failing request ends, when it gets no error itself."""
    if finding.failure and finding.failure.hangs_up:
        return "The client hangs up in the middle of the reply"
    return "The failing request is answered in full"


def lag(finding: Finding, quote: Quote) -> Iterator[str]:
    """Yield a sentence on how long after the failing request its error surfaces, if it comes late."""
    if not (delay := finding.lag):
        return
    # One request is the default, which is no delay: the error shows by the very next one.
    amounts = [count_of(delay.requests, "request")] if delay.requests > 1 else []
    amounts += [show_duration(delay.seconds)] if delay.seconds else []
    yield f"{how_it_ends(finding)}. Its error surfaces later, within {' and '.join(amounts)}."


def boots_of_each_side(finding: Finding, quote: Quote) -> Iterator[str]:
    """Yield a sentence on how many boots saw the passing value pass, and how many saw the failure."""
    if not finding.boot_rate.failures:
        return
    failed = f"on {count_of(finding.boot_rate.failures, 'boot')}"
    # If the outcome varies, boots are counted over all the failing values. Otherwise only at `fails_at`.
    side = "the failing side" if finding.varies else quoted_value(finding.fails_at, quote)
    if finding.passing_boots:
        passed = f"{quoted_value(finding.passes_at, quote)} passed on {count_of(finding.passing_boots, 'boot')}"
        yield f"{passed}, and {side} failed {failed}."
    else:
        yield f"It failed {failed}."


def confidence(finding: Finding, quote: Quote) -> Iterator[str]:
    """Yield a sentence with the probability that the boundary is right, and the assumption that this rests on.

    For a band, the claim is that the boundary moves. Scattered failures have no single boundary, so they get none.
    """
    if finding.confidence is None or finding.conclusion == Conclusion.SCATTERED:
        return
    percent = min(int(finding.confidence * 1000), 999) / 10  # rounded down, and never 100
    between = f"is between {quoted_value(finding.passes_at, quote)} and {quoted_value(finding.fails_at, quote)}"
    claim = "moves" if finding.conclusion == Conclusion.BAND else between
    yield f"Confidence: {percent}% that the edge {claim}, assuming that {finding.assumption}."


def boots_without_failure(finding: Finding, quote: Quote) -> Iterator[str]:
    """Say on how few boots a run without a failure saw a value pass."""
    if finding.conclusion == Conclusion.NO_FAILURE and finding.passing_boots:
        boots = count_of(finding.passing_boots, "boot")
        yield f"Values passed on as few as {boots}, so a fault that only some boots have could have been missed."


def fix_doubt(finding: Finding, quote: Quote) -> Iterator[str]:
    """Say why a run does not show that a known failure is fixed."""
    if finding.fix_doubt:
        yield f"The known failure did not come, but it is not shown to be fixed: {quote(finding.fix_doubt)}."
