"""Decides which probe caused each failure.

Usually it is the probe that failed. But a request can be answered in full and still leave the engine dead or stuck,
and then the failure shows in the next probe on that boot. So a probe that got no token at all, straight after a pass on
the same boot, may only have found the server dead. Two rules move the blame to that pass:

1. The probe is a witness: a value that is known to pass, sent only to check on the server. The pass before it is to
   blame, unless the witness's value has also failed by itself somewhere.
2. The probe repeats the value before it. The first of the two is to blame, unless that value is known to leave a
   server working, or this failure is known to kill one without an answer.

An error can also surface later: after a few requests, or after some seconds. Read by the two rules, such a fault looks
as if values both passed and failed. So where they seem to, the observations are read again with a longer *reach*. Each
failure is then blamed on the largest value within reach before it, and a pass stands only once it is out of reach. The
shortest reach under which every pass lies below every failure is adopted, for as long as that stays true.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from harness.records.problem import Problem, Purpose
from harness.search.model import Failed, Score, ScoredProbe

MOST_LAG = 4  # requests


@dataclass(frozen=True)
class Reach:
    """How long after a probe its failure may show: within so many more probes, or so many seconds."""

    probes: int = 1
    seconds: float = 0


NEXT_PROBE = Reach()


class Timeline:
    """The observations in the order of each boot. Boots may overlap, so neighbours in the list may be unrelated."""

    def __init__(self, problem: Problem, observations: Sequence[ScoredProbe], reach: Reach = NEXT_PROBE) -> None:
        self.problem, self.observations, self.reach = problem, observations, reach
        self.pass_before: dict[int, int] = {}  # the index of the one before on the same boot, if that passed
        self.standing: set[int] = set()  # the passes that their server outlived by the whole reach
        self.waiting: set[int] = set()  # the passes on the last boot that may yet come to stand
        self.boots: dict[int, list[int]] = {}
        for index, seen in enumerate(observations):
            self.boots.setdefault(seen.boot, []).append(index)
        for indexes in self.boots.values():
            passes = {index for index in indexes if observations[index].outcome == Score.PASS}
            self.pass_before.update((later, index) for index, later in pairwise(indexes) if index in passes)
            served = [i for i in indexes if i in passes or (observations[i].served and reach == NEXT_PROBE)]
            # Where requests are counted, a witness would be one more, so every pass stands without one.
            standing = passes if problem.accumulates else passes.difference(self._within_reach(served))
            self.standing |= standing
            if indexes[-1] == len(observations) - 1 and indexes[-1] in passes:
                self.waiting = {i for i in passes - standing if observations[i].purpose != Purpose.WITNESS}

    def repeats_a_pass(self, index: int) -> bool:
        """Return True if the probe before this one, on its boot, passed and had the same value."""
        if index not in self.pass_before:
            return False
        seen, before = self.observations[index], self.observations[self.pass_before[index]]
        return (before.value, before.span) == (seen.value, seen.span)

    def suspects(self, index: int) -> list[int]:
        """Return the earlier probes of a failure's boot that are within reach of it."""
        return self._within_reach([i for i in self.boots[self.observations[index].boot] if i < index])

    def _within_reach(self, indexes: list[int]) -> list[int]:
        """Return those of one boot's probes that the last of them has not left out of reach."""
        if not (self.reach.seconds and indexes):
            return indexes[-self.reach.probes :]
        since = self.observations[indexes[-1]].at - self.reach.seconds
        return [index for index in indexes if self.observations[index].at > since]


def blame(timeline: Timeline) -> list[Failed]:
    """Return each failure with the probe that caused it. Sweeps, and boots that no value chose, are left out."""
    seen = timeline.observations
    chose_boot = timeline.problem.needs_boot
    failed = [i for i, each in enumerate(seen) if each.outcome == Score.FAIL and (chose_boot or not each.at_boot)]
    causes = _next_probe_causes(timeline, failed) if timeline.reach == NEXT_PROBE else _late_causes(timeline, failed)
    return [
        Failed(seen[cause].value, index, seen[index].signature, seen[cause].fresh, seen[cause].seed, cause)
        for index, cause in causes.items()
        if not seen[cause].span
    ]


def late_reading(timeline: Timeline, failures: Sequence[Failed]) -> Timeline | None:
    """Return the timeline with the shortest longer reach under which these failures make one clean edge, if any."""
    problem, seen = timeline.problem, timeline.observations
    if any(seen[failure.index].fresh or not seen[failure.index].fatal for failure in failures):
        return None
    reaches = [Reach(lag) for lag in range(2, MOST_LAG + 1)]
    # On a server axis a witness is the value itself, so only a delay that is always the same tells this from chance.
    if problem.needs_boot and len({len(timeline.boots[seen[failure.index].boot]) for failure in failures}) > 1:
        reaches = []
    readings = (
        Timeline(problem, seen, reach) for reach in (*reaches, *([Reach(1, problem.linger)] if problem.linger else ()))
    )
    return next((reading for reading in readings if is_one_edge(reading, failures)), None)


def is_one_edge(reading: Timeline, failures: Sequence[Failed]) -> bool:
    """Return True if, with a longer reach, every failure has a cause above every pass that stands."""
    seen = reading.observations
    causes = [max((seen[i].value for i in reading.suspects(failure.index)), default=None) for failure in failures]
    highest_pass = max((seen[index].value for index in reading.standing if not seen[index].span), default=None)
    if highest_pass is None:  # then a count of requests may as well be a failure that needs earlier traffic
        return bool(reading.reach.seconds) and None not in causes
    return all(cause is not None and cause > highest_pass for cause in causes)


def _late_causes(timeline: Timeline, failed: list[int]) -> dict[int, int]:
    seen = timeline.observations
    return {index: max(timeline.suspects(index), key=lambda i: seen[i].value, default=index) for index in failed}


def _next_probe_causes(timeline: Timeline, failed: list[int]) -> dict[int, int]:
    seen = timeline.observations
    fails_by_itself = {seen[i].value for i in failed if not _is_silent_witness(timeline, i) and not seen[i].span}
    leaves_it_working = {seen[i].value for i in timeline.standing}
    kills_unanswered = {seen[i].signature for i in failed if _killed_unanswered(timeline, i)}

    def is_late(index: int) -> bool:
        if _is_silent_witness(timeline, index):
            return seen[index].value not in fails_by_itself
        repeated = _got_nothing(seen[index]) and timeline.repeats_a_pass(index)
        return repeated and seen[index].value not in leaves_it_working and seen[index].signature not in kills_unanswered

    return {index: timeline.pass_before[index] if is_late(index) else index for index in failed}


def _got_nothing(seen: ScoredProbe) -> bool:
    return seen.fatal and not seen.served


def _is_silent_witness(timeline: Timeline, index: int) -> bool:
    """Return True for a witness that got nothing, straight after a pass of another value."""
    seen = timeline.observations[index]
    after_another = index in timeline.pass_before and not timeline.repeats_a_pass(index)
    return seen.purpose == Purpose.WITNESS and _got_nothing(seen) and after_another


def _killed_unanswered(timeline: Timeline, index: int) -> bool:
    """Return True for a probe that got nothing from a server which was known to work: new, or just witnessed."""
    seen, before = timeline.observations, timeline.pass_before.get(index)
    if before is None or not _got_nothing(seen[index]):
        return _got_nothing(seen[index])
    witnessed = seen[before].purpose == Purpose.WITNESS and not timeline.repeats_a_pass(index)
    return witnessed and seen[index].purpose != Purpose.WITNESS
