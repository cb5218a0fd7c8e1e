"""The requests behind a finding: what to send, and how often, to see its failure again."""

from harness.base.terms import Conclusion, Kind, Symptom
from harness.probe.outcome import Status
from harness.records.result import Case, Finding, SavedProbe
from harness.records.state import Attempt, RunState
from harness.scenario import axes
from harness.search import chance


def case_of(state: RunState, variant: int, finding: Finding) -> Case | None:
    failure, attempts = finding.failure, state.evidence[variant]
    if failure is None:
        return None
    same = [a for a in attempts if a.outcome.failure and a.outcome.failure.signature == failure.signature]
    shown = max(same, key=lambda a: (a.boot == finding.boot, not a.step.span, a.step.value == finding.fails_at))
    earlier = [a for a in attempts[: attempts.index(shown)] if a.boot == shown.boot]
    cumulative = finding.conclusion == Conclusion.CUMULATIVE
    if finding.answered_first and not shown.outcome.answered and earlier and not cumulative:
        shown = earlier.pop()  # it was answered, and the probe after it found the server dead
    passed = (a for a in reversed(attempts) if a.outcome.status == Status.PASS and not a.step.span)
    passing = next((a for a in passed if a.step.value == finding.passes_at and finding.axis), None)

    rate, at_boot = finding.failure_rate, failure.symptom == Symptom.BOOT
    accumulates = axes.accumulates(finding.axis) or bool(finding.shrunk and len(finding.shrunk.lines) > 1)
    by_chance = rate.failures < rate.trials
    if failure.kind == Kind.CONFIG_ERROR:
        trials = 1
    elif by_chance or not (at_boot or cumulative or accumulates):
        trials = chance.streak_needed(max(rate.failures, 1), rate.trials - rate.failures)
    else:
        trials = 2  # each costs a boot, and it has never passed
    return Case(
        variant=variant,
        signature=failure.signature,
        failing=_shot(state, shown).model_copy(update={"only": tuple(finding.shrunk.lines if finding.shrunk else ())}),
        passing=passing and _shot(state, passing),
        history=tuple(_shot(state, attempt) for attempt in earlier if cumulative),
        trials=trials,
        by_chance=by_chance,
        at_boot=at_boot,
        tolerated=tuple(sorted(state.always_rejected(variant))),
        accumulates=accumulates,
        needs_fresh=at_boot or cumulative or accumulates or (by_chance and all(attempt.fresh for attempt in same)),
        tokens=state.boots[shown.boot].tokens if shown.boot else (),
    )


def _shot(state: RunState, attempt: Attempt) -> SavedProbe:
    step, boot = attempt.step, state.boots.get(attempt.boot or 0)
    return SavedProbe(
        position=step.position,
        value=step.value,
        seed=step.seed,
        max_tokens=state.plans[step.variant].generated + step.span if step.span else None,
        launch=boot.launch if boot else "",
        reference=state.references.get((step.variant, step.position)),
    )
