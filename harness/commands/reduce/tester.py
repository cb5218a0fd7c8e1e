"""Tests whether a smaller case can take the place of the best one so far, and decides on which boots to do that.

A case stands if it fails as the same bug, and its passing side still passes. Where neither the log nor a passing side
shows that it is the same bug, `sameness.py` has further cases that must.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import islice
from typing import Any

from harness.base.errors import UntestableError
from harness.base.terms import Likeness
from harness.base.text import show_value
from harness.commands.reduce import sameness
from harness.commands.reduce.candidate import Candidate
from harness.commands.shared.retest import Retester
from harness.logs.bug import Bug
from harness.logs.describe import one_line
from harness.records.failure import Failure
from harness.records.followups import Effect, Retest, Setting
from harness.runner.runner import Runner
from harness.scenario import axes
from harness.scenario.schema import Point, Server

GAP = "a size in between does not fail so"


class Tester:
    """Holds the best case so far, and every case that has been tried."""

    def __init__(
        self,
        runner: Runner,
        retester: Retester,
        first: Candidate,
        *,
        proven: bool = True,
        boots: int = 1,
        boots_alone: int | None = None,
        checks_between: int = 2,
        adjust: Callable[[Candidate, Candidate], Candidate] | None = None,
    ) -> None:
        """Begin with the case `first`, which is `proven` if it has been seen to fail in this run's folder.

        A change to the server is given up once it has been served on `boots` boots, or on `boots_alone` if it is a
        single step. `checks_between` is the most sizes between two cases that are tried, at a boot each.
        `adjust(best, candidate)` may correct each case before it is tested.
        """
        self.best = first
        self.failure = retester.case.failure  # the one that each case must show
        self.tried: list[tuple[Candidate, Setting]] = []
        self.needs_fresh = retester.case.needs_fresh  # so even a case that is served costs a boot
        self._runner, self._retester, self._proven = runner, retester, proven
        self._boots, self._boots_alone = boots, boots_alone or boots
        self._checks_between, self._adjust = checks_between, adjust
        self._round = 0  # tells apart the probes that are repeated on another server
        self._wants_new_server = False
        self._failing_boots: set[int | None] = set()
        self._expected: list[Server] = []  # the servers that may be wanted after the present case

    def test(self, label: str, candidate: Candidate | None, *, alone: bool = False) -> Retest:
        """Test a case, and make it the best if it stands. The effect is `same-failure` only then.

        `alone` says that it differs from the best case by a single step.
        """
        if candidate is None:
            return Retest(effect=Effect.UNTESTED, detail="the scenario is not valid without it")
        if candidate == self.best:
            return Retest(effect=Effect.SAME_FAILURE)
        if self._adjust:
            candidate = self._adjust(self.best, candidate)
        boots = self._boots_alone if alone else self._boots
        fresh = self.needs_fresh or self._wants_new_server
        self._wants_new_server = False
        if candidate.passing:
            found = self._test_both_sides(label, candidate, candidate.passing, boots, fresh=fresh)
        else:
            found = self._test_one_side(label, candidate, boots, fresh=fresh)
        self.tried.append((candidate, Setting(name=label, **dict(found))))
        if found.effect == Effect.SAME_FAILURE:
            self.best, self._proven = candidate, True
        elif not self._proven:
            self._require_failure()
        return found

    def expect(self, candidates: Iterable[Candidate]) -> None:
        """Say which cases may be tested after the next one, so that their servers can boot meanwhile."""
        self._expected = [each.point.server for each in islice(candidates, self._runner.room)]

    def last_server_can_fail(self) -> bool:
        """Return True unless the last case was served by a server that does not have the fault at all.

        That can be so only where the failure differs from boot to boot. If it had to be checked, the next case gets
        a new server.
        """
        last_was_served = bool(self.tried) and self.tried[-1][1].effect == Effect.SERVED
        if self._retester.case.boots == 1 or not last_was_served:
            return True
        found = self._send("the case so far", self.best.point, fresh=False)
        self._wants_new_server = True
        self._round += 1
        return found.effect == Effect.SAME_FAILURE

    def fails_again(self, candidate: Candidate, times: int, boots: int) -> bool:
        """Send a case to new servers, so many times to each. If it fails as the same bug, it is the best case."""
        retester = self._retester.with_case(trials=times)
        found = self._send("on a new server", candidate.point, fresh=True, boots=boots, retester=retester)
        if found.effect == Effect.SAME_FAILURE:
            self.best = candidate
        return found.effect == Effect.SAME_FAILURE

    def also_fails(self, label: str, candidate: Candidate) -> bool:
        """Return True if another case fails as the same bug. It does not become the best one."""
        return self._send(label, candidate.point, fresh=self.needs_fresh).effect == Effect.SAME_FAILURE

    def cures(self) -> list[tuple[Candidate, Setting]]:
        """Return the cases that were served on enough boots, or on one that has shown the fault."""
        served = [(candidate, found) for candidate, found in self.tried if found.effect == Effect.SERVED]
        enough = self._retester.case.boots
        return [(case, found) for case, found in served if found.boots >= enough or found.boot in self._failing_boots]

    def failure_after(self, tests: int | None = None) -> Failure:
        """Return how the best case failed after so many tests. Its words may differ from those of the first case."""
        for _, found in reversed(self.tried[:tests]):
            if found.effect == Effect.SAME_FAILURE and found.failure:
                return found.failure
        return self.failure

    def steps(self) -> list[Setting]:
        """Return each test so far, for the record. One that stood leaves out its failure, which is known already."""
        stood = Effect.SAME_FAILURE
        return [each.model_copy(update={"failure": None}) if each.effect == stood else each for _, each in self.tried]

    def _test_both_sides(self, label: str, candidate: Candidate, passing: Point, boots: int, *, fresh: bool) -> Retest:
        """Test a case that has a passing side. If they can share a boot, that goes first and leaves the server up."""
        if axes.needs_boot(candidate.axis):
            self._expected.insert(0, passing.server)
        elif not self.needs_fresh:
            self._runner.expect(self._expected)
            objection = self._objection(label, candidate, passing, fresh=fresh)
            return objection or self._send_failing_side(label, candidate, boots, fresh=False)
        found = self._send_failing_side(label, candidate, boots, fresh=fresh)
        if found.effect != Effect.SAME_FAILURE:
            return found
        return self._objection(label, candidate, passing, fresh=True) or found

    def _test_one_side(self, label: str, candidate: Candidate, boots: int, *, fresh: bool) -> Retest:
        """Test a case that has no passing side. Where the log cannot tell two bugs apart, milder cases must."""
        if candidate.point.server != self.best.point.server:
            fresh = True
            if milder := self._milder_request(candidate.point.server):
                if objection := self._objection(label, candidate, milder, fresh=True):
                    return objection
                fresh = self.needs_fresh  # the server that has just served it will do
        found = self._send_failing_side(label, candidate, boots, fresh=fresh)
        if found.effect == Effect.SAME_FAILURE and found.likeness != Likeness.SAME:
            return self._doubt(label, candidate, found) or found
        return found

    def _send_failing_side(self, label: str, candidate: Candidate, boots: int, *, fresh: bool) -> Retest:
        """Send the point of a case that should fail. Only a changed server is tried on several `boots`."""
        point, case = candidate.point, self._retester.case
        if point.server != self.best.point.server:
            return self._send(label, point, fresh=fresh, boots=boots)
        if self.best.is_one_request:
            return self._send(label, point, fresh=fresh)
        # The failure may need many requests. So it counts only on a server that has had no earlier ones.
        once = self._retester.with_case(trials=case.trials if case.by_chance else 1, accumulates=True)
        found = self._send(label, point, fresh=fresh, retester=once)
        if found.effect == Effect.SAME_FAILURE and not found.fresh:
            found = self._send(label, point, fresh=True, retester=once)
            self.needs_fresh = found.effect != Effect.SAME_FAILURE  # a used server only misleads
        return found

    def _objection(self, label: str, candidate: Candidate, passing: Point, *, fresh: bool) -> Retest | None:
        """Send a point that must be served if a case is to stand. Return what went wrong, or None if it is served."""
        found = self._send_once(f"{label}, passing side", passing, fresh=fresh, repetition=self._round)
        if found.effect == Effect.SAME_FAILURE:
            what = f"{candidate.axis} {show_value(candidate.passes_at)}" if candidate.axis else "a milder request"
            detail = f"{what}, which passed before, then fails too"
            return found.model_copy(update={"effect": Effect.OTHER_FAILURE, "failure": None, "detail": detail})
        return None if found.effect == Effect.SERVED else found

    def _doubt(self, label: str, candidate: Candidate, found: Retest) -> Retest | None:
        """Return why a failure that only looks the same cannot stand, or None if the sizes in between fail too."""
        other = found.model_copy(update={"effect": Effect.OTHER_FAILURE})
        if found.failure and Bug(self.failure).has_changed_in(found.failure):
            return other
        for each in sameness.between(self.best, candidate)[: self._checks_between]:
            if not self.also_fails(f"{label}, a size in between", each):
                return other.model_copy(update={"failure": None, "detail": GAP})
        return None

    def _milder_request(self, server: Server) -> Point | None:
        """Return traffic that a changed server must still serve, where the log cannot tell this bug from another."""
        if self._retester.case.at_boot or Bug(self.failure).is_recognisable or not self._served_at_first:
            return None
        return self._served_at_first.model_copy(update={"server": server})

    @cached_property
    def _served_at_first(self) -> Point | None:
        """The largest of some milder requests that the best server serves. It takes a boot, so it is sought once."""
        served = None
        for point in sameness.milder(self.best):
            if self._send_once("a milder request", point, fresh=served is None).effect != Effect.SERVED:
                break
            served = point
        return served

    def _require_failure(self) -> None:
        """End the work unless the case still fails as it did, since otherwise every step would seem to be needed."""
        found = self._send("the case as it was", self.best.point, fresh=True, boots=self._retester.case.boots)
        if found.effect != Effect.SAME_FAILURE:
            seen = one_line(found.failure) if found.failure else found.detail or "its request is served"
            raise UntestableError(f"the failure of the run does not come again here: {seen}")
        self._proven = True

    def _send(
        self, label: str, point: Point, *, fresh: bool, boots: int = 1, retester: Retester | None = None
    ) -> Retest:
        """Send a point until it fails, or has been served as often as the failure calls for on each of some boots."""
        then = self._expected
        self._expected = []
        if point.server == self.best.point.server:  # other traffic may kill any number of servers like this one
            then = then + [point.server] * self._runner.room
        retester = retester or self._retester
        found = retester.retest(label, self._changes(point), boots, fresh=fresh, round=self._round, then=then)
        if found.effect == Effect.SAME_FAILURE:
            self._failing_boots.add(found.boot)
        return found

    def _send_once(self, label: str, point: Point, *, fresh: bool, repetition: int = 0) -> Retest:
        retester, changes = self._retester, self._changes(point)
        ended = retester.send(label, [retester.case.failing], changes, fresh=fresh, repetition=repetition)
        return retester.judge(ended, served=0)

    def _changes(self, point: Point) -> dict[str, Any]:
        """Return the settings in which a point differs from the one that failed in the run."""
        old = self._retester.point(self._retester.case.failing, {}).model_dump(mode="json")
        changes: dict[str, Any] = {}
        for block, settings in point.model_dump(mode="json").items():
            changes |= {f"{block}.{key}": value for key, value in settings.items() if value != old[block][key]}
        return changes
