"""The reducer: the best case so far, the one test of a step, and the order in which steps are tried.

A step stands if its case fails as the same bug, and its passing side still passes. Where neither the log nor a passing
side shows that it is the same bug, `sameness.py` has the cases that must. What a trial costs decides the
order. A change to the server costs a boot whether it stands or not, so `together` takes many at once, and halves them
only if the failure goes. A change to the traffic costs a boot only if it kills the server, so `smallest` and `fewest`
start from the smallest case and work upward, and the first failure is the answer.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from math import comb
from typing import Any, TypeVar

from harness.base.errors import UntestableError
from harness.base.terms import Likeness
from harness.base.text import show_value
from harness.commands.reduce import sameness
from harness.commands.reduce.candidate import Candidate, Step, Try
from harness.commands.shared.retest import Retester
from harness.logs.bug import Bug
from harness.records.failure import Failure, one_line
from harness.records.followups import Effect, Retest, Setting
from harness.runner.budget import Share, ShareUsedError
from harness.runner.runner import Runner
from harness.scenario import axes
from harness.scenario.schema import Point, Server
from harness.search.shrink import fewest_that_fail

_Item = TypeVar("_Item")
_LONGEST_LABEL = 110
_LEAST_BOOT_SECONDS = 60  # even where a server boots sooner, the budget is counted in boots
_MOST_FREE_TRIES = 130  # enough for each set of up to three out of nine options


def free_tries(trial_seconds: float, boot_seconds: float | None) -> int:
    """Return how many passing trials take as long as two boots, which is what halving would cost at least."""
    boot = max(boot_seconds or 0, _LEAST_BOOT_SECONDS)
    return min(int(2 * boot / max(trial_seconds, 0.01)), _MOST_FREE_TRIES)


@dataclass
class Reducer:
    _runner: Runner
    retester: Retester
    best: Candidate
    proven: bool = True  # the case has been seen to fail in this folder
    boots: int = 1  # on how many a change to the server is tried before it is given up
    free_tries: int = 0  # how many passing trials cost less than a boot
    adjust: Callable[[Candidate, Candidate], Candidate] = lambda best, candidate: candidate
    checks_between: int = 2  # the most sizes in between that are tried, at a boot each
    round: int = 0  # tells apart trials of the traffic that are repeated on another server
    tried: list[tuple[Candidate, Setting]] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self._always_fresh, self._next_fresh = self.retester.case.needs_fresh, False
        self._has_met_a_gap = False  # a smaller case failed, and one between it and the best was served
        self._failing_boots: set[int | None] = set()
        self._next: list[Server] = []  # the servers that may be wanted after the present step, on either outcome

    def run(self, passes: Iterable[Callable[["Reducer"], object]], share: Share) -> bool:
        """Run the passes in order. Return False if they needed more than this share of the budget."""
        try:
            with self._runner.budget.lend(share):
                for each in passes:
                    each(self)
        except ShareUsedError:
            return False
        return True

    def attempt(self, label: str, candidate: Candidate | None, boots: int | None = None) -> Retest:
        """Test one step, and keep its case if it stands. The effect is `same-failure` only then."""
        if candidate is None:
            return Retest(effect=Effect.UNTESTED, detail="the scenario is not valid without it")
        if candidate == self.best:
            return Retest(effect=Effect.SAME_FAILURE)
        candidate = self.adjust(self.best, candidate)
        found = self._test(label, candidate, boots)
        self.tried.append((candidate, Setting(name=label, **dict(found))))
        if found.effect == Effect.SAME_FAILURE:
            self.best, self.proven = candidate, True
        elif not self.proven:
            self._require_failure()
        return found

    def stands(self, label: str, candidate: Candidate | None) -> bool:
        """Test one step, and return True if it stands."""
        return self.attempt(label, candidate).effect == Effect.SAME_FAILURE

    def together(self, steps: Sequence[Step], *, boots_alone: int | None = None) -> dict[Step, Retest]:
        """Take all the steps at once if that stands, and otherwise each half. Return what became of each step.

        A step that is alone tries its milder ways too, on `boots_alone` boots.
        """
        candidate, labels = _all_of(steps, self.best)
        group = list(labels)
        if len(group) == 1:
            for label, changed in _ways(group[0], self.best):
                if (found := self.attempt(label, changed, boots_alone)).effect == Effect.SAME_FAILURE:
                    break
            return {group[0]: found}
        halves = group[: len(group) // 2], group[len(group) // 2 :]
        if self._runner.room:
            self._next = [_all_of(half, self.best)[0].point.server for half in halves]
        if (found := self.attempt(_joined(list(labels.values())), candidate)).effect == Effect.SAME_FAILURE:
            return dict.fromkeys(group, found)
        # If all of the first half stands, the second is the trial just made, and is not sent again.
        return {step: each for half in halves for step, each in self.together(half, boots_alone=boots_alone).items()}

    def smallest(self, tries: Iterable[Try]) -> None:
        """Keep the first of these cases that stands. They go from the smallest to the largest."""
        valid = [(label, candidate) for label, candidate in tries if candidate and candidate != self.best]
        self._has_met_a_gap = False
        for number, each in enumerate(valid):
            if self._always_fresh or number >= self.free_tries:
                bisect_left(valid[number:], True, key=lambda each: self.stands(*each))
                return
            if self.stands(*each) or self._has_met_a_gap:  # the next ones may have that other bug too, at a boot each
                return

    def fewest(self, items: Sequence[_Item], keeping: Callable[[Sequence[_Item]], Try]) -> Sequence[_Item]:
        """Keep the fewest items that the failure needs, and return them. `keeping` makes the case for some of them."""
        left = self.free_tries or 1
        for size in range(len(items)):
            if (left := left - comb(len(items), size)) < 0:
                break
            for kept in combinations(items, size):
                found = self.attempt(*keeping(kept))
                if found.effect == Effect.SAME_FAILURE:
                    return kept
                if self._always_fresh or (found.failure and found.failure.fatal):  # these tries are not free
                    return self._fewest_by_halves(items, keeping)
        else:
            return items
        return self._fewest_by_halves(items, keeping)

    def _fewest_by_halves(self, items: Sequence[_Item], keeping: Callable[[Sequence[_Item]], Try]) -> list[_Item]:
        kept = fewest_that_fail(range(len(items)), lambda some: self.stands(*keeping([items[n] for n in some])))
        return [items[n] for n in kept]

    def shows_failure(self) -> bool:
        """Return True if the server of the last trial can fail at all. If not, the next trial gets a new one."""
        if self.retester.case.boots == 1 or not self.tried or self.tried[-1][1].effect != Effect.SERVED:
            return True
        found = self._send("the case so far", self.best.point, fresh=False, boots=1)
        self._next_fresh, self.round = True, self.round + 1
        return found.effect == Effect.SAME_FAILURE

    def fails_again(self, candidate: Candidate, times: int, boots: int) -> bool:
        """Send a case to new servers, so many times to each. If it fails as the same bug, it is the best case."""
        retester = self.retester.with_case(trials=times)
        found = self._send("on a new server", candidate.point, fresh=True, boots=boots, retester=retester)
        self.best = candidate if found.effect == Effect.SAME_FAILURE else self.best
        return found.effect == Effect.SAME_FAILURE

    def also_fails(self, label: str, candidate: Candidate) -> bool:
        """Return True if other traffic fails as the same bug, without keeping it."""
        return self._send(label, candidate.point, fresh=self._always_fresh, boots=1).effect == Effect.SAME_FAILURE

    def failure_after(self, trials: int | None = None) -> Failure:
        """Return how the best case failed after so many trials. Its words may differ from those of the first."""
        stood = [each.failure for _, each in self.tried[:trials] if each.effect == Effect.SAME_FAILURE and each.failure]
        return stood[-1] if stood else self.retester.case.failure

    def steps(self) -> list[Setting]:
        """Return each trial so far, for the record. Of one that stood, the failure is known already."""
        stood = Effect.SAME_FAILURE
        return [each.model_copy(update={"failure": None}) if each.effect == stood else each for _, each in self.tried]

    def is_cured(self, found: Retest) -> bool:
        """Return True if a trial was served, and that was no luck of its boot."""
        enough = found.boots >= self.retester.case.boots or found.boot in self._failing_boots
        return found.effect == Effect.SERVED and enough

    def _test(self, label: str, candidate: Candidate, boots: int | None) -> Retest:
        """Send both sides of a case. The passing side goes first if they can share a boot, since it leaves it alive."""
        new_server, passing = candidate.point.server != self.best.point.server, candidate.passing
        fresh, self._next_fresh = self._always_fresh or self._next_fresh, False
        if passing and axes.needs_boot(candidate.axis):
            self._next = [passing.server, *self._next]
        if passing and not (self._always_fresh or axes.needs_boot(candidate.axis)):
            self._runner.expect(self._next)
            if objection := self._objection(label, candidate, passing, fresh=fresh):
                return objection
            passing, fresh = None, False
        if new_server and not candidate.passing and (milder := self._milder(candidate)):
            if objection := self._objection(label, candidate, milder, fresh=True):
                return objection
            found = self._send(label, candidate.point, fresh=self._always_fresh, boots=boots or self.boots)
        elif new_server:
            found = self._send(label, candidate.point, fresh=fresh or not candidate.passing, boots=boots or self.boots)
        else:
            found = self._send_traffic(label, candidate, fresh=fresh)
        if passing and found.effect == Effect.SAME_FAILURE:
            return self._objection(label, candidate, passing, fresh=True) or found
        is_in_doubt = found.effect == Effect.SAME_FAILURE and found.likeness != Likeness.SAME and not candidate.passing
        return (self._doubt(label, candidate, found) if is_in_doubt else None) or found

    def _doubt(self, label: str, candidate: Candidate, found: Retest) -> Retest | None:
        """Return why a failure that only looks the same cannot stand, or None if the values in between fail too."""
        other = found.model_copy(update={"effect": Effect.OTHER_FAILURE})
        if found.failure and Bug(self.retester.case.failure).has_changed_in(found.failure):
            return other
        for each in sameness.between(self.best, candidate)[: self.checks_between]:
            if not self.also_fails(f"{label}, a size in between", each):
                self._has_met_a_gap = True
                return other.model_copy(update={"failure": None, "detail": "a size in between does not fail so"})
        return None

    def _milder(self, candidate: Candidate) -> Point | None:
        """Return traffic that a changed server must still serve, where the log cannot tell this bug from another."""
        case = self.retester.case
        if case.at_boot or Bug(case.failure).is_recognisable or not self._served_at_first:
            return None
        return self._served_at_first.model_copy(update={"server": candidate.point.server})

    @cached_property
    def _served_at_first(self) -> Point | None:
        """The most of the milder traffic that the best server serves, when a step first changes it. It takes a boot."""
        served = None
        for number, point in enumerate(sameness.milder(self.best)):
            probes, changes = [self.retester.case.failing], self._changes(point)
            sent = self.retester.send("a milder request", probes, changes, fresh=number == 0)
            if self.retester.judge(sent, 0).effect != Effect.SERVED:
                break
            served = point
        return served

    def _send_traffic(self, label: str, candidate: Candidate, *, fresh: bool) -> Retest:
        """Send other traffic to the same server. If the failure may need many requests, earlier ones must not count."""
        if self.best.is_one_request:
            return self._send(label, candidate.point, fresh=fresh, boots=1)
        case = self.retester.case
        retester = self.retester.with_case(trials=case.trials if case.by_chance else 1, accumulates=True)
        found = self._send(label, candidate.point, fresh=fresh, boots=1, retester=retester)
        if found.effect == Effect.SAME_FAILURE and not found.fresh:
            found = self._send(label, candidate.point, fresh=True, boots=1, retester=retester)
            self._always_fresh = found.effect != Effect.SAME_FAILURE  # a used server only misleads
        return found

    def _send(self, label: str, point: Point, *, fresh: bool, boots: int, retester: Retester | None = None) -> Retest:
        # Other traffic may kill any number of servers like the best one.
        alike = self._runner.room if point.server == self.best.point.server else 0
        then, self._next = [*self._next, *[point.server] * alike], []
        retester, changes = retester or self.retester, self._changes(point)
        found = retester.retest(label, changes, boots, fresh=fresh, round=self.round, then=then)
        if found.effect == Effect.SAME_FAILURE:
            self._failing_boots.add(found.boot)
        return found

    def _objection(self, label: str, candidate: Candidate, passing: Point, *, fresh: bool) -> Retest | None:
        """Send a case's passing side. Return why the step cannot stand, or None if it is served."""
        retester, probes = self.retester, [self.retester.case.failing]
        sent = retester.send(
            f"{label}, passing side", probes, self._changes(passing), fresh=fresh, repetition=self.round
        )
        found = retester.judge(sent, 0)
        if found.effect == Effect.SAME_FAILURE:
            what = f"{candidate.axis} {show_value(candidate.passes_at)}" if candidate.axis else "a milder request"
            detail = f"{what}, which passed before, then fails too"
            return found.model_copy(update={"effect": Effect.OTHER_FAILURE, "failure": None, "detail": detail})
        return None if found.effect == Effect.SERVED else found

    def _changes(self, point: Point) -> dict[str, Any]:
        """Return the settings in which a point differs from the one that failed in the run."""
        old = self.retester.point(self.retester.case.failing, {}).model_dump(mode="json")
        blocks = point.model_dump(mode="json").items()
        return {f"{name}.{key}": it for name, block in blocks for key, it in block.items() if it != old[name][key]}

    def _require_failure(self) -> None:
        """End the work unless the case still fails as it did, since otherwise every step would seem to be needed."""
        found = self._send("the case as it was", self.best.point, fresh=True, boots=self.retester.case.boots)
        self.proven = found.effect == Effect.SAME_FAILURE
        if not self.proven:
            seen = one_line(found.failure) if found.failure else found.detail or "its request is served"
            raise UntestableError(f"the failure of the run does not come again here: {seen}")


def _all_of(steps: Sequence[Step], candidate: Candidate) -> tuple[Candidate, dict[Step, str]]:
    """Return a case with the boldest way of each step, and the label of each step that changed it."""
    labels = {}
    for step in steps:
        for label, changed in _ways(step, candidate)[:1]:
            candidate, labels[step] = changed, label
    return candidate, labels


def _ways(step: Step, candidate: Candidate) -> list[tuple[str, Candidate]]:
    """Return the ways of a step that are valid and change something."""
    return [(label, changed) for label, changed in step(candidate) if changed and changed != candidate]


def _joined(labels: list[str]) -> str:
    whole = ", ".join(labels)
    return whole if len(whole) <= _LONGEST_LABEL else f"{labels[0]} and {len(labels) - 1} more"
