"""Says what ran inside the server: what the sanitizer looked at, and what `gpu_paths` imitated."""

from collections.abc import Iterator

from harness.base.terms import Symptom
from harness.base.text import Quote, count_of
from harness.records.followups import Effect
from harness.records.looked import Looked
from harness.records.result import Finding
from harness.report.wording import failure_sentence, listed
from harness.standalone.inside.sanitizer import ACCESSES, UNTRACED

_EAGER = "It needs eager mode, so no CUDA graph or compiled code was tested."
_IMITATED = (
    "No GPU ran, so on one the answer may differ. The CPU imitated these where the launch uses them: async scheduling, "
    "the choice and replay of full CUDA graphs, Triton's kernels, a compiled argmax's handling of NaN, and "
    "uninitialised memory, which was filled with NaN."
)


def about(looked: Looked | None, *, gpu_paths: bool) -> Iterator[str]:
    """Say what the sanitizer `looked` at, and what of a GPU was imitated, if a server had either."""
    if looked:
        yield about_checks(looked) + ("" if gpu_paths else f" {_EAGER}")
    if gpu_paths:
        yield _IMITATED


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
    return " ".join(sentences)


def remarks(finding: Finding, quote: Quote) -> Iterator[str]:
    """Say what ran inside the servers of a search."""
    return about(finding.looked, gpu_paths=finding.is_imitated)


def names(finding: Finding) -> str:
    """Name what ran inside a finding's server, or return "" if nothing did."""
    words = {"gpu_paths": "the code that imitates a GPU", "sanitizer": "the sanitizer"}
    return " and ".join(words[part] for part in (finding.environment.inside if finding.environment else ()))


def without_it(finding: Finding, quote: Quote) -> Iterator[str]:
    """Say what stock vLLM did with the request that failed under the sanitizer."""
    if not (finding.failure and (stock := finding.stock)):
        return
    opening = "Without the sanitizer,"
    vllm = "the patched vLLM" if finding.build.patches else "stock vLLM"
    vllm += " on a GPU's paths" if finding.is_imitated else ""
    if stock.effect == Effect.SERVED:
        served = f"{opening} {vllm} served the same request in full, {count_of(stock.served, 'time')} on one boot"
        if finding.failure.symptom == Symptom.SANITIZER:
            yield f"{served}: the fault is silent."
        else:
            eager = "" if finding.is_imitated else " or its eager mode"
            yield f"{served}. So the sanitizer{eager} may be the cause, and not vLLM alone."
    elif stock.effect == Effect.SAME_FAILURE:
        yield f"{opening} {vllm} fails alike."
    elif stock.effect == Effect.OTHER_FAILURE and stock.failure:
        yield f"{opening} the same request fails on {vllm}. {failure_sentence(stock.failure, quote)}"
    else:
        yield f"{opening} the same request could not be tested on {vllm}: {quote(stock.detail)}."
