"""Bisects one variant: asks the search for a trial, has the runner attempt it, and repeats until there is a verdict."""

from dataclasses import replace

from harness.base.errors import UntestableError
from harness.base.terms import Conclusion
from harness.commands.run.plan import plan, point_at
from harness.commands.shared.sequences import control_reference
from harness.journal.deaths import deaths_in
from harness.journal.findings import result_of, unfinished_result
from harness.journal.state import BootRecord, EndedProbe
from harness.models.matches import all_sums, match
from harness.models.rules import Sum
from harness.records import events
from harness.records.outcome import Status
from harness.records.problem import Purpose
from harness.records.result import SavedProbe, SearchResult
from harness.runner.options import Job
from harness.runner.runner import Runner
from harness.scenario import lengths
from harness.scenario.schema import Server
from harness.search import scan, shape
from harness.search.evidence import Evidence
from harness.search.foresight import Neighbours, ahead
from harness.search.model import NextProbe, Verdict
from harness.search.strategy import decide, spare_boots_used

_CONTROL_DEPTH = 5  # steps of bisection for each boot of the control, which then answers for 31 values


def bisect(runner: Runner, job: Job, planned: events.Planned, then: events.Planned | None = None) -> SearchResult:
    """Search a planned variant to its end, going on from whatever the journal has, and return what it found.

    `then` is the search that follows, whose first servers may boot meanwhile.
    """
    state, variant = runner.state, planned.variant
    if state.has_reset_host(variant) and not job.options.risk_host_reset:
        reason = "the host rebooted during a trial, and going on may reboot it again; --resume --yes goes on"
        return unfinished_result(state, variant, reason)
    probed = [state.boots[attempt.boot] for attempt in state.evidence[variant] if attempt.boot and attempt.probe]
    if planned.provisional and probed:  # a resumed search keeps the rungs that it had
        planned = _plan_with_served_limit(job, variant, probed[0])
    runner.record(planned)
    # A resumed search gets its spare boots afresh.
    spare = spare_boots_used(planned.problem, state.observations(variant)) + max(
        planned.problem.spare_boots, runner.budget.boots or 0
    )
    has_replayed = False
    while True:
        seen = state.observations(variant)
        live = bool(seen) and seen[-1].boot == runner.live_boot
        trial = decide(replace(planned.problem, spare_boots=spare, wait=runner.wait_after_failure()), seen, live)
        if isinstance(trial, Verdict) and trial.conclusion == Conclusion.NO_FAILURE and not has_replayed:
            has_replayed = _replay_dead_server(runner, job, planned)
            if has_replayed:
                continue
        if isinstance(trial, Verdict):
            return _with_match(runner, job, planned, trial, result_of(state, variant, trial))
        point = point_at(job.scenario, planned, trial.value, trial.span)
        step, reference = _step(planned, trial, len(state.attempts)), state.references.get((variant, trial.value))
        needs_server = trial.fresh or not live or (planned.problem.needs_boot and trial.value != seen[-1].value)
        if runner.room and needs_server:
            runner.expect(_servers_ahead(runner, job, planned, trial, then))
        if planned.provisional:
            if boot := runner.start_server(point.server, step, fresh=trial.fresh):
                runner.record(planned := _plan_with_served_limit(job, variant, boot))
        elif point.checks.control and reference is None:
            _run_control(runner, job, planned, trial.value)  # it replaces the server, so the search must choose again
        else:
            attempt = runner.send(point, step, reference, fresh=trial.fresh)
            if planned.problem.scan and not point.checks.control:
                _scan_on(runner, job, planned, attempt, scan.following(Evidence(planned.problem, seen, live), trial))


def _replay_dead_server(runner: Runner, job: Job, planned: events.Planned) -> bool:
    """If one server died and the host was blamed, send all that it got to another. Return True if there was one."""
    attempts = runner.state.searched(planned.variant)
    deaths = [death for death in deaths_in(attempts) if not death.cleared]
    if len(deaths) != 1 or planned.problem.accumulates or job.scenario.checks.control:
        return False
    for old in (each.step for each in attempts if each.boot == deaths[0].boot):
        step = old.model_copy(update={"purpose": Purpose.REPEAT, "idle": 0})
        attempt = runner.send(point_at(job.scenario, planned, step.position), step, None, fresh=False)
        if not attempt.outcome.server_survives:
            break
    return True


def _servers_ahead(
    runner: Runner, job: Job, planned: events.Planned, trial: NextProbe, then: events.Planned | None
) -> list[Server]:
    """Return the servers that may be wanted after the one for a trial."""
    state = runner.state
    found = (planned.position(parts.result.fails_at) for parts in state.findings.values())
    others = Neighbours(tuple(each for each in found if each is not None), then.problem if then else None)
    wanted = ahead(planned.problem, state.observations(planned.variant), trial, runner.room, others)
    return [point_at(job.scenario, then if then and later else planned, value).server for value, later in wanted]


def _scan_on(runner: Runner, job: Job, planned: events.Planned, last: EndedProbe, trials: list[NextProbe]) -> None:
    """Send the next trials of a scan, until one gives the search something to decide."""
    for trial in trials:
        is_rejected = last.outcome.status == Status.REJECTED and last.step.purpose != Purpose.WITNESS
        if last.outcome.status != Status.PASS and not is_rejected:
            return
        if not (is_rejected and trial.purpose == Purpose.WITNESS):  # only a pass needs one
            point = point_at(job.scenario, planned, trial.value)
            last = runner.send(point, _step(planned, trial, len(runner.state.attempts)), None, fresh=False)


def _step(planned: events.Planned, trial: NextProbe, unused_seed: int) -> events.Probe:
    where = {"variant": planned.variant, "position": trial.value, "value": planned.value(trial.value)}
    seed = unused_seed if trial.seed is None else trial.seed
    return events.Probe(
        **where, purpose=trial.purpose, seed=seed, replay=trial.replay, span=trial.span, idle=trial.idle
    )


def _plan_with_served_limit(job: Job, variant: int, boot: BootRecord) -> events.Planned:
    scenario, limit = job.scenario, boot.resolved.get("max_model_len", 0)
    if not limit and any(map(lengths.is_relative, scenario.ladder[scenario.axis or ""])):
        raise UntestableError("the rung `max` needs the server to report its max_model_len, and it does not")
    return plan(job, variant, boot.resolved)


def _with_match(
    runner: Runner, job: Job, planned: events.Planned, verdict: Verdict, finding: SearchResult
) -> SearchResult:
    """Name the limit that an exact boundary lies at, where that limit was not one of the hints."""
    state, passes, fails = runner.state, verdict.passes_at, verdict.fails_at
    if finding.matches or finding.conclusion == Conclusion.INCONCLUSIVE or not job.options.config_hints:
        return finding
    if planned.listed or passes is None or fails is None or abs(fails - passes) > 1:
        return finding
    # On a server axis the two sides have different servers, whose sizes may differ.
    boots = {each.step.position: each.boot for each in state.evidence[planned.variant] if each.boot and each.probe}
    if not {passes, fails} <= boots.keys():
        return finding

    def sums_at(position: int) -> list[Sum]:
        return all_sums(job.configs, point_at(job.scenario, planned, position), state.boots[boots[position]].resolved)

    found = match(sums_at(passes), sums_at(fails))
    return finding.model_copy(update={"matches": str(found)}) if found else finding


def _run_control(runner: Runner, job: Job, planned: events.Planned, needed: int) -> None:
    """Record the control's output at one position and, while its server is up, at those that may be wanted next."""
    problem, variant = planned.problem, planned.variant
    edges = shape.edges(shape.runs(Evidence(problem, runner.state.observations(variant), live=False)))
    ends = [sorted((edge.passes_at, edge.fails_at)) for edge in edges]
    ahead = [value for low, high in ends for value in shape.midpoints(low, high, _CONTROL_DEPTH)] or problem.rungs
    for position in [needed] if problem.needs_boot else [needed, *ahead]:
        if (variant, position) not in runner.state.references:
            saved = SavedProbe(position=position, value=planned.value(position), seed=0)
            reference = control_reference(runner, variant, saved, point_at(job.scenario, planned, position))
            runner.record(events.Compared(variant=variant, position=position, reference=reference or {}))
