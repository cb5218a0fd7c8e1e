"""Puts the search's verdict into the scenario's terms, with the evidence behind it."""

from collections import Counter, defaultdict
from statistics import median
from typing import Any

from harness.base.terms import Conclusion
from harness.probe.measures import measures, total
from harness.probe.outcome import Outcome, Status
from harness.records.events import Planned
from harness.records.result import Finding, OtherFailure, Rate, ValueRow
from harness.records.state import Attempt, RunState
from harness.search import verdicts
from harness.search.evidence import Evidence
from harness.search.model import Verdict

ASSUMPTION = "each try of a failing value fails independently, at one rate"


def unfinished(state: RunState, variant: int, reason: str) -> Finding:
    """The bracket so far."""
    if variant not in state.plans:
        started = state.started
        settings = started.variants[variant]
        return Finding(variant=settings, axis=started.axis, conclusion=Conclusion.INCONCLUSIVE, reason=reason)
    return finding(state, variant, verdicts.cut_short(_evidence(state, variant), reason))


def finding(state: RunState, variant: int, verdict: Verdict) -> Finding:
    plan, attempts, evidence = state.plans[variant], state.evidence[variant], _evidence(state, variant)
    shown = attempts[verdict.failure.index] if verdict.failure else None
    failure = shown.outcome.failure if shown else None
    signature = failure.signature if failure else None
    tested = _tested(plan, attempts, evidence, signature)

    served = [state.boots[a.boot] for a in attempts if a.boot and a.probe]
    boot_number = shown.boot if shown else next((a.boot for a in reversed(attempts) if a.boot), None)
    boot = state.boots.get(boot_number or 0)
    low, high = verdict.passes_at, verdict.fails_at
    closed = low is not None and high is not None and verdict.conclusion != Conclusion.INCONCLUSIVE
    if low is None or high is None:
        low = high = 0
    tried = {attempt.step.position for attempt in attempts if not attempt.step.span}
    return Finding(
        variant=state.started.variants[variant],
        axis=state.started.axis,
        conclusion=verdict.conclusion,
        passes_at=plan.value(verdict.passes_at),
        fails_at=plan.value(verdict.fails_at),
        confirmed=verdict.confirmed,
        failure=failure,
        failure_rate=Rate(failures=verdict.failures, trials=verdict.trials),
        other_failures=_others(plan, attempts, evidence, signature),
        failing_ranges=[(plan.value(first), plan.value(last)) for first, last in verdict.failing_ranges],
        untested=[row.value for row in tested if row.note and state.started.axis],
        reason=_reason(verdict, attempts),
        confidence=verdict.confidence and int(verdict.confidence * 10_000) / 10_000,
        assumption=ASSUMPTION if verdict.confidence else None,
        matches=next((sum_ for value, sum_ in plan.arithmetic.items() if closed and low < value <= high), None),
        tolerance=plan.problem.tolerance,
        gap=abs(high - low) > plan.problem.tolerance,
        small_values_fail=high < low,
        period=verdict.period if plan.listed is None else None,
        history=[plan.value(position) for position in verdict.history],
        answered_first=bool(verdict.failure and shown and (verdict.failure.late or shown.outcome.answered)),
        not_tried=[plan.value(rung) for rung in plan.problem.rungs if rung not in tried and state.started.axis],
        tested=tested,
        boot=boot_number,
        launch=boot.launch or None if boot else None,
        resolved=(boot and boot.resolved) or (served[-1].resolved if served else {}),
    )


def _evidence(state: RunState, variant: int) -> Evidence:
    return Evidence(state.plans[variant].problem, state.observations(variant), live=False)


def _reason(verdict: Verdict, attempts: list[Attempt]) -> str | None:
    """The search knows that it could not go on. The last attempt knows why."""
    last = attempts[-1].outcome if attempts else None
    if verdict.reason and verdict.blocked and last and last.status in {Status.REJECTED, Status.UNTESTABLE}:
        return f"{verdict.reason}: {last.detail}"
    return verdict.reason


def _tested(plan: Planned, attempts: list[Attempt], evidence: Evidence, signature: str | None) -> list[ValueRow]:
    passes: dict[int, list[Outcome]] = defaultdict(list)
    for index in evidence.passed:
        passes[attempts[index].step.position].append(attempts[index].outcome)
    wrong: dict[int, list[Outcome]] = defaultdict(list)  # a server that lives has counters
    for failure in evidence.all_failures:
        wrong[failure.value].append(attempts[failure.index].outcome)
    own = Counter(f.value for f in evidence.all_failures if f.signature == signature)
    others = Counter(f.value for f in evidence.all_failures if f.signature != signature)
    restarts = Counter(f.value for f in evidence.all_failures if not attempts[f.index].outcome.server_survives)
    notes = {a.step.position: f"the server rejected {a.outcome.rejected[-1]}" for a in attempts if a.outcome.rejected}
    notes |= {a.step.position: a.outcome.detail for a in attempts if a.outcome.detail and not a.step.span}
    return [
        ValueRow(
            value=plan.value(position),
            rung=position in plan.problem.rungs and not plan.problem.scan,
            passes=evidence.passes[position],
            failures=own[position],
            other_failures=others[position],
            restarts=restarts[position],
            seconds=round(median(outcome.seconds for outcome in passes[position]), 3) if passes[position] else None,
            note="" if passes[position] or own[position] or others[position] else notes.get(position, ""),
            measures=measures(total(outcome.counted for outcome in passes[position] or wrong[position])),
            rejected=max((len(outcome.rejected) for outcome in passes[position]), default=0),
        )
        for position in sorted({*passes, *own, *others, *notes})
    ]


def _others(plan: Planned, attempts: list[Attempt], evidence: Evidence, signature: str | None) -> list[OtherFailure]:
    blamed = {failure.index: failure.value for failure in evidence.all_failures}
    groups: dict[str, list[int]] = defaultdict(list)
    for index, attempt in enumerate(attempts):
        if attempt.outcome.failure and attempt.outcome.failure.signature != signature:
            groups[attempt.outcome.failure.signature].append(index)
    found = []
    for indexes in groups.values():
        # A boot that fails says nothing about the request that was to follow.
        positions = sorted({blamed[index] for index in indexes if index in blamed})
        fields: dict[str, Any] = dict(attempts[indexes[0]].outcome.failure or ())
        found.append(OtherFailure(**fields, values=[plan.value(p) for p in positions], count=len(indexes)))
    return found
