"""Tries a known failure again with other settings. Diagnosing, reducing and verifying are built on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from harness.base.terms import Symptom
from harness.commands.shared import sequences
from harness.journal.state import EndedProbe, counts_of
from harness.logs.bug import Bug
from harness.records.followups import Effect, Retest
from harness.records.outcome import Status
from harness.records.result import Case, SavedProbe
from harness.runner.runner import Runner
from harness.scenario import axes
from harness.scenario.schema import Point, Scenario, Server
from harness.search.chance import MOST_BOOTS

Changes = Mapping[str, Any]  # settings, named as for --set


@dataclass
class Retester:
    """Sends the probes of a saved case again, and compares what happens with the case's failure."""

    _runner: Runner
    scenario: Scenario
    case: Case
    explores: bool = False  # it takes a shortcut where there is one, so a stock boot must confirm what it finds
    _points: dict[str, Point] = field(default_factory=dict)  # each is asked for often, and is slow to validate

    def with_case(self, **fields: Any) -> "Retester":
        """Return a retester whose case has other values in these fields."""
        return Retester(self._runner, self.scenario, self.case.model_copy(update=fields), self.explores)

    def has_shortcut(self, point: Point) -> bool:
        """Return True if a failure need not cost a boot: the server lives through it, or can be changed to."""
        case = self.case
        if case.needs_fresh or self.scenario.fresh:
            return False
        return case.failure.spares_server or (case.failure.is_recoverable and self._runner.can_recover(point))

    def point(self, saved: SavedProbe, changes: Changes) -> Point:
        """Return the point (the server and the traffic) of a saved probe, with `changes` to its settings.

        Lengths such as `max-1` are worked out with the max_model_len that the probe's server had.
        """
        scenario = self.scenario
        settings = axes.variants(scenario)[self.case.variant] | self.case.added | saved.settings(scenario.axis)
        key = repr((settings, changes))
        if key not in self._points:
            self._points[key] = axes.point_at(axes.point_at(scenario, settings), changes)
        return self._points[key].fitted(saved.max_model_len)

    def retest(
        self,
        label: str,
        changes: Changes,
        boots: int | None = None,
        *,
        fresh: bool = True,
        round: int = 0,
        then: Sequence[Server] = (),
        should_fail: bool = False,
        linger: float = 0,
    ) -> Retest:
        """Send the case's failing probe with `changes` to its settings, and return what happened.

        It is sent until it does not pass, or has been served so often and on so many boots that this is not luck. With
        fewer `boots` than the case calls for, `served` is only a guess.
        `fresh` asks for a new server at the start. A retest that is in the journal is sent again only under another
        `round`. `then` are servers that may be wanted afterwards, so that spares can boot. With `should_fail`, no spare
        boots for this retest's own later boots. Each server must still be alive `linger` seconds after its passes.
        """
        work = partial(self._retest, label, changes, boots or self.case.boots, fresh, round, then, should_fail, linger)
        return self._runner.settled(work) if self.case.failure.needs_control else work()

    def _retest(
        self,
        label: str,
        changes: Changes,
        boots: int,
        fresh: bool,
        round: int,
        then: Sequence[Server],
        should_fail: bool,
        linger: float,
    ) -> Retest:
        case, served = self.case, 0
        probes = [*case.history, *[case.failing] * case.trials, *self._witnesses(linger)]
        server = self.point(case.failing, changes).server
        for number in range(boots):
            boots_to_come = 0 if should_fail else boots - number - 1
            self._runner.expect([*[server] * boots_to_come, *then])
            needs_fresh = fresh or case.needs_fresh or number > 0
            # Each boot of each round has its own `repetition`, or the journal would answer for it.
            ended = self.send(label, probes, changes, fresh=needs_fresh, repetition=round * MOST_BOOTS + number)
            if ended[-1].outcome.status != Status.PASS:
                passes = max(len(ended) - len(case.history) - 1, 0)  # after the history, and before the last probe
                return self.judge(ended, served + passes, number + 1)
            served += case.trials
        result = self.judge(ended, served, boots)
        if result.effect == Effect.SERVED and not case.conclusive:
            detail = f"it was served {served} times, but the failure is too rare to tell whether that is luck"
            return result.model_copy(update={"effect": Effect.UNTESTED, "detail": detail})
        return result

    def _witnesses(self, linger: float) -> list[SavedProbe]:
        """Return the probes to send after a server's passes, to catch an error that shows up late.

        Each is the failing probe after a wait. They cover as many seconds and requests as this failure has been seen to
        lag by, and the first waits at least `linger` seconds.
        """
        case = self.case
        if case.accumulates:  # the amount of traffic is what matters, and they would add to it
            return []
        waits = [max(case.lag.seconds, linger)] + [case.lag.seconds] * (case.lag.requests - 1)
        return [case.failing.model_copy(update={"idle": seconds}) for seconds in waits]

    def send(
        self, label: str, probes: Sequence[SavedProbe], changes: Changes, *, fresh: bool, repetition: int = 0
    ) -> list[EndedProbe]:
        """Send saved probes to one server with changed settings, up to the first that does not pass.

        If it explores, and that puts the server's recovery in doubt, they are sent again to a stock server.
        """
        points = [(saved, self.point(saved, changes)) for saved in probes]
        runner, (_, point) = self._runner, points[-1]
        sequence = sequences.ProbeSequence(label, self.case.variant, points, fresh, repetition)
        if self.explores and self.has_shortcut(point):
            recovers = self.case.failure.fatal or runner.has_recovering_server
            ended = sequences.send(runner, replace(sequence, explores=True, recovers=recovers))
            if not ended[-1].puts_recovery_in_doubt:
                return ended
        return sequences.send(runner, sequence)

    def judge(self, ended: Sequence[EndedProbe], served: int, boots: int = 1) -> Retest:
        """Return what a sequence of probes showed, by comparing how its last probe ended with the case's failure.

        It is the same failure, another failure, refused, untested or served. A server that dies at boot leaves a
        request untested, unless the case is itself a failure at boot. So does a sanitizer whose check, which found the
        failure, now sees nothing. `served` and `boots` are only copied into the result.
        """
        last = ended[-1]
        failure, detail = last.failure, last.outcome.detail
        likeness = failure and Bug(self.case.failure).likeness(failure)
        if failure and Bug(self.case.failure).may_be(failure):
            effect = Effect.SAME_FAILURE
        elif failure and (failure.symptom != Symptom.BOOT or self.case.at_boot):
            effect = Effect.OTHER_FAILURE
        elif failure:
            effect, detail = Effect.UNTESTED, f"the server died at boot: {failure.message}"
        elif last.outcome.status != Status.PASS:
            effect = Effect.REFUSED if last.outcome.status == Status.REJECTED else Effect.UNTESTED
        elif newly_rejected := set(last.outcome.rejected) - set(self.case.tolerated):
            effect, detail = Effect.REFUSED, f"the server rejected {min(map(str, newly_rejected))} of the replay"
        elif (check := self.case.failure.check) and not (last.outcome.looked and last.outcome.looked.counts.get(check)):
            effect, detail = Effect.UNTESTED, f"only the sanitizer shows this fault, and it checked no {check}"
        else:
            effect = Effect.SERVED
        return Retest(
            effect=effect,
            served=served,
            boots=boots,
            failure=failure,
            likeness=likeness,
            refused_at_boot=last.outcome.refused,
            refusal=last.outcome.refusal,
            detail=detail,
            boot=last.boot,
            is_hint=last.probe.recovers,
            fresh=ended[0].fresh,
            counted=counts_of(ended),
        )
