"""Chooses probes once a value has both passed and failed, when no single pass or failure can be trusted."""

from math import ceil, inf, log

from harness.base.terms import Variation
from harness.records.problem import Purpose
from harness.search import chance, prices
from harness.search.answer import Answer
from harness.search.evidence import ONE_OFF_BOOTS, ONE_OFF_PASSES, Evidence
from harness.search.model import NextProbe

_LEAST_WORTH = 1e-4  # nats for each boot; a probe that tells less is not sent
_ONE_PROBE = log(2)  # the most that one probe can tell
_TRIES_A_BOOT = 12  # what a value is expected to get once a server has been booted for it
_PASS_DISCOUNT = 0.3  # boots are what users count, and one pass says little here. Tuned with `benchmarks.verdicts`.
_PROMPT_LUCK = 0.001  # the chance that a prompt passes every repeat although the prompt is not what decides
_MOST_PROMPT_REPEATS = 30
# A band's passing side may be this likely to fail this often.
_FOOT_DOUBT, _FOOT_RISK = 0.15, 0.4


def most_telling(evidence: Evidence, answer: Answer) -> NextProbe | None:
    """Return the probe that is expected to tell the most about the answer for each boot that it costs."""
    problem, posterior = evidence.problem, answer.posterior
    known = {answer.fails_at, answer.passes_at or answer.fails_at, problem.rungs[0], problem.rungs[-1]}
    known |= {evidence.last.value} if evidence.last else set()
    values = sorted(
        value for value in posterior.candidates() | evidence.failing_values | known if is_open(evidence, value)
    )
    options: list[tuple[float, NextProbe]] = []
    on_live = [value for value in values if evidence.is_live_at(value) and not evidence.per_boot]
    on_fresh = values if problem.can_restart or not evidence.live else []
    pass_price = prices.pass_in_boots(evidence, answer.fails_at, discount=_PASS_DISCOUNT)
    kills = bool(evidence.example and evidence.example.fatal) and not (problem.needs_boot or evidence.per_boot)
    for live, chosen in ((True, on_live), (False, on_fresh)):
        if not chosen or any(worth > _ONE_PROBE for worth, _ in options):  # no new boot can beat that
            continue
        # The boot that follows a failure is charged to that failure.
        price = pass_price if live or (kills and not evidence.live) else pass_price + 1
        tries = _TRIES_A_BOOT if problem.needs_boot and not (live or evidence.per_boot) else 1
        for value, risk, worth in zip(chosen, *posterior.forecast(chosen, live=live, tries=tries), strict=True):
            purpose = Purpose.BISECT if evidence.untried(value) else Purpose.REPEAT
            options.append((worth / (price + risk if kills else price), NextProbe(value, purpose, fresh=not live)))
    worth, trial = max(options, key=lambda option: option[0], default=(0, None))
    return trial if worth > _LEAST_WORTH else None


def foot_of_band(evidence: Evidence, answer: Answer) -> NextProbe | None:
    """Climb to a band's passing side from below, boot after boot, until it is unlikely to lie far inside the band."""
    value, posterior = answer.passes_at, answer.posterior
    if value is None or not answer.is_band or answer.variation == Variation.WARMTH or not is_open(evidence, value):
        return None
    if posterior.of_risk_above(value, _FOOT_RISK) <= _FOOT_DOUBT:
        return None
    below = [v for v in posterior.stairs(value) if (value - v) * answer.direction > 0 and is_open(evidence, v)]
    stairs = [*([] if evidence.problem.needs_boot else below), value]
    if answer.variation == Variation.BOOT:
        passed = [v * answer.direction for v in evidence.passing_values if evidence.passes_on_live_boot(v)]
        left = [v for v in stairs if v * answer.direction > max(passed, default=-inf)]
        return NextProbe((left or stairs)[0], Purpose.REPEAT, fresh=not left)
    return NextProbe(value if evidence.live else stairs[0], Purpose.REPEAT)


def is_open(evidence: Evidence, value: int) -> bool:
    """Return True if a value lies within the rungs, can answer, and has not been repeated to the limit."""
    problem = evidence.problem
    repeatable = evidence.passes[value] < max(chance.MOST_PASSES, problem.repeats)
    return problem.rungs[0] <= value <= problem.rungs[-1] and value not in evidence.blocked and repeatable


def second_failure(evidence: Evidence) -> NextProbe | None:
    """Repeat the value of a failure that has been seen only once, over several boots if its kind calls for that."""
    value = evidence.failures[0].value
    if len(evidence.failures) > 1 or not is_open(evidence, value):
        return None
    share = max(ONE_OFF_PASSES, evidence.problem.repeats) / ONE_OFF_BOOTS
    used_up = not evidence.steady and evidence.passes_on_live_boot(value) >= share
    return NextProbe(value, Purpose.REPEAT, fresh=evidence.per_boot or used_up)


def same_prompt(evidence: Evidence, answer: Answer) -> NextProbe | None:
    """Send a prompt that passed at a failing value again. If it keeps passing, the prompt is what decides."""
    planned = _prompt_test(evidence, answer)
    return planned[0] if planned and evidence.tries(Purpose.SAME_PROMPT) < planned[1] else None


def variation_of(evidence: Evidence, answer: Answer) -> Variation | None:
    """Return what makes one value pass at one time and fail at another."""
    planned = _prompt_test(evidence, answer)
    return Variation.PROMPT if planned and evidence.tries(Purpose.SAME_PROMPT) >= planned[1] else answer.variation


def _prompt_test(evidence: Evidence, answer: Answer) -> tuple[NextProbe, int] | None:
    """Return the passing probe to repeat and how often, or None if the prompt cannot be what decides."""
    seen, failed = evidence.observations, {(failure.value, failure.seed) for failure in evidence.failures}
    passes = [seen[i] for i in evidence.passed if (seen[i].value - answer.fails_at) * answer.direction >= 0]
    if answer.variation != Variation.CHANCE or evidence.per_boot or not evidence.problem.seeded or not passes:
        return None
    if any((each.value, each.seed) in failed for each in passes):
        return None
    # The pass that chance would be the least likely to give again, on the live server if that is enough.
    repeated = [each for each in passes if each.purpose == Purpose.SAME_PROMPT]
    chosen = max(
        repeated or passes,
        key=lambda each: each.value * answer.direction if answer.is_band else -abs(each.value - answer.fails_at),
    )
    rate = min(float(answer.posterior.forecast([chosen.value], live=False)[0][0]), 0.9)
    repeats = ceil(log(_PROMPT_LUCK) / log(1 - rate))
    usable = repeats <= _MOST_PROMPT_REPEATS and is_open(evidence, chosen.value)
    return (NextProbe(chosen.value, Purpose.SAME_PROMPT, seed=chosen.seed), repeats) if usable else None
