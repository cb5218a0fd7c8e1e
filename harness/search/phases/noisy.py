"""Chooses probes once a value has both passed and failed, when no single pass or failure can be trusted."""

from math import inf, log
from typing import NamedTuple

from harness.base.terms import Variation
from harness.records.problem import Purpose
from harness.search import prices
from harness.search.confidence.answer import Answer
from harness.search.confidence.prompts import prompt_test
from harness.search.evidence.subject import ONE_OFF_BOOTS, ONE_OFF_PASSES
from harness.search.evidence.tally import Evidence
from harness.search.probes import NextProbe

_LEAST_WORTH = 1e-4  # nats for each boot; a probe that tells less is not sent
_ONE_PROBE = log(2)  # the most that one probe can tell
_TRIES_A_BOOT = 12  # what a value is expected to get once a server has been booted for it
_PASS_DISCOUNT = 0.3  # boots are what users count, and one pass says little here. Tuned with `benchmarks.verdicts`.
# A band's passing side may be this likely to fail this often.
_FOOT_DOUBT, _FOOT_RISK = 0.15, 0.4


class _Offer(NamedTuple):
    worth: float  # what the probe is expected to tell about the answer, in nats for each boot that it costs
    probe: NextProbe


def is_only_another_bug(evidence: Evidence) -> bool:
    """Return True if the failure is not the one in `look_for` and has come again, so it is worth no more boots."""
    return not evidence.wanted and len(evidence.failures) > 1


def second_failure(evidence: Evidence) -> NextProbe | None:
    """Return a repeat of the value of a failure that has been seen only once, or None if it has come again.

    Unless the failure rarely differs between boots (`steady`), the tries are shared among several boots.
    """
    value = evidence.failures[0].value
    if len(evidence.failures) > 1 or not evidence.can_probe(value):
        return None
    passes_per_boot = max(ONE_OFF_PASSES, evidence.goal.repeats) / ONE_OFF_BOOTS
    has_had_its_share = not evidence.steady and evidence.passes_on_live_boot(value) >= passes_per_boot
    return NextProbe(value, Purpose.REPEAT, fresh=evidence.per_boot or has_had_its_share)


def most_telling(evidence: Evidence, answer: Answer) -> NextProbe | None:
    """Return the probe that is expected to tell the most about the answer for each boot that it costs.

    Each candidate value is weighed on the live server and on a fresh one. Return None if none would tell enough.
    """
    values = _candidates(evidence, answer)
    offers = []
    if not evidence.per_boot:
        offers += _offers(evidence, answer, list(filter(evidence.is_live_at, values)), fresh=False)
    # A fresh server costs about a boot, so it cannot be worth more than all that one probe can tell.
    beats_any_boot = any(offer.worth > _ONE_PROBE for offer in offers)
    if evidence.can_get_fresh_server and not beats_any_boot:
        offers += _offers(evidence, answer, values, fresh=True)
    best = max(offers, key=lambda offer: offer.worth, default=None)
    return best.probe if best and best.worth > _LEAST_WORTH else None


def _candidates(evidence: Evidence, answer: Answer) -> list[int]:
    """Return the values to choose from: those where the edge may lie, and those that the answer rests on."""
    values = answer.posterior.candidates() | evidence.values.failing
    values |= {evidence.axis.lowest, evidence.axis.highest, evidence.probes[-1].value}
    if answer.passes_at is not None:
        values.add(answer.passes_at)
    return sorted(filter(evidence.can_probe, values))


def _offers(evidence: Evidence, answer: Answer, values: list[int], *, fresh: bool) -> list[_Offer]:
    """Return a probe of each value with its worth: what it should tell about the answer, over its cost in boots.

    The cost is the time of a pass, plus a boot for a `fresh` server, plus the risk of failing where that kills a server
    which could have gone on. A value that gets a server of its own is expected to be tried many times there.
    """
    if not values:
        return []
    shares_server = evidence.axis.shares_server
    failure_costs_boot = shares_server and evidence.fatal and not evidence.per_boot
    is_paid_for = failure_costs_boot and not evidence.live  # the boot after a failure was charged to that failure
    price = prices.pass_in_boots(evidence, answer.fails_at, discount=_PASS_DISCOUNT)
    if fresh and not is_paid_for:
        price += 1
    gets_own_server = fresh and not shares_server and not evidence.per_boot
    risks, gains = answer.posterior.forecast(values, live=not fresh, repeats=_TRIES_A_BOOT if gets_own_server else 1)
    offers = []
    for value, risk, gain in zip(values, risks, gains, strict=True):
        cost = price + risk if failure_costs_boot else price
        purpose = Purpose.BISECT if evidence.values.is_untried(value) else Purpose.REPEAT
        offers.append(_Offer(gain / cost, NextProbe(value, purpose, fresh=fresh)))
    return offers


def foot_of_band(evidence: Evidence, answer: Answer) -> NextProbe | None:
    """Return a probe that tests the passing side of a band, a range in which the edge moves, or None if none is needed.

    That value may have passed by luck, far inside the band. While that is likely, it is approached from below by a few
    values (`stairs`), boot after boot, so that a lower failure can show.
    """
    top = answer.passes_at
    if top is None or not answer.is_band or answer.variation == Variation.WARMTH or not evidence.can_probe(top):
        return None
    # It is left alone if there is little chance (_FOOT_DOUBT) that it fails often (_FOOT_RISK).
    if answer.posterior.of_risk_above(top, _FOOT_RISK) <= _FOOT_DOUBT:
        return None
    stairs = _stairs(evidence, answer, top)
    if answer.variation == Variation.BOOT:
        return _next_stair(evidence, stairs, answer.direction)
    # Each request is drawn anew, so `top` itself is repeated. A new server gets the lowest stair first.
    return NextProbe(top if evidence.live else stairs[0], Purpose.REPEAT)


def _stairs(evidence: Evidence, answer: Answer, top: int) -> list[int]:
    """Return a few values that lead from the passing side up to `top`, and end with it.

    Where each value would cost a boot, return only `top`.
    """
    if evidence.axis.sets_up_server:
        return [top]
    below = (value for value in answer.posterior.stairs(top) if (top - value) * answer.direction > 0)
    return [*filter(evidence.can_probe, below), top]


def _next_stair(evidence: Evidence, stairs: list[int], direction: int) -> NextProbe:
    """Return a probe of the first of `stairs` beyond all that the live server has passed.

    `stairs` lead toward the failing side. If the server has passed them all, start again on a fresh one.
    """
    passed_here = filter(evidence.passes_on_live_boot, evidence.values.passing)
    reached = max((value * direction for value in passed_here), default=-inf)
    for value in stairs:
        if value * direction > reached:
            return NextProbe(value, Purpose.REPEAT)
    return NextProbe(stairs[0], Purpose.REPEAT, fresh=True)


def same_prompt(evidence: Evidence, answer: Answer) -> NextProbe | None:
    """Send a prompt that passed at a failing value again. If it keeps passing, the prompt is what decides."""
    test = prompt_test(evidence, answer)
    if test is None or test.is_passed:
        return None
    return NextProbe(test.probe.value, Purpose.SAME_PROMPT, seed=test.probe.seed)
