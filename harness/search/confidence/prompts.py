"""Tells a failure that some prompts always have from one that any prompt has by chance."""

from dataclasses import dataclass
from math import ceil, log

from harness.base.terms import Variation
from harness.records.problem import Purpose
from harness.search.confidence.answer import Answer
from harness.search.evidence.tally import Evidence
from harness.search.probes import ScoredProbe

_LUCK = 0.001  # the chance that a prompt passes every repeat although the prompt is not what decides
_HIGHEST_RATE = 0.9  # no rate is trusted to be higher, so a prompt is repeated at least three times
_MOST_REPEATS = 30  # a failure that needs more, below about 20%, is left as one of chance


@dataclass(frozen=True)
class PromptTest:
    probe: ScoredProbe  # it passed at a failing value, and its prompt is the one to send again
    is_passed: bool  # it has passed too often for chance, so the prompt decides


def prompt_test(evidence: Evidence, answer: Answer) -> PromptTest | None:
    """Return the test of whether the prompt decides a failure that seems to come by chance, or None if there is none.

    The test sends a prompt that passed at a failing value again. It is passed once the prompt has been repeated so
    often that chance would have failed it. There is none if the probes' prompts are all alike, if a try is a whole
    boot, or if it would take too many repeats.
    """
    if answer.variation != Variation.CHANCE or evidence.per_boot or not evidence.axis.varies_prompts:
        return None
    probe = _prompt_to_repeat(evidence, answer)
    if probe is None:
        return None
    risks, _ = answer.posterior.forecast([probe.value], live=False)
    rate = min(float(risks[0]), _HIGHEST_RATE)
    repeats = ceil(log(_LUCK) / log(1 - rate))
    if repeats > _MOST_REPEATS or not evidence.can_probe(probe.value):
        return None
    return PromptTest(probe, is_passed=evidence.tries(Purpose.SAME_PROMPT) >= repeats)


def _prompt_to_repeat(evidence: Evidence, answer: Answer) -> ScoredProbe | None:
    """Return a probe that passed on the failing side, whose prompt is to be sent again.

    One that is already being repeated is preferred. Return None if there is no such pass, or if some prompt has both
    passed and failed at one value, which shows that the prompt does not decide.
    """
    counted = (evidence.probes[index] for index in evidence.passed)
    passes = [probe for probe in counted if answer.is_on_failing_side(probe.value)]
    failed = {(failure.value, failure.seed) for failure in evidence.failures}
    if not passes or any((probe.value, probe.seed) in failed for probe in passes):
        return None
    under_test = [probe for probe in passes if probe.purpose == Purpose.SAME_PROMPT]
    if answer.is_band:  # the rate rises across a band, so luck is least likely to repeat the farthest pass
        return max(under_test or passes, key=lambda probe: probe.value * answer.direction)
    return min(under_test or passes, key=lambda probe: abs(probe.value - answer.fails_at))
