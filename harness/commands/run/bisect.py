"""Bisects one variant: asks the search for a probe, has the runner send it, and repeats until there is a verdict."""

from collections.abc import Sequence
from dataclasses import replace

from harness.base.errors import UntestableError
from harness.base.terms import Conclusion
from harness.commands.run import plain_prompt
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
from harness.scenario.schema import Point, Server
from harness.search.ahead import scan
from harness.search.ahead.spares import Neighbours, ahead
from harness.search.evidence.tally import Evidence, read_evidence
from harness.search.phases.stop import spare_boots_used
from harness.search.probes import NextProbe, ScoredProbe
from harness.search.strategy import decide
from harness.search.verdicts import Verdict

_CONTROL_DEPTH = 5  # halvings for each boot of the control, which then answers for 31 values


def bisect(runner: Runner, job: Job, planned: events.Planned, then: events.Planned | None = None) -> SearchResult:
    """Search a planned variant to its end, going on from whatever the journal has, and return what it found.

    `then` is the search that follows, whose first servers may boot meanwhile.
    """
    state, variant = runner.state, planned.variant
    if state.has_reset_host(variant) and not job.options.risk_host_reset:
        reason = "the host rebooted during a probe, and going on may reboot it again; --resume --yes goes on"
        return unfinished_result(state, variant, reason)
    probed = [state.boots[each.boot] for each in state.evidence[variant] if each.boot and each.number]
    if planned.provisional and probed:  # a resumed search keeps the rungs that it had
        planned = _plan_with_served_limit(job, variant, probed[0])
    runner.record(planned)
    search = _Search(runner, job, planned, then)
    verdict = search.run()
    if verdict.conclusion == Conclusion.NO_FAILURE and search.replay_dead_server():
        verdict = search.run()
    return _with_match(runner, job, search.planned, verdict, result_of(state, variant, verdict))


class _Search:
    """Joins the search, which knows only positions, to the runner. All that has been seen is in the journal."""

    def __init__(self, runner: Runner, job: Job, planned: events.Planned, then: events.Planned | None) -> None:
        self._runner, self._job, self._then = runner, job, then
        self.planned = planned  # a provisional plan is replaced once the first server is up
        self._variant = planned.variant
        # A resumed search gets its spare boots afresh.
        allowed = max(planned.problem.spare_boots, runner.budget.boots or 0)
        self._spare_boots = spare_boots_used(self._evidence()) + allowed

    def run(self) -> Verdict:
        """Send what the search asks for, until it has a verdict."""
        while True:
            wait = self._runner.wait_after_failure()
            problem = replace(self.planned.problem, spare_boots=self._spare_boots, wait=wait)
            decision = decide(problem, *self._probes_so_far())
            if isinstance(decision, Verdict):
                return decision
            self._carry_out(decision)

    def replay_dead_server(self) -> bool:
        """If one server died and the host was blamed, send all that it got to another. Return True if there was one."""
        probes = self._runner.state.searched(self._variant)
        deaths = [death for death in deaths_in(probes) if not death.cleared]
        if len(deaths) != 1 or self._evidence().axis.is_always_fresh or self._job.scenario.checks.control:
            return False
        for old in (each.probe for each in probes if each.boot == deaths[0].boot):
            again = old.model_copy(update={"purpose": Purpose.REPEAT, "idle": 0})
            ended = self._runner.send(self._point(again.position), again, None, fresh=False)
            if not ended.outcome.server_survives:
                break
        return True

    def _carry_out(self, probe: NextProbe) -> None:
        """Send a probe, or else do what must come before it. The search is then asked again."""
        runner, point = self._runner, self._point(probe.value, probe.span)
        if runner.room and self._evidence().needs_boot(probe):
            runner.expect(self._servers_after(probe))
        reference = runner.state.references.get((self._variant, probe.value))
        if self.planned.provisional:
            if boot := runner.start_server(point.server, self._to_journal(probe), fresh=probe.fresh):
                self.planned = _plan_with_served_limit(self._job, self._variant, boot)
                runner.record(self.planned)
        elif point.checks.control and reference is None:
            self._run_control(probe.value)
        elif self._job.scenario.scan and not point.checks.control:
            self._scan_from(probe)
        elif self._may_be_plain(probe, point):
            plain_prompt.send(runner, point, self._to_journal(probe), fresh=probe.fresh)
        else:
            runner.send(point, self._to_journal(probe), reference, fresh=probe.fresh)

    def _may_be_plain(self, probe: NextProbe, point: Point) -> bool:
        """Return True if the plainest prompt is to be tried for a probe. Should it pass, a new server is needed."""
        sent = self._runner.state.searched(self._variant)
        return self.planned.problem.can_restart and plain_prompt.can_take_the_place_of(probe, point, sent)

    def _scan_from(self, first: NextProbe) -> None:
        """Send a probe of a scan and those that follow it, until one gives the search something to decide."""
        following = scan.following(self._evidence(), first)
        last = self._send(first)
        for probe in following:
            is_rejected = last.outcome.status == Status.REJECTED and last.probe.purpose != Purpose.WITNESS
            if last.outcome.status != Status.PASS and not is_rejected:
                return
            if not (is_rejected and probe.purpose == Purpose.WITNESS):  # only a pass needs one
                last = self._send(probe)

    def _run_control(self, needed: int) -> None:
        """Record the control's output at one position and, while its server is up, at those that may come next."""
        runner, variant = self._runner, self._variant
        evidence = read_evidence(self.planned.problem, runner.state.scored_probes(variant), live=False)
        for position in [needed, *_next_on_same_server(evidence)]:
            if (variant, position) not in runner.state.references:
                saved = SavedProbe(position=position, value=self.planned.value(position), seed=0)
                reference = control_reference(runner, variant, saved, self._point(position))
                runner.record(events.Compared(variant=variant, position=position, reference=reference or {}))

    def _servers_after(self, probe: NextProbe) -> list[Server]:
        """Return the servers that may be wanted after the one for a probe."""
        state, planned, then = self._runner.state, self.planned, self._then
        found = (planned.position(parts.result.fails_at) for parts in state.findings.values())
        others = Neighbours(tuple(each for each in found if each is not None), then.problem if then else None)
        servers = []
        for spare in ahead(self._evidence(), probe, self._runner.room, others):
            its_plan = then if then and spare.is_for_next_search else planned
            servers.append(point_at(self._job.scenario, its_plan, spare.value).server)
        return servers

    def _probes_so_far(self) -> tuple[list[ScoredProbe], bool]:
        """Return this search's probes, and whether the server of the last one is still up."""
        probes = self._runner.state.scored_probes(self._variant)
        return probes, bool(probes) and probes[-1].boot == self._runner.live_boot

    def _evidence(self) -> Evidence:
        return read_evidence(self.planned.problem, *self._probes_so_far())

    def _point(self, position: int, span: int = 0) -> Point:
        return point_at(self._job.scenario, self.planned, position, span)

    def _send(self, probe: NextProbe) -> EndedProbe:
        return self._runner.send(self._point(probe.value, probe.span), self._to_journal(probe), None, fresh=probe.fresh)

    def _to_journal(self, probe: NextProbe) -> events.Probe:
        """Return a probe as the journal has it. Unless it repeats a request, it gets a seed that is not yet used."""
        return events.Probe(
            variant=self._variant,
            position=probe.value,
            value=self.planned.value(probe.value),
            purpose=probe.purpose,
            seed=len(self._runner.state.ended_probes) if probe.seed is None else probe.seed,
            replay=probe.replay,
            span=probe.span,
            idle=probe.idle,
        )


def _next_on_same_server(evidence: Evidence) -> Sequence[int]:
    """Return the positions that midpoint bisection may soon want, if one control server can answer for them all."""
    if evidence.axis.sets_up_server:
        return []
    brackets = (sorted((edge.passes_at, edge.fails_at)) for edge in evidence.values.edges)
    return [value for low, high in brackets for value in _midpoints(low, high, _CONTROL_DEPTH)] or evidence.axis.rungs


def _midpoints(low: int, high: int, depth: int) -> list[int]:
    """Return every value that midpoint bisection may try in its next `depth` probes."""
    if high - low < 2 or not depth:
        return []
    middle = low + round((high - low) / 2)
    return [middle, *_midpoints(low, middle, depth - 1), *_midpoints(middle, high, depth - 1)]


def _plan_with_served_limit(job: Job, variant: int, boot: BootRecord) -> events.Planned:
    """Plan the search again, with the settings that a live server has reported."""
    scenario, limit = job.scenario, boot.resolved.get("max_model_len", 0)
    if not limit and any(map(lengths.is_relative, scenario.ladder[scenario.axis or ""])):
        raise UntestableError("the value `max` needs the server to report its max_model_len, and it does not")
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
    boots = {each.probe.position: each.boot for each in state.evidence[planned.variant] if each.boot and each.number}
    if not {passes, fails} <= boots.keys():
        return finding

    def sums_at(position: int) -> list[Sum]:
        return all_sums(job.configs, point_at(job.scenario, planned, position), state.boots[boots[position]].resolved)

    found = match(sums_at(passes), sums_at(fails))
    return finding.model_copy(update={"matches": str(found)}) if found else finding
