"""Counts the passes and failures that are evidence. Every phase decides from this, and from nothing else."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from harness.records.problem import Problem, Purpose
from harness.search.axes.choose import axis_of
from harness.search.chance import MOST_PASSES
from harness.search.evidence.blame import Failed, Timeline, blame, late_reading
from harness.search.evidence.first import USED_PASSES, used_passes
from harness.search.evidence.subject import choose_subject
from harness.search.evidence.values import Values
from harness.search.goal import Goal, goal_of
from harness.search.probes import MOST_WASTED, NextProbe, Score, ScoredProbe

_PASSES_PER_STRAY = 4  # a value that witnesses others must have passed more than this often for each failure


def read_evidence(problem: Problem, probes: Sequence[ScoredProbe], live: bool) -> "Evidence":
    """Return what the probes of a search prove. `live` says that the server of the last one is still up."""
    goal, timeline = goal_of(problem), Timeline(axis_of(problem), probes)
    evidence = Evidence(goal, timeline, live)
    # Values that seem to both pass and fail may be one clean edge, whose failures show late.
    if evidence.values.mixed and (late := late_reading(timeline, evidence.failures)):
        return Evidence(goal, late, live)
    if evidence.values.mixed and _must_come_first(evidence):
        # The passes on used servers then say nothing, and each value costs a boot, so none is owed a try or a repeat.
        first_only = replace(problem, fresh=True, scan=False, every_rung=False, repeats=1)
        return Evidence(goal_of(first_only), Timeline(axis_of(first_only), probes), live, has_climbed=True)
    return evidence


def _must_come_first(evidence: "Evidence") -> bool:
    """Return True if the failing values have failed only as a server's first request, and kept passing after another.

    The rungs are tried first, since they cost no boot until then, and one may show the failure on a used server.
    """
    axis = evidence.axis
    can_tell = axis.shares_server and axis.can_restart and evidence.wanted
    return can_tell and evidence.is_disarmed and evidence.values.probed.issuperset(axis.rungs)


class Evidence:
    """The passes and failures of a search, with each failure blamed as one timeline says."""

    def __init__(self, goal: Goal, timeline: Timeline, live: bool, *, has_climbed: bool = False) -> None:
        """Blame each failure, count the passes, and choose the one failure (`signature`) that the search is about.

        `live` says that the server of the last probe is still up. `fails` counts that failure by value, and `example`
        is the first probe that showed it. `has_climbed` says that the rungs have had all the probes that they get.
        """
        self.goal, self.timeline, self.has_climbed = goal, timeline, has_climbed
        self.axis, self.probes = timeline.axis, timeline.probes
        self.last = self.probes[-1] if self.probes else None
        self.live = live and self.last is not None and not self.axis.is_always_fresh  # a server can take another probe

        self.all_failures = blame(timeline)
        self.all_passed = self._passes_that_stand()  # their indexes
        only_first = self.axis.counts_only_first
        self.passed = [index for index in self.all_passed if self.probes[index].fresh or not only_first]
        self.passes_by_value: dict[int, list[ScoredProbe]] = {}
        for index in self.passed:
            self.passes_by_value.setdefault(self.probes[index].value, []).append(self.probes[index])

        # From here on, a failure is one of the kind that the search is about.
        self.signature = choose_subject(timeline, self.all_failures, self.passes_by_value, goal.repeats)
        self.failures = [failure for failure in self.all_failures if failure.signature == self.signature]
        self.fails = Counter(failure.value for failure in self.failures)
        self.example = self.probes[self.failures[0].index] if self.failures else None

    def _passes_that_stand(self) -> list[int]:
        """Return the indexes of the passes that left their server working, or whose server is still up.

        A sweep, a probe with a `span`, covers many values and so is evidence for none.
        """
        timeline = self.timeline
        counted = set(timeline.standing)
        if self.live:
            counted |= timeline.waiting
        # A pass also counts if the failure after it is blamed on the probe that failed.
        failed_by_themselves = (failure.index for failure in self.all_failures if not failure.late)
        counted.update(timeline.pass_before[index] for index in failed_by_themselves if index in timeline.pass_before)
        return sorted(index for index in counted if not self.probes[index].span)

    # The failure that the search is about

    @property
    def wanted(self) -> bool:
        """True if there is a failure, and it is the one in `look_for` or there is no `look_for`."""
        return bool(self.example and self.example.wanted)

    @property
    def certain(self) -> bool:
        """True if the failure is a refusal, which does not happen by chance."""
        return bool(self.example and self.example.certain)

    @property
    def steady(self) -> bool:
        """True if the failure is of a kind that rarely differs from boot to boot."""
        return bool(self.example and self.example.steady)

    @property
    def fatal(self) -> bool:
        """True if the failure kills the server."""
        return bool(self.example and self.example.fatal)

    @property
    def kills_at_once(self) -> bool:
        """True if the first two failures came in the probe that caused them, and not later."""
        return bool(self.failures) and not any(failure.late for failure in self.failures[:2])

    @cached_property
    def used_passes(self) -> list[ScoredProbe] | None:
        """The passes of failing values on used servers. None unless each failure was its server's first request."""
        passes = (self.probes[index] for index in self.all_passed)
        return used_passes(self.failures, passes) if self.axis.shares_launch else None

    @property
    def is_disarmed(self) -> bool:
        """True if an earlier request has been seen to keep the failure from coming."""
        return len(self.used_passes or ()) >= USED_PASSES

    @cached_property
    def per_boot(self) -> bool:
        """True if a whole boot is one try. Whether a server comes up is tried once, however much it then serves."""
        fails_to_start = bool(self.example and self.example.at_boot and not self.certain)
        return fails_to_start or self.axis.is_always_fresh or self.axis.counts_only_first

    @property
    def boots_to_pass(self) -> int:
        """On how many boots a value must pass, where each value has a server of its own. There must be a failure."""
        assert self.example is not None
        return self.axis.boots_to_pass(self.example)

    # The values

    @cached_property
    def passes(self) -> Counter[int]:
        """How many tries each value has passed."""
        if self.per_boot:
            return Counter({value: self.boots_passed(value) for value in self.passes_by_value})
        return Counter({value: len(passes) for value, passes in self.passes_by_value.items()})

    @cached_property
    def values(self) -> Values:
        """The values that have been probed, by what came of it."""
        blocked = self._blocked()
        return Values(
            probed={probe.value for probe in self.probes},
            passing=set(self.passes),
            failing=set(self.fails),
            blocked=blocked,
            absent={probe.value for probe in self.probes if probe.absent} & blocked,
            troubled={probe.value for probe in self.probes if probe.trouble} & blocked,
        )

    def _blocked(self) -> set[int]:
        """Return the values that the search must step around, since they cannot be tested.

        A value is blocked if it was skipped, or hidden by another failure, and has never passed or failed. It is also
        blocked once too many of its tries were wasted in those ways, or by a pass that could not be checked.
        """
        skipped, unwitnessed = self._skips()
        hidden = self._hidden()
        never_answered = {value for value in skipped + hidden if not self.passes[value] and not self.fails[value]}
        wasted = skipped + unwitnessed + hidden
        return never_answered | {value for value, count in wasted.items() if count >= MOST_WASTED}

    def _skips(self) -> tuple[Counter[int], Counter[int]]:
        """Return two counts by value: of its probes that were skipped, and of its passes that could not be checked.

        A pass counts only once the server has served something after it, so it is lost if the next probe is skipped.
        Sweeps are left out, and so are failed boots, unless the value is part of the launch.
        """
        skipped: Counter[int] = Counter()
        unwitnessed: Counter[int] = Counter()
        for index, probe in enumerate(self.probes):
            is_unrelated_boot = probe.at_boot and not self.axis.sets_up_server
            if probe.outcome != Score.SKIP or probe.span or is_unrelated_boot:
                continue
            skipped[probe.value] += 1
            before = self.timeline.pass_before.get(index)
            if before is not None and before not in self.timeline.standing:
                unwitnessed[self.probes[before].value] += 1
        return skipped, unwitnessed

    def _hidden(self) -> Counter[int]:
        """Return the values at which a different failure hides the one that is searched for, with how often it came.

        It must have come at least twice, and more often than the value passed. Once is enough if it shows a broken
        build.
        """
        others = [failure for failure in self.all_failures if failure.signature != self.signature]
        counts = Counter(failure.value for failure in others)
        often = {value for value, count in counts.items() if count >= 2 and count > self.passes[value]}
        broken = {failure.value for failure in others if self.axis.is_broken_by(self.probes[failure.index])}
        return Counter({value: counts[value] for value in often | broken})

    @cached_property
    def anchor(self) -> int | None:
        """A value that is known to pass, to send when checking that a server still works. None if there is none yet.

        The server must have outlived a pass of it, and it must have passed far more often than it failed. The lowest
        such rung is preferred, and then the first such value.
        """
        failures = Counter(failure.value for failure in self.all_failures)
        outlived = dict.fromkeys(self.probes[index].value for index in sorted(self.timeline.standing))
        usable = (value for value in outlived if value not in self.values.blocked)
        safe = [value for value in usable if self.passes[value] > _PASSES_PER_STRAY * failures[value]]
        safe_rungs = [rung for rung in self.axis.rungs if rung in safe]
        return next(iter(safe_rungs or safe), None)

    def can_probe(self, value: int) -> bool:
        """Return True if a value lies within the rungs, can answer, and has not been repeated to the limit."""
        if not self.axis.lowest <= value <= self.axis.highest or value in self.values.blocked:
            return False
        return self.passes[value] < max(MOST_PASSES, self.goal.repeats)

    def boots_passed(self, value: int) -> int:
        """Return on how many boots a value has passed."""
        return len({probe.boot for probe in self.passes_by_value.get(value, ())})

    def passed_fresh(self, value: int) -> bool:
        """Return True if a value has passed as the first request of a server."""
        return any(probe.fresh for probe in self.passes_by_value.get(value, ()))

    def tries(self, purpose: Purpose, value: int | None = None) -> int:
        """Return how many probes have been sent for a purpose, at one value or at any."""
        return sum(probe.purpose == purpose and value in (None, probe.value) for probe in self.probes)

    # The servers

    @property
    def live_boot(self) -> int | None:
        """The number of the boot whose server can take another probe."""
        return self.last.boot if self.live and self.last else None

    @property
    def can_get_fresh_server(self) -> bool:
        """True unless a server is up that cannot be restarted."""
        return self.axis.can_restart or not self.live

    def boots_of(self, failures: Iterable[Failed]) -> set[int]:
        """Return the numbers of the boots that had these failures."""
        return {self.probes[failure.index].boot for failure in failures}

    def is_live_at(self, value: int) -> bool:
        """Return True if this value can be probed without a boot."""
        if not self.live or self.last is None:
            return False
        return self.axis.server_for(value) == self.axis.server_for(self.last.value)

    def needs_boot(self, probe: NextProbe) -> bool:
        """Return True if a probe cannot go to the server that is up."""
        return probe.fresh or not self.is_live_at(probe.value)

    def passes_on_live_boot(self, value: int) -> int:
        """Return how often a value has passed on the server that is up."""
        boot = self.live_boot
        return sum(probe.boot == boot for probe in self.passes_by_value.get(value, ()))

    @cached_property
    def served(self) -> list[ScoredProbe]:
        """Every probe of the axis that was answered, whether or not its pass stands. They show what one costs."""
        return [probe for probe in self.probes if probe.outcome == Score.PASS and not probe.span]

    @cached_property
    def boot_seconds(self) -> float:
        """What the next boot should take. The first is often slower, since it compiles."""
        return next((probe.boot_seconds for probe in reversed(self.probes) if probe.boot_seconds), 0)
