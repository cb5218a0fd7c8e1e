"""Decides which probe caused each failure.

Usually it is the probe that failed. But a request can be answered in full and still leave the engine dead or stuck,
and then the failure shows in the next probe on that boot. So a probe that got no token at all, straight after a pass on
the same boot, may only have found the server dead. Two rules move the blame to that pass:

1. The probe is a witness: a value that is known to pass, sent only to check on the server. The pass before it is to
   blame, unless the witness's value has also failed by itself somewhere.
2. The probe repeats the value before it. The first of the two is to blame, unless that value is known to leave a
   server working, or is known to kill one without being answered first.

In every other case the probe keeps the blame.
"""

from collections.abc import Sequence
from itertools import pairwise

from harness.search.model import Failed, Observation, Problem, Purpose, Score


class Timeline:
    """The observations in the order of each boot. Boots may overlap, so neighbours in the list may be unrelated."""

    def __init__(self, problem: Problem, observations: Sequence[Observation]) -> None:
        self.problem, self.observations = problem, observations
        self.after: dict[int, int] = {}  # the index of the next observation on the same boot
        self.pass_before: dict[int, int] = {}  # the index of the one before on the same boot, if that passed
        self.standing: set[int] = set()  # the passes after which the server served something more
        boots: dict[int, list[int]] = {}
        for index, seen in enumerate(observations):
            boots.setdefault(seen.boot, []).append(index)
        for indexes in boots.values():
            passes = {index for index in indexes if observations[index].outcome == Score.PASS}
            self.after.update(pairwise(indexes))
            self.pass_before.update((later, index) for index, later in pairwise(indexes) if index in passes)
            last_served = max((i for i in indexes if i in passes or observations[i].served), default=0)
            # Where requests are counted, a witness would be one more, so every pass stands without one.
            self.standing |= {index for index in passes if index < last_served or problem.accumulates}

    def repeats_a_pass(self, index: int) -> bool:
        """Return True if the probe before this one, on its boot, passed and had the same value."""
        if index not in self.pass_before:
            return False
        seen, before = self.observations[index], self.observations[self.pass_before[index]]
        return (before.value, before.span) == (seen.value, seen.span)


def blame(timeline: Timeline) -> list[Failed]:
    """Return each failure with the probe that caused it. Sweeps, and boots that no value chose, are left out."""
    seen = timeline.observations
    chose_boot = timeline.problem.needs_boot
    failed = [i for i, each in enumerate(seen) if each.outcome == Score.FAIL and (chose_boot or not each.at_boot)]
    fails_by_itself = {seen[i].value for i in failed if not _is_silent_witness(timeline, i) and not seen[i].span}
    leaves_it_working = {seen[i].value for i in timeline.standing}
    kills_unanswered = {seen[i].value for i in failed if _killed_unanswered(timeline, i)}

    def is_late(index: int) -> bool:
        if _is_silent_witness(timeline, index):
            return seen[index].value not in fails_by_itself
        repeated = _got_nothing(seen[index]) and timeline.repeats_a_pass(index)
        return repeated and seen[index].value not in leaves_it_working | kills_unanswered

    causes = {index: seen[timeline.pass_before[index] if is_late(index) else index] for index in failed}
    return [
        Failed(cause.value, index, seen[index].signature, cause.fresh, cause.seed, late=cause is not seen[index])
        for index, cause in causes.items()
        if not cause.span
    ]


def _got_nothing(seen: Observation) -> bool:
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
