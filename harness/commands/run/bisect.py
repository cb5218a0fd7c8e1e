"""Bisects one variant: asks the search for a probe, has the runner send it, and repeats until there is a verdict."""

from dataclasses import replace

from harness.base.errors import UntestableError
from harness.base.terms import Conclusion
from harness.commands.run import plain_prompt, sampling
from harness.commands.run.plan import plan, point_at, with_guesses
from harness.commands.run.sums import Sums
from harness.journal.deaths import deaths_in
from harness.journal.findings import result_of, unfinished_result
from harness.journal.state import EXPLORING, BootRecord, EndedProbe
from harness.records import events
from harness.records.outcome import Status
from harness.records.problem import Purpose
from harness.records.result import SearchResult
from harness.runner.options import Job
from harness.runner.runner import Runner
from harness.scenario import lengths
from harness.scenario.schema import Point, Server
from harness.scenario.speculative import K
from harness.search import explore, prices
from harness.search.ahead import scan
from harness.search.ahead.spares import ahead
from harness.search.evidence.tally import Evidence, read_evidence
from harness.search.phases.stop import spare_boots_used
from harness.search.phases.witness import witness
from harness.search.probes import NextProbe, ScoredProbe
from harness.search.strategy import decide
from harness.search.verdicts import Verdict

_FEWEST_BETWEEN, _MOST_BETWEEN = 7, 127  # values that the control judges in one turn


def bisect(runner: Runner, job: Job, planned: events.Planned, then: events.Planned | None = None) -> SearchResult:
    """Search a planned variant to its end, going on from whatever the journal has, and return what it found.

    `then` is the plan of the next variant, whose first servers may boot meanwhile. If nothing fails, but one server
    died and the host was blamed, that server's probes are sent again before the answer is accepted.
    """
    state, variant = runner.state, planned.variant
    if state.has_reset_host(variant) and not job.options.risk_host_reset:
        reason = "the host rebooted during a probe, and going on may reboot it again; --resume --yes goes on"
        return unfinished_result(state, variant, reason)
    # A probe without a `number` was never sent, since its server did not come up.
    probed_boots = [state.boots[ended.boot] for ended in state.evidence[variant] if ended.boot and ended.number]
    if planned.provisional and probed_boots:  # resumed: use the limits that its first server reported
        planned = _plan_with_served_limit(job, planned, probed_boots[0])
    planned = with_guesses(planned, state)
    runner.record(planned)
    search = _Search(runner, job, planned, then)
    verdict = search.run()
    if verdict.conclusion == Conclusion.NO_FAILURE and search.replay_dead_server():
        verdict = search.run()
    result = result_of(state, variant, verdict)
    return result.model_copy(update={"matches": Sums(runner, job, search.planned).matched(result)})


class _Search:
    """Joins the search, which knows only positions, to the runner. All that has been seen is in the journal."""

    def __init__(self, runner: Runner, job: Job, planned: events.Planned, next_plan: events.Planned | None) -> None:
        self._runner, self._job, self._next_plan = runner, job, next_plan
        self.planned = planned  # a provisional plan is replaced once the first server is up
        self._variant = planned.variant
        # Spare boots are those beyond what the rungs need. A resumed search gets a whole allowance of them again.
        new_spare_boots = max(planned.problem.spare_boots, runner.budget.boots or 0)
        self._spare_boots = spare_boots_used(self._evidence()) + new_spare_boots

    def run(self) -> Verdict:
        """Send what the search asks for, until it has a verdict."""
        while True:
            wait = self._runner.wait_after_failure()
            problem = replace(self.planned.problem, spare_boots=self._spare_boots, wait=wait)
            decision = decide(problem, *self._probes_so_far())
            if isinstance(decision, Verdict):
                if self._runner.settle():
                    continue
                sampling.at_the_end(self._runner, self._job, self.planned, decision)
                return decision
            if self._should_explore(decision):
                self._explore()
                continue
            sampling.before(self._runner, self._job, self.planned, decision, self._evidence)
            self._try_sum_before(decision)
            if self._needs_control():
                self._carry_out_by_turns(decision)
            else:
                self._carry_out(decision)

    def _should_explore(self, probe: NextProbe) -> bool:
        """Return True if a server that goes on after a failure should come before this probe, and can be had."""
        runner = self._runner
        if runner.live_boot:  # this spares a long scan from reading its evidence again
            return False
        return explore.is_worthwhile(self._evidence(), probe) and runner.can_recover(self._point(probe.value))

    def _explore(self) -> None:
        """Find the edges on a server that goes on after a failure, and plan again with them as hints."""
        runner, problem, stock = self._runner, self.planned.problem, self._probes_so_far()[0]
        sequence = f"{EXPLORING} {self._variant} after {len(stock)}"
        aside = {"followup": EXPLORING, "sequence": sequence, "recovers": True}
        tried = runner.state.sequences[sequence]
        runner.expect([self._point(problem.rungs[0]).server] * (explore.BOOTS - 1))
        while isinstance(probe := explore.decide(problem, stock, [each.scored for each in tried]), NextProbe):
            runner.send(
                self._point(probe.value, probe.span), self._to_journal(probe).model_copy(update=aside), fresh=False
            )
        self.planned = self.planned.model_copy(update={"problem": replace(problem, explored=probe)})
        runner.record(self.planned)

    def _needs_control(self) -> bool:
        """Return True if the failure is one that only the control shows, and that has no room beside the server."""
        probes = self._runner.state.evidence[self._variant]
        return self._runner.takes_turns and any(each.failure and each.failure.needs_control for each in probes)

    def _carry_out_by_turns(self, probe: NextProbe) -> None:
        """Send a probe whose outcome only the control can tell, and then give that its turn, unless it should pass.

        A turn costs two boots. So where one server takes all values, it gets as many between the two sides as take
        about the time of those.
        """
        evidence = self._evidence()
        edges = (sorted((edge.passes_at, edge.fails_at)) for edge in evidence.values.edges)
        low, high = next(((low, high) for low, high in edges if low < probe.value < high), (0, 0))
        if high and evidence.axis.shares_server and not probe.fresh:
            affordable = int(2 / prices.pass_in_boots(evidence, high, floor=1e-3))
            count = min(max(affordable, _FEWEST_BETWEEN), _MOST_BETWEEN)
            for value in sorted(
                {probe.value, *(high - (high - low) * n // (count + 1) for n in range(count + 1))} - {high}
            ):
                if not self._send(replace(probe, value=value)).outcome.server_survives:
                    break
        else:
            self._carry_out(probe)
        nearest = min(evidence.values.passing | evidence.values.failing, key=lambda value: abs(value - probe.value))
        if high or nearest in evidence.values.failing:
            if (now := self._evidence()).live:  # a pass counts only once its server has served something after it
                self._send(witness(now))
            self._runner.settle()

    def _try_sum_before(self, probe: NextProbe) -> None:
        """If a probe is about to replace the server of a boundary's passing k, test the sum there, for no boot."""
        if self._job.scenario.axis != K or self._job.options.git_bisect:
            return
        evidence = self._evidence()
        if not (evidence.live and evidence.wanted and evidence.needs_boot(probe)) or evidence.values.mixed:
            return
        edge = next(iter(evidence.values.edges), None)
        failure = self._runner.state.evidence[self._variant][evidence.failures[0].index].failure
        if edge and failure and edge.passes_at == evidence.probes[-1].value:
            sums = Sums(self._runner, self._job, self.planned)
            sums.try_moved(edge.passes_at, edge.fails_at, failure, may_boot=False)

    def replay_dead_server(self) -> bool:
        """If exactly one server died and the host was blamed, send all of its probes again, to see if vLLM caused it.

        Return True if they were sent. A death is ignored if the server was told to stop, or if another has lived
        through the same probes. Nothing is sent if each probe needs a boot of its own.
        """
        probes = self._runner.state.searched(self._variant)
        deaths = [death for death in deaths_in(probes) if not death.cleared]
        if len(deaths) != 1 or self._evidence().axis.is_always_fresh:
            return False
        for old_probe in (sent.probe for sent in probes if sent.boot == deaths[0].boot):
            again = old_probe.model_copy(update={"purpose": Purpose.REPEAT, "idle": 0})
            ended = self._runner.send(self._point(again.position), again, fresh=False)
            if not ended.outcome.server_survives:
                break
        return True

    def _carry_out(self, probe: NextProbe) -> None:
        """Send the probe that the search asks for, or else do what must come first. The search is then asked again.

        A provisional plan first needs a server to report its limits. A scan sends the probes that follow too.
        """
        runner, point = self._runner, self._point(probe.value, probe.span)
        if runner.room and self._evidence().needs_boot(probe):
            runner.expect(self._servers_after(probe))
        if self.planned.provisional:
            if boot := runner.start_server(point.server, self._to_journal(probe), fresh=probe.fresh):
                self.planned = with_guesses(_plan_with_served_limit(self._job, self.planned, boot), runner.state)
                runner.record(self.planned)
        elif self._job.scenario.scan:
            self._scan_from(probe)
        elif self._may_be_plain(probe, point):
            plain_prompt.send(runner, point, self._to_journal(probe), fresh=probe.fresh)
        else:
            runner.send(point, self._to_journal(probe), fresh=probe.fresh)

    def _may_be_plain(self, probe: NextProbe, point: Point) -> bool:
        """Return True if a probe should be sent with a prompt of one repeated token, which a report can easily post.

        If that prompt passes, the real probe needs a new server. So this is done only where servers can be restarted.
        """
        sent = self._runner.state.searched(self._variant)
        return self.planned.problem.can_restart and plain_prompt.can_take_the_place_of(probe, point, sent)

    def _scan_from(self, first: NextProbe) -> None:
        """Send one probe of a scan and those that follow it, without asking the search in between.

        It stops at the first that neither passes nor is a rejected value. A witness, which checks that the server has
        survived the probe before it, is skipped after a rejection.
        """
        following = scan.following(self._evidence(), first)
        last = self._send(first)
        for probe in following:
            is_rejected = last.outcome.status == Status.REJECTED and last.probe.purpose != Purpose.WITNESS
            if last.outcome.status != Status.PASS and not is_rejected:
                return
            if not (is_rejected and probe.purpose == Purpose.WITNESS):  # only a pass needs a witness
                last = self._send(probe)

    def _servers_after(self, probe: NextProbe) -> list[Server]:
        """Return the servers that may be wanted after the one for this probe, so that they can boot as spares.

        They may include the first servers of the next variant.
        """
        planned, next_plan = self.planned, self._next_plan
        servers = []
        for spare in ahead(self._evidence(), probe, self._runner.room, next_plan.problem if next_plan else None):
            its_plan = next_plan if next_plan and spare.is_for_next_search else planned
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
        return self._runner.send(self._point(probe.value, probe.span), self._to_journal(probe), fresh=probe.fresh)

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


def _plan_with_served_limit(job: Job, planned: events.Planned, boot: BootRecord) -> events.Planned:
    """Plan the search again, with the settings that a live server has reported."""
    scenario, limit = job.scenario, boot.resolved.get("max_model_len", 0)
    if not limit and any(map(lengths.is_relative, scenario.ladder[scenario.axis or ""])):
        raise UntestableError("the value `max` needs the server to report its max_model_len, and it does not")
    return plan(job, planned.variant, boot.resolved, added=planned.added)
