"""Says what the sanitizer looked at, and what vLLM does without it."""

from collections.abc import Iterator

from harness.base.terms import Symptom
from harness.base.text import Quote, count_of
from harness.records.followups import Effect
from harness.records.looked import Looked
from harness.records.result import Finding
from harness.report.wording import failure_sentence, listed
from harness.standalone.sanitizer import ACCESSES, UNTRACED

_EAGER = "It needs eager mode, so no CUDA graph or compiled code was tested."


def about_checks(looked: Looked) -> str:
    """Say how much each check looked at, and which ones saw nothing."""
    counts = {name: count for name, count in looked.counts.items() if name != UNTRACED}
    amounts = {name: f"{count:,} {name}" for name, count in counts.items() if count}
    if ACCESSES in amounts:
        amounts[ACCESSES] += f" in {count_of(len(looked.kernels), 'kernel')}"
    sentences = [f"The sanitizer checked {listed(list(amounts.values())) or 'nothing'}."]
    if unseen := [name for name, count in counts.items() if not count]:
        sentences.append(f"It saw no {' or '.join(unseen)}, so those are not tested.")
    if untraced := looked.counts.get(UNTRACED):
        sentences.append(f"It could not tell the tensor of {untraced:,} more {ACCESSES}.")
    if ACCESSES not in counts:
        sentences.append("Triton's kernels were not checked, since they were not interpreted.")
    return " ".join([*sentences, _EAGER])


def checks(finding: Finding, quote: Quote) -> Iterator[str]:
    """Say what the sanitizer looked at in a search, if it had one."""
    if finding.looked:
        yield about_checks(finding.looked)


def without_it(finding: Finding, quote: Quote) -> Iterator[str]:
    """Say what stock vLLM did with the request that failed under the sanitizer."""
    if not (finding.failure and (stock := finding.stock)):
        return
    opening = "Without the sanitizer,"
    vllm = "the patched vLLM" if finding.build.patches else "stock vLLM"
    if stock.effect == Effect.SERVED:
        served = f"{opening} {vllm} served the same request in full, {count_of(stock.served, 'time')} on one boot"
        if finding.failure.symptom == Symptom.SANITIZER:
            yield f"{served}: the fault is silent."
        else:
            yield f"{served}. So the sanitizer or its eager mode may be the cause, and not vLLM alone."
    elif stock.effect == Effect.SAME_FAILURE:
        yield f"{opening} {vllm} fails alike."
    elif stock.effect == Effect.OTHER_FAILURE and stock.failure:
        yield f"{opening} the same request fails on {vllm}. {failure_sentence(stock.failure, quote)}"
    else:
        yield f"{opening} the same request could not be tested on {vllm}: {quote(stock.detail)}."
