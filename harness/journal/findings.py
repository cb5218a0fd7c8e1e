"""Puts the search's verdict into the scenario's terms, with the evidence behind it.

The verdict speaks of positions, and a finding of values. Its fields fall into groups, each with one rule: what the
bracket is and what may be said of it, which boot shows the answer, a row for each value that was probed, and the
failures that are not the one in the verdict. A finding is journalled as it was made, so a later release shows the
same answer even if its own search would conclude otherwise.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import Any

from harness.base.terms import Conclusion
from harness.journal.deaths import deaths_in
from harness.journal.state import EndedProbe, RunState
from harness.records.bug import group_of
from harness.records.events import Planned
from harness.records.failure import Failure
from harness.records.measures import Counts, measures, total
from harness.records.outcome import Outcome, Status
from harness.records.result import Death, Finding, Lag, OtherFailure, Rate, ValueRow
from harness.runtime.machine.stacks import NO_STACKS
from harness.search import verdicts
from harness.search.blame import NEXT_PROBE
from harness.search.evidence import Evidence
from harness.search.model import Verdict

ASSUMPTION = "the fault has a single edge"
_DIED = "the server died, and it was not shown that the host was to blame"
_DRAFTING = ("generated", "first_tokens", "drafts", "drafted", "accepted")


def unfinished_finding(state: RunState, variant: int, reason: str) -> Finding:
    """Return the bracket so far, as an inconclusive finding with this reason."""
    if variant not in state.plans:
        started = state.started
        settings = started.variants[variant]
        return Finding(variant=settings, axis=started.axis, conclusion=Conclusion.INCONCLUSIVE, reason=reason)
    return finding_of(state, variant, verdicts.cut_short(_evidence(state, variant), reason))


def finding_of(state: RunState, variant: int, verdict: Verdict) -> Finding:
    """Return the finding for a variant's verdict."""
    plan, attempts, evidence = state.plans[variant], state.evidence[variant], _evidence(state, variant)
    shown = attempts[verdict.failure.index] if verdict.failure else None
    signature = verdict.failure.signature if verdict.failure else None
    deaths = deaths_in(state.searched(variant))
    rows, axis = _value_rows(plan, attempts, evidence, signature, deaths), state.started.axis
    if verdict.conclusion == Conclusion.NO_FAILURE and not all(death.cleared for death in deaths):
        verdict = replace(verdict, conclusion=Conclusion.INCONCLUSIVE, reason=_DIED)
    reach = evidence.timeline.reach
    # The search's confidence rests on a single edge, which scattered failures disprove.
    confidence = None if verdict.conclusion == Conclusion.SCATTERED else verdict.confidence
    tried = {attempt.step.position for attempt in attempts if not attempt.step.span}
    return Finding(
        variant=state.started.variants[variant],
        axis=axis,
        conclusion=verdict.conclusion,
        confirmed=verdict.confirmed,
        reason=_reason(verdict, attempts),
        failure=_with_stacks(shown.failure if shown else None, attempts),
        failure_rate=Rate(failures=verdict.failures, trials=verdict.trials),
        boot_rate=Rate(failures=verdict.boots[0], trials=verdict.boots[1]),
        passing_boots=verdict.passing_boots,
        variation=verdict.variation,
        lag=None if reach == NEXT_PROBE else Lag(requests=reach.probes, seconds=reach.seconds),
        answered_first=bool(verdict.failure and shown and (verdict.failure.late or shown.outcome.answered)),
        confidence=confidence and int(confidence * 10_000) / 10_000,
        assumption=ASSUMPTION if confidence else None,
        other_failures=_other_failures(plan, attempts, evidence, signature),
        unsent=list(shown.outcome.unsent) if shown else [],
        tested=rows,
        untested=[row.value for row in rows if row.note and axis],
        not_tried=[plan.value(rung) for rung in plan.problem.rungs if rung not in tried and axis],
        too_long=_too_long(plan, evidence),
        deaths=deaths,
        shows_restarts=all(state.boots[each.boot].shows_restarts for each in attempts if each.boot),
        **bracket_fields(plan, verdict),
        **_boot_fields(state, attempts, shown),
    )


def bracket_fields(plan: Planned, verdict: Verdict) -> dict[str, Any]:
    """Return the fields of a finding that say where it fails. Only a finished bracket can match a limit."""
    passes, fails, tolerance = verdict.passes_at, verdict.fails_at, plan.problem.tolerance
    fields = {
        "passes_at": plan.value(passes),
        "fails_at": plan.value(fails),
        "always_fails_from": plan.value(verdict.always_fails_from),
        "stray_failures": [plan.value(position) for position in verdict.strays],
        "tolerance": tolerance,
        "failing_ranges": [(plan.value(first), plan.value(last)) for first, last in verdict.failing_ranges],
        "period": verdict.period if plan.listed is None else None,
        "history": [plan.value(position) for position in verdict.history],
    }
    if passes is None or fails is None:
        return fields
    inside = (arithmetic for limit, arithmetic in plan.arithmetic.items() if passes < limit <= fails)
    matches = None if verdict.conclusion == Conclusion.INCONCLUSIVE else next(inside, None)
    gap = abs(fails - passes) > tolerance and verdict.conclusion != Conclusion.BAND
    return fields | {"matches": matches, "gap": gap, "small_values_fail": fails < passes}


def _too_long(plan: Planned, evidence: Evidence) -> list[int]:
    """Return the rungs that are longer than the server takes, if the longest that it does take has answered."""
    longest = plan.longest
    if longest is None or not (evidence.passes[longest] or evidence.fails[longest]):
        return []
    return [rung for rung in plan.problem.rungs if rung > longest]


def drafting_counts(counts: Counts) -> Counts:
    """Return those of a server's counts that show how it drafts."""
    return {name: counts[name] for name in _DRAFTING if name in counts}


def _boot_fields(state: RunState, attempts: list[EndedProbe], shown: EndedProbe | None) -> dict[str, Any]:
    """Return the boot that shows the failure, or else the last one, with its launch and resolved settings."""
    boots = [state.boots[attempt.boot] for attempt in attempts if attempt.boot]
    if not boots:
        return {}
    boot = state.boots[shown.boot] if shown and shown.boot else boots[-1]
    # A server that died at boot has resolved nothing, so the last one that served stands in.
    resolved = boot.resolved or next((each.resolved for each in reversed(boots) if each.resolved), {})
    return {"boot": boot.number, "launch": boot.shell_line or None, "resolved": resolved}


def _evidence(state: RunState, variant: int) -> Evidence:
    return Evidence(state.plans[variant].problem, state.observations(variant), live=False)


def _reason(verdict: Verdict, attempts: list[EndedProbe]) -> str | None:
    """Return why the search stopped, with the last attempt's detail if that attempt is what stopped it."""
    last = attempts[-1].outcome if attempts else None
    if verdict.reason and verdict.blocked and last and last.status in {Status.REJECTED, Status.UNTESTABLE}:
        return f"{verdict.reason}: {last.detail}"
    return verdict.reason


def _value_rows(
    plan: Planned, attempts: list[EndedProbe], evidence: Evidence, signature: str | None, deaths: list[Death]
) -> list[ValueRow]:
    """Return a row for each value that was probed. `signature` is that of the finding's own failure."""
    passes: dict[int, list[Outcome]] = defaultdict(list)
    for index in evidence.passed:
        passes[attempts[index].step.position].append(attempts[index].outcome)
    wrong: dict[int, list[Outcome]] = defaultdict(list)  # a server that lives has counters
    for failure in evidence.all_failures:
        wrong[failure.value].append(attempts[failure.index].outcome)
    own = Counter(f.value for f in evidence.all_failures if f.signature == signature)
    others = Counter(f.value for f in evidence.all_failures if f.signature != signature)
    restarts = Counter(f.value for f in evidence.all_failures if not attempts[f.index].outcome.server_survives)
    restarts.update(position for death in deaths if (position := plan.position(death.value)) is not None)
    # On an axis of max_tokens, a reply that the model ended is sent again. It says nothing against the server.
    rejected = (a for a in attempts if a.outcome.status == Status.REJECTED and not a.outcome.stopped_early)
    unserved = Counter(a.step.position for a in rejected if not a.step.span)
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
            drafts=int(sum(outcome.counted.get("drafts", 0) for outcome in passes[position])),
            drafting=drafting_counts(total(outcome.counted for outcome in passes[position])),
            unserved=unserved[position],
            ended_early=sum(outcome.stopped_early for outcome in passes[position]),
            passing_boots=evidence.boots_passed(position),
            failing_boots=len({attempts[f.index].boot for f in evidence.failures if f.value == position}),
            rejected=max((len(outcome.rejected) for outcome in passes[position]), default=0),
        )
        for position in sorted({*passes, *own, *others, *notes, *restarts})
    ]


def _other_failures(
    plan: Planned, attempts: list[EndedProbe], evidence: Evidence, signature: str | None
) -> list[OtherFailure]:
    """Return each other bug that was seen, with the values that caused it."""
    blamed = {failure.index: failure.value for failure in evidence.all_failures}
    groups: dict[str, list[tuple[Failure, int | None]]] = defaultdict(list)
    for index, attempt in enumerate(attempts):
        for failure in attempt.outcome.passed_over:
            firsts = [(name, members[0][0]) for name, members in groups.items()]
            groups[group_of(failure, firsts)].append((failure, attempt.step.position))
        if attempt.failure and attempt.group != signature:
            # A boot that fails says nothing about the request that was to follow, so no value is blamed.
            groups[attempt.group].append((attempt.failure, blamed.get(index)))
    found = []
    for group in groups.values():
        positions = sorted({position for _, position in group if position is not None})
        fields: dict[str, Any] = dict(group[0][0])
        found.append(OtherFailure(**fields, values=[plan.value(p) for p in positions], count=len(group)))
    return found


def _with_stacks(failure: Failure | None, attempts: Sequence[EndedProbe]) -> Failure | None:
    """Return a hang with the stacks of its first boot that had any. Only later boots may be known to write them."""
    if failure is None or not failure.stacks.startswith(NO_STACKS):
        return failure
    alike = (each.failure.stacks for each in attempts if each.failure and each.failure.signature == failure.signature)
    stacks = next((each for each in alike if each and not each.startswith(NO_STACKS)), failure.stacks)
    return failure.model_copy(update={"stacks": stacks})
