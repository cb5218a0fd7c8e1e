"""The case behind a finding: what to send, and how often, to see its failure again.

Three rules make a case. The first picks the probe that caused the failure, which is not always the one that showed it.
The second says whether each try needs a boot of its own. The third says how many passes in a row would show that the
failure is gone, which depends on how often it was seen to happen.
"""

from collections.abc import Sequence

from harness.base.terms import Conclusion, Kind, Symptom
from harness.probe.failure import Failure
from harness.probe.outcome import Status
from harness.records.result import Case, Finding, Rate, SavedProbe
from harness.records.state import Attempt, RunState
from harness.scenario import axes
from harness.search import chance


def case_of(state: RunState, variant: int, finding: Finding) -> Case | None:
    """Return the case of a finding, or None if it has no failure."""
    failure, attempts, rate = finding.failure, state.evidence[variant], finding.failure_rate
    if failure is None:
        return None
    same = [attempt for attempt in attempts if attempt.failure and attempt.failure.signature == failure.signature]
    *history, cause = probes_to_repeat(finding, attempts, same)
    passes = (a for a in reversed(attempts) if a.outcome.status == Status.PASS and not a.step.span)
    passing = next((a for a in passes if a.step.value == finding.passes_at and finding.axis), None)
    lines = tuple(finding.shrunk.lines) if finding.shrunk else ()
    accumulates, at_boot = axes.accumulates(finding.axis) or len(lines) > 1, failure.symptom == Symptom.BOOT
    boot_each = at_boot or accumulates or finding.conclusion == Conclusion.CUMULATIVE
    by_chance = rate.failures < rate.trials
    return Case(
        variant=variant,
        signature=failure.signature,
        failing=_saved(state, cause).model_copy(update={"only": lines}),
        passing=passing and _saved(state, passing),
        history=tuple(_saved(state, attempt) for attempt in history),
        trials=passes_needed(failure, rate, boot_each=boot_each),
        by_chance=by_chance,
        at_boot=at_boot,
        tolerated=tuple(sorted(state.always_rejected(variant))),
        accumulates=accumulates,
        # A failure that comes by chance, and has only come on fresh servers, may need one.
        needs_fresh=boot_each or (by_chance and all(attempt.fresh for attempt in same)),
        tokens=state.boots[cause.boot].tokens if cause.boot else (),
    )


def probes_to_repeat(finding: Finding, attempts: Sequence[Attempt], failed: Sequence[Attempt]) -> list[Attempt]:
    """Return the probe that caused the failure, preceded by all earlier ones of its boot if it is cumulative."""
    shown = max(failed, key=lambda a: (a.boot == finding.boot, not a.step.span, a.step.value == finding.fails_at))
    earlier = [attempt for attempt in attempts[: attempts.index(shown)] if attempt.boot == shown.boot]
    if finding.conclusion == Conclusion.CUMULATIVE:
        return [*earlier, shown]
    only_found_it_dead = finding.answered_first and not shown.outcome.answered
    return earlier[-1:] if earlier and only_found_it_dead else [shown]


def passes_needed(failure: Failure, rate: Rate, *, boot_each: bool) -> int:
    """Return how many passes in a row show that a failure is gone. With `boot_each`, every one costs a boot."""
    if failure.kind == Kind.CONFIG_ERROR:  # a refusal does not come by chance
        return 1
    if boot_each and rate.failures == rate.trials:
        return 2
    return chance.streak_needed(max(rate.failures, 1), rate.trials - rate.failures)


def _saved(state: RunState, attempt: Attempt) -> SavedProbe:
    step, boot = attempt.step, state.boots.get(attempt.boot or 0)
    return SavedProbe(
        position=step.position,
        value=step.value,
        seed=step.seed,
        max_tokens=state.plans[step.variant].generated + step.span if step.span else None,
        launch=boot.launch if boot else None,
        reference=state.references.get((step.variant, step.position)),
    )
