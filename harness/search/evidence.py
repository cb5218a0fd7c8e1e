"""What the observations prove: which passes count, and which of the failures the search is about."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property

from harness.search.blame import Timeline, blame
from harness.search.model import MOST_WASTED, Failed, Observation, Problem, Purpose, Score

# A failure seen once and then not in this many tries is too rare to bisect: under 10%, at 95% confidence.
ONE_OFF_PASSES = 30


class Evidence:
    def __init__(self, problem: Problem, observations: Sequence[Observation], live: bool) -> None:
        """`live` says that the server of the last observation is still up."""
        self.problem = problem
        self.observations = observations
        self.last = observations[-1] if observations else None
        self.live = live and self.last is not None and not problem.accumulates
        self.timeline = timeline = Timeline(problem, observations)
        self.standing, self.all_failures = timeline.standing, blame(timeline)

        counted = set(self.standing)
        if self.unwitnessed:
            counted.add(len(observations) - 1)
        # A value that passed and then failed twice running has had two trials, not one.
        repeats = (f.index for f in self.all_failures if not f.late and timeline.repeats_a_pass(f.index))
        counted.update(timeline.pass_before[index] for index in repeats)
        self.passed = sorted(index for index in counted if not observations[index].span)

        self.signature = self._subject()
        self.failures = [f for f in self.all_failures if f.signature == self.signature]
        self.fails = Counter(f.value for f in self.failures)
        self.example = observations[self.failures[0].index] if self.failures else None
        # Whether a server comes up is tried once a boot, however many requests it then serves.
        self.per_boot = problem.accumulates or bool(self.example and self.example.at_boot and not self.example.certain)
        trials = {(observations[i].value, observations[i].boot if self.per_boot else i) for i in self.passed}
        self.passes = Counter(value for value, _ in trials)
        self.passing_values, self.failing_values = set(self.passes), set(self.fails)

    @property
    def unwitnessed(self) -> bool:
        """True if the last probe passed, and its server has yet to show that it survived."""
        last = self.last
        return bool(self.live and last and last.outcome == Score.PASS and last.purpose != Purpose.WITNESS)

    @property
    def wanted(self) -> bool:
        """True if the failure that the search is about is the one in `look_for`, or there is no `look_for`."""
        return bool(self.example and self.example.wanted)

    @cached_property
    def mixed(self) -> bool:
        """True if some value has both passed and failed."""
        return any(self.passes[value] for value in self.fails)

    @cached_property
    def doubtful_passes(self) -> int:
        """Passes that took the blame for the failure after them, although this fault can also kill outright."""
        late = sum(failure.late and self.timeline.repeats_a_pass(failure.index) for failure in self.failures)
        return late if any(not f.late and not self.observations[f.index].served for f in self.failures) else 0

    @cached_property
    def troubled(self) -> list[int]:
        """Values left unanswered by the host or the harness, and not because vLLM declined them."""
        return sorted({seen.value for seen in self.observations if seen.trouble} & self.blocked)

    @cached_property
    def anchor(self) -> int | None:
        """A value that is known to pass, to witness others with."""
        failing = {f.value for f in self.all_failures} | self.blocked
        known = (self.observations[i].value for i in sorted(self.standing))
        return next((value for value in known if value not in failing), None)

    @cached_property
    def blocked(self) -> set[int]:
        """Values that cannot answer: refused, rejected, or hidden by another failure."""
        wasted = Counter(f.value for f in self.all_failures if f.signature != self.signature)
        ruled_out = set(wasted)
        lost: Counter[int] = Counter()
        for index, seen in enumerate(self.observations):
            if seen.span or (seen.at_boot and not self.problem.needs_boot):
                continue
            if seen.outcome == Score.SKIP:
                ruled_out.add(seen.value)
                wasted[seen.value] += 1
            elif seen.outcome == Score.PASS and index not in self.standing and index in self.timeline.after:
                lost[seen.value] += self.observations[self.timeline.after[index]].outcome == Score.SKIP
        never = {value for value in ruled_out if not self.passes[value] and not self.fails[value]}
        return never | {value for value, count in (wasted + lost).items() if count >= MOST_WASTED}

    @cached_property
    def served(self) -> list[Observation]:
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

    def one_off(self, failures: Sequence[Failed]) -> bool:
        """Return True for a failure that was seen once, and then not in many tries of its value."""
        first = failures[0]
        since = sum(i > first.index and self.observations[i].value == first.value for i in self.passed)
        return len(failures) == 1 and since >= max(ONE_OFF_PASSES, self.problem.repeats)

    def _subject(self) -> str | None:
        """Return the signature of the failure that is looked for, else of the one next to the passing values."""
        groups: dict[str, list[Failed]] = defaultdict(list)
        for failure in self.all_failures:
            groups[failure.signature].append(failure)
        candidates = [group for group in groups.values() if not self.one_off(group)]
        candidates = [group for group in candidates if self.observations[group[0].index].wanted] or candidates
        if self.problem.versions:
            candidates = [group for group in candidates if not self.observations[group[0].index].at_boot] or candidates
        lowest_pass = min((self.observations[i].value for i in self.passed), default=self.problem.rungs[0])

        def distance(group: list[Failed]) -> tuple[tuple[bool, int], int]:
            return min((f.value < lowest_pass, abs(f.value - lowest_pass)) for f in group), -len(group)

        return min(candidates, key=distance)[0].signature if candidates else None
