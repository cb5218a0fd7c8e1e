"""What the observations prove: which passes stand, who is to blame for each failure, and which failure
the search is about."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property

from harness.search.model import Failed, Observation, Problem, Purpose, Score

# A value that has given no usable answer this many times is left alone.
MOST_WASTED = 3
# A failure seen once and then not in this many tries is too rare to bisect: under 10%, at 95% confidence.
ONE_OFF_PASSES = 30


class Evidence:
    def __init__(self, problem: Problem, observations: Sequence[Observation], live: bool) -> None:
        """`live` says that the server of the last observation is still up."""
        self.problem = problem
        self.observations = observations
        self.last = observations[-1] if observations else None
        self.live = live and self.last is not None and not problem.accumulates
        self.standing = self._standing()
        self.all_failures = self._blame()

        counted = set(self.standing)
        if self.unwitnessed:
            counted.add(len(observations) - 1)
        # A value that passed and then failed twice running has had two trials, not one.
        counted.update(f.index - 1 for f in self.all_failures if not f.late and self._follows_itself(f.index))
        self.passed = sorted(index for index in counted if not observations[index].span)

        self.signature = self._subject()
        self.failures = [f for f in self.all_failures if f.signature == self.signature]
        self.fails = Counter(f.value for f in self.failures)
        self.example = observations[self.failures[0].index] if self.failures else None
        # Whether a server comes up is tried once a boot, however many requests it then serves.
        self.per_boot = problem.accumulates or bool(self.example and self.example.at_boot and not self.example.certain)
        trials = {(observations[i].value, observations[i].boot if self.per_boot else i) for i in self.passed}
        self.passes = Counter(value for value, _ in trials)

    @property
    def unwitnessed(self) -> bool:
        """The last probe passed, and its server has yet to show that it survived."""
        last = self.last
        return bool(self.live and last and last.outcome == Score.PASS and last.purpose != Purpose.WITNESS)

    @property
    def wanted(self) -> bool:
        return bool(self.example and self.example.wanted)

    @cached_property
    def mixed(self) -> bool:
        """Some value has both passed and failed."""
        return any(self.passes[value] for value in self.fails)

    @cached_property
    def doubtful_passes(self) -> int:
        """Passes that took the blame for the failure after them, although this fault can also kill outright."""
        late = sum(failure.late and self._follows_itself(failure.index) for failure in self.failures)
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
            elif seen.outcome == Score.PASS and index not in self.standing and not self._ends_boot(index):
                lost[seen.value] += self.observations[index + 1].outcome == Score.SKIP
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
        return not (self.passes[value] or self.fails[value] or value in self.blocked)

    def is_live_at(self, value: int) -> bool:
        """Whether this value can be probed without a boot."""
        return bool(self.live and self.last and (self.last.value == value or not self.problem.needs_boot))

    def one_off(self, failures: Sequence[Failed]) -> bool:
        first = failures[0]
        since = sum(i > first.index and self.observations[i].value == first.value for i in self.passed)
        return len(failures) == 1 and since >= max(ONE_OFF_PASSES, self.problem.repeats)

    def _ends_boot(self, index: int) -> bool:
        after = self.observations[index + 1 : index + 2]
        return not after or after[0].boot != self.observations[index].boot

    def _pass_before(self, index: int) -> Observation | None:
        if index and not self._ends_boot(index - 1) and self.observations[index - 1].outcome == Score.PASS:
            return self.observations[index - 1]
        return None

    def _follows_itself(self, index: int) -> bool:
        before = self._pass_before(index)
        seen = self.observations[index]
        return before is not None and (before.value, before.span) == (seen.value, seen.span)

    def _standing(self) -> set[int]:
        """A request can return 200 and leave the engine stuck, so a pass needs something served after it."""
        standing = set()
        serving: set[int] = set()
        for index in reversed(range(len(self.observations))):
            seen = self.observations[index]
            # Where requests are counted, a witness would be one more.
            if seen.outcome == Score.PASS and (seen.boot in serving or self.problem.accumulates):
                standing.add(index)
            if seen.outcome == Score.PASS or seen.served:
                serving.add(seen.boot)
        return standing

    def _blame(self) -> list[Failed]:
        failed = [
            (index, seen)
            for index, seen in enumerate(self.observations)
            if seen.outcome == Score.FAIL and (self.problem.needs_boot or not seen.at_boot)
        ]
        stood = {self.observations[index].value for index in self.standing}
        silent = {i for i, seen in failed if seen.fatal and not seen.served and self._pass_before(i)}
        witnessing = {
            i for i in silent if self.observations[i].purpose == Purpose.WITNESS and not self._follows_itself(i)
        }
        guilty = {seen.value for index, seen in failed if index not in witnessing and not seen.span}

        # A value that has killed a server outright does not also do so by being answered first.
        doubted = {i for i in silent if i in witnessing or self.observations[i - 1].purpose != Purpose.WITNESS}
        doubted |= {i for i in silent if self._follows_itself(i)}
        outright = {seen.value for index, seen in failed if seen.fatal and not seen.served and index not in doubted}

        failures = []
        for index, seen in failed:
            if index in witnessing:
                late = seen.value not in guilty
            else:
                late = index in silent and self._follows_itself(index) and seen.value not in stood | outright
            blamed = self.observations[index - late]
            if not blamed.span:
                failures.append(Failed(blamed.value, index, seen.signature, blamed.fresh, blamed.seed, late))
        return failures

    def _subject(self) -> str | None:
        """The failure that is looked for, else the one that borders the passing values."""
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
