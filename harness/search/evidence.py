"""What the observations prove: which passes count, and which of the failures the search is about."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property

from harness.records.problem import Problem, Purpose
from harness.search.blame import Timeline, blame, late_reading
from harness.search.model import MOST_WASTED, Failed, Score, ScoredProbe

# A failure seen once and then not in this many tries is too rare to bisect: under 10%, at 95% confidence.
ONE_OFF_PASSES = 30
ONE_OFF_BOOTS = 3


class Evidence:
    def __init__(self, problem: Problem, observations: Sequence[ScoredProbe], live: bool) -> None:
        """`live` says that the server of the last observation is still up."""
        self.problem, self.observations = problem, observations
        self.last = observations[-1] if observations else None
        self.live = live and self.last is not None and not problem.accumulates
        self._read(timeline := Timeline(problem, observations))
        if self.mixed and (later := late_reading(timeline, self.failures)):
            self._read(later)

    def _read(self, timeline: Timeline) -> None:
        """Count the passes and failures, with each failure blamed as this timeline says."""
        observations, self.timeline, self.all_failures = self.observations, timeline, blame(timeline)
        counted = timeline.standing | (timeline.waiting if self.live else set())
        # A pass also counts if the failure after it is blamed on the probe that failed.
        own = (failure.index for failure in self.all_failures if not failure.late)
        counted.update(timeline.pass_before[index] for index in own if index in timeline.pass_before)
        self.passed = sorted(index for index in counted if not observations[index].span)
        self.passes_by_value: dict[int, list[ScoredProbe]] = {}
        for index in self.passed:
            self.passes_by_value.setdefault(observations[index].value, []).append(observations[index])
        self.signature = self._subject()
        self.failures = [f for f in self.all_failures if f.signature == self.signature]
        self.example = observations[self.failures[0].index] if self.failures else None
        # Whether a server comes up is tried once a boot, however many requests it then serves.
        self.per_boot = self.problem.accumulates or bool(self.example and self.example.at_boot and not self.certain)
        self.fails = Counter(f.value for f in self.failures)
        self.passes = Counter(
            {v: self.boots_passed(v) if self.per_boot else len(seen) for v, seen in self.passes_by_value.items()}
        )
        self.passing_values, self.failing_values = set(self.passes), set(self.fails)
        self.mixed = bool(self.passing_values & self.failing_values)  # some value has both passed and failed

    @property
    def wanted(self) -> bool:
        """True if the failure that the search is about is the one in `look_for`, or there is no `look_for`."""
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
    def kills_at_once(self) -> bool:
        """True if the failure has been seen to come in the probe that caused it, and never later."""
        return bool(self.failures) and not any(failure.late for failure in self.failures[:2])

    @cached_property
    def troubled(self) -> list[int]:
        """Values left unanswered by the host or the harness, and not because vLLM declined them."""
        return sorted({seen.value for seen in self.observations if seen.trouble} & self.blocked)

    @cached_property
    def absent(self) -> set[int]:
        """Values whose build does not exist. Finding that out costs neither an install nor a boot."""
        return {seen.value for seen in self.observations if seen.absent} & self.blocked

    @cached_property
    def anchor(self) -> int | None:
        """A value that is known to pass, to witness others with: the lowest rung that has, if there is one."""
        failures = Counter(f.value for f in self.all_failures)
        stood = dict.fromkeys(self.observations[i].value for i in sorted(self.timeline.standing))
        known = [value for value in stood if value not in self.blocked and 4 * failures[value] < self.passes[value]]
        return next((rung for rung in self.problem.rungs if rung in known), next(iter(known), None))

    @cached_property
    def blocked(self) -> set[int]:
        """Values that cannot answer: refused, rejected, or hidden by another failure that has come there twice."""
        others = Counter(f.value for f in self.all_failures if f.signature != self.signature)
        skipped: Counter[int] = Counter()
        unwitnessed: Counter[int] = Counter()
        for index, seen in enumerate(self.observations):
            if seen.span or (seen.at_boot and not self.problem.needs_boot):
                continue
            if seen.outcome == Score.SKIP:
                skipped[seen.value] += 1
                if (
                    before := self.timeline.pass_before.get(index)
                ) is not None and before not in self.timeline.standing:
                    unwitnessed[self.observations[before].value] += 1
        hidden = {value for value, count in others.items() if count >= 2 and count > self.passes[value]}
        if self.problem.versions:  # one that raises an exception at boot is broken, and is not started again
            failed = ((f, self.observations[f.index]) for f in self.all_failures if f.signature != self.signature)
            hidden |= {failure.value for failure, seen in failed if seen.at_boot and seen.steady}
        never = {value for value in (*skipped, *hidden) if not self.passes[value] and not self.fails[value]}
        wasted = skipped + unwitnessed + Counter({value: others[value] for value in hidden})
        return never | {value for value, count in wasted.items() if count >= MOST_WASTED}

    @cached_property
    def served(self) -> list[ScoredProbe]:
        """Every probe of the axis that was answered, whether or not its pass stands. They show what one costs."""
        return [seen for seen in self.observations if seen.outcome == Score.PASS and not seen.span]

    @cached_property
    def boot_seconds(self) -> float:
        """What the next boot should take. The first is often slower, since it compiles."""
        return next((seen.boot_seconds for seen in reversed(self.observations) if seen.boot_seconds), 0)

    def untried(self, value: int) -> bool:
        """Return True if a value has no answer yet and can still give one."""
        return not (self.passes[value] or self.fails[value] or value in self.blocked)

    def is_live_at(self, value: int) -> bool:
        """Return True if this value can be probed without a boot."""
        return bool(self.live and self.last and (self.last.value == value or not self.problem.needs_boot))

    def boots_passed(self, value: int) -> int:
        """Return on how many boots a value has passed."""
        return len({seen.boot for seen in self.passes_by_value.get(value, ())})

    def passed_fresh(self, value: int) -> bool:
        """Return True if a value has passed as the first request of a server."""
        return any(seen.fresh for seen in self.passes_by_value.get(value, ()))

    def passes_on_live_boot(self, value: int) -> int:
        """Return how often a value has passed on the server that is up."""
        boot = self.last.boot if self.live and self.last else None
        return sum(seen.boot == boot for seen in self.passes_by_value.get(value, ()))

    def tries(self, purpose: Purpose, value: int | None = None) -> int:
        """Return how many probes have been sent for a purpose, at one value or at any."""
        return sum(seen.purpose == purpose and value in (None, seen.value) for seen in self.observations)

    def _is_one_off(self, failures: Sequence[Failed]) -> bool:
        """Return True for a failure that was seen once, and then not in many tries of its value.

        For a failure at boot, or one that builds up, a try is a whole boot.
        """
        first, seen = failures[0], self.observations[failures[0].index]
        # A spare may be used after a server that started later, so the order of boots is not that of their numbers.
        earlier = {each.boot for each in self.observations[: first.index]} - {seen.boot}
        since = [each for each in self.passes_by_value.get(first.value, ()) if each.boot not in earlier]
        enough_boots = len({each.boot for each in since}) >= ONE_OFF_BOOTS or not self.problem.can_restart
        if len(failures) > 1 or seen.at_boot or self.problem.accumulates:
            return len(failures) == 1 and enough_boots
        return len(since) >= max(ONE_OFF_PASSES, self.problem.repeats) and (enough_boots or seen.steady)

    def _subject(self) -> str | None:
        """Return the signature of the failure that the search is about.

        It is the one in `look_for`. Without that, it is one that is firm, and so no noise: it has come twice, at values
        that have never passed and do not lie among passes. A failed boot counts once it has come twice at one
        value. Of the rest, it is the one nearest to the passing values.
        """
        groups: dict[str, list[Failed]] = defaultdict(list)
        for failure in self.all_failures:
            groups[failure.signature].append(failure)
        passing = self.passes_by_value.keys() or {self.problem.rungs[0]}
        lowest_pass, highest_pass = min(passing), max(passing)

        def rank(group: list[Failed]) -> tuple[object, ...]:
            seen, counts = self.observations[group[0].index], Counter(failure.value for failure in group)
            alone = {value for value, count in counts.items() if count == 1 and lowest_pass < value < highest_pass}
            firm = sum(counts[value] for value in counts.keys() - alone - self.passes_by_value.keys())
            repeated = any(count > 1 and value not in self.passes_by_value for value, count in counts.items())
            doubtful_boot = seen.at_boot and (self.problem.versions or not repeated)
            distance = min((value < lowest_pass, abs(value - lowest_pass)) for value in counts)
            return not seen.wanted, doubtful_boot, -min(firm, 2), distance, -len(group)

        candidates = [group for group in groups.values() if not self._is_one_off(group)]
        return min(candidates, key=rank)[0].signature if candidates else None
