"""Tries the fix where a search finds a failure gone: on a later night, or from some build of a ladder on."""

from dataclasses import replace
from typing import NamedTuple

from harness.base.terms import Conclusion, Kind, Symptom
from harness.commands.shared.retest import Retester
from harness.commands.verify import around
from harness.commands.verify.shots import Shot, Shots
from harness.commands.verify.trial import Before, FixTrial
from harness.journal.cases import case_of, single_case
from harness.journal.rows import drafting_counts
from harness.journal.state import counts_of
from harness.records.failure import Failure
from harness.records.followups import Reason, Role, Why
from harness.records.measures import total
from harness.records.outcome import Status
from harness.records.result import Finding, SavedProbe, SearchResult
from harness.rulings import drafting, fix
from harness.rulings.changes import Ran, Setting, differences, must_be_fixed
from harness.rulings.comparisons import failing_values
from harness.rulings.coverage import is_clean
from harness.rulings.expectations import expected_failing_points, expects_failure, relevant_to
from harness.runner.options import Job
from harness.runner.runner import Runner
from harness.scenario import axes
from harness.search.chance import Clearance

_LABEL = "trying the fix"
# Stands for a failure that only `expect` describes. The logs cannot tell any crash from it, so each counts.
_ANY_CRASH = Failure(symptom=Symptom.CRASH, kind=Kind.UNKNOWN)


class FixTried(NamedTuple):
    result: SearchResult  # the search's, with the drafting if that had to be measured
    objection: Reason | None = None  # to any fix that the result would otherwise claim


def try_fix(runner: Runner, job: Job, variant: int, finding: SearchResult) -> FixTried:
    """Try the fix, if a search's result shows a failure to be gone."""
    if job.options.git_bisect:
        return FixTried(finding)
    if finding.axis in axes.VERSION_AXES and finding.small_values_fail and finding.conclusion == Conclusion.BOUNDARY:
        return FixTried(finding, _in_later_build(runner, job, variant, finding))
    if not is_clean(finding):
        return FixTried(finding)
    same = (old for old in job.options.earlier if (old.variant, old.axis) == (finding.variant, finding.axis))
    last = next((old for old in same if old.saw_failure and _still_stands(runner, job)), None)
    should_have_failed = last or any(map(expects_failure, relevant_to(finding.variant, job.scenario.expect)))
    if should_have_failed and (objection := _on_later_night(runner, job, variant, finding, last)):
        return FixTried(finding, objection)
    return _with_drafting(runner, job, variant, finding) if job.options.nightly else FixTried(finding)


def _still_stands(runner: Runner, job: Job) -> bool:
    """Return True if this run must show that the failure of the last one is fixed."""
    options, state = job.options, runner.state
    tonight = Setting(state.hardware.label if state.hardware else "", state.started.scenario)
    return must_be_fixed(Setting(options.earlier_hardware, options.earlier_scenario), tonight)


def _on_later_night(
    runner: Runner, job: Job, variant: int, finding: SearchResult, last: Finding | None
) -> Reason | None:
    """Rule on the failure of the last run, or the one in `expect`, which this run has not met."""
    plan = runner.state.plans[variant]
    expected = expected_failing_points(relevant_to(finding.variant, job.scenario.expect))
    values, known = (failing_values(last) if last else expected)[:1], plan.problem.known
    needed = Clearance(known.boots, 1 if plan.problem.accumulates else known.passes) if known else Clearance(1, 1)
    evidence = fix.evidence_in(finding, values, needed, differs=last is None or _differs(runner, job, last, finding))
    if reason := fix.rule_on_fix(evidence):
        return reason
    if last and _is_edited(runner, job, "request", "workload"):
        return Reason(why=Why.OTHER_TRAFFIC)
    is_small_side = bool(last and last.small_values_fail)
    value = evidence.rows[0 if is_small_side else -1].value
    failing = Shot(SavedProbe(position=plan.position(value) or 0, value=value, seed=0))
    failure = (last.failure or last.other_failures[0]) if last else _ANY_CRASH
    shots = _shots(runner, job, variant, finding, failure, failing)
    evidence.limits = (last.resolved.get("max_model_len", 0) if last else 0), shots.limit
    counts = total(row.drafting for row in last.tested) if last else {}
    speculated = "--speculative-config" in (last.launch or "") if last else bool(shots.point(failing).server.draft)
    span = None if plan.listed or axes.needs_boot(finding.axis) else (plan.problem.rungs[0], plan.problem.rungs[-1])
    edge = around.Edge(failing, span=span, direction=-1 if is_small_side else 1)
    return _tried_around(FixTrial(runner, shots, evidence, Before(counts, (), speculated), _LABEL), edge)


def _is_edited(runner: Runner, job: Job, *keys: str) -> bool:
    """Return True if any of these blocks of the scenario is known to have changed since the last run."""
    earlier, now = job.options.earlier_scenario, runner.state.started.scenario
    return earlier is not None and any(earlier.get(key) != now.get(key) for key in keys)


def _differs(runner: Runner, job: Job, last: Finding, now: SearchResult) -> bool:
    """Return True if the server's settings or its build are known to have changed since the last run."""
    boot = runner.state.boots.get(now.boot or 0)
    return _is_edited(runner, job, "server") or bool(
        boot and differences(Ran(last.environment, last.resolved), Ran(boot.environment, boot.resolved))
    )


def _in_later_build(runner: Runner, job: Job, variant: int, finding: SearchResult) -> Reason | None:
    """Rule on the first build of a ladder that serves the request, where the one before it fails."""
    case = case_of(runner.state, variant, finding)
    if case is None or case.passing is None:
        return None
    # The search has confirmed both sides, on as many boots as the failure needs.
    evidence = fix.evidence_in(finding, [finding.passes_at], Clearance(1, 1), differs=True)
    fixed, broken = Shot(case.passing), Shot(case.failing)
    shots = _shots(runner, job, variant, finding, case.failure, fixed)
    evidence.limits = case.failing.max_model_len or 0, case.passing.max_model_len or 0
    trial = FixTrial(runner, shots, evidence, Before(speculated=bool(shots.point(broken).server.draft)), _LABEL)
    if (reason := _tried_around(trial, around.Edge(fixed))) or case.at_boot:
        return reason
    # Only the broken build can show whether it is usual that no draft is accepted. That is worth its boot.
    if any(drafting.can_tell(each.after) and not each.after.get("accepted") for each in evidence.drafting):
        before = counts_of(trial.attempt([shots.plain(broken)] * 2))
        evidence.drafting = [replace(each, before=before) for each in evidence.drafting]
    return fix.rule_on_fix(evidence)


def _shots(runner: Runner, job: Job, variant: int, finding: SearchResult, failure: Failure, failing: Shot) -> Shots:
    case = single_case(variant, failure, failing.saved)
    return Shots(Retester(runner, job.scenario, case), runner.gpus, {}, finding.resolved.get("max_model_len", 0))


def _tried_around(trial: FixTrial, edge: around.Edge) -> Reason | None:
    """Send the request that used to fail once more, and then all around it. Return the ruling."""
    if trial.send(Role.OTHER_PROMPTS, [edge.failing], wait=True):
        around.try_around(trial, edge)
    return fix.rule_on_fix(trial.evidence)


def _with_drafting(runner: Runner, job: Job, variant: int, finding: SearchResult) -> FixTried:
    """Measure the drafting of a night whose own replies are too short to show it, so that later nights can compare."""
    passes = [a for a in runner.state.evidence[variant] if a.outcome.status == Status.PASS and not a.step.span]
    live = [attempt.step for attempt in passes if attempt.boot == runner.live_boot]
    if not live or any(drafting.can_tell(row.drafting) for row in finding.tested):
        return FixTried(finding)
    step = max(live, key=lambda each: each.position)
    shot = Shot(SavedProbe(position=step.position, value=step.value, seed=step.seed))
    shots = _shots(runner, job, variant, finding, _ANY_CRASH, shot)
    if not shots.point(shot).server.draft or not any(row.drafting for row in finding.tested):
        return FixTried(finding)
    trial = FixTrial(runner, shots, fix.Evidence(Clearance(1, 1)), Before(), "measuring the drafting")
    measured = drafting_counts(around.measure_drafting(trial, shot, shots.longer_reply(shot, may_grow=False), 2))
    rows = [row.model_copy(update={"drafting": measured}) if row.value == step.value else row for row in finding.tested]
    return FixTried(finding.model_copy(update={"tested": rows}), fix.objection(trial.evidence))
