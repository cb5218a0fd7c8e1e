"""Decides which probe caused each failure.

Usually it is the probe that failed. But a request can be answered in full and still leave the engine dead or stuck,
and then the failure shows in the next probe on that boot. So a probe that got no token at all, straight after a pass on
the same boot, may only have found the server dead. Two rules move the blame to that pass:

1. The probe is a witness: a value that is known to pass, sent only to check on the server. The pass before it is to
   blame, unless the witness's value has also failed by itself somewhere.
2. The probe repeats the value before it. The first of the two is to blame, unless that value is known to leave a
   server working, or this failure is known to kill one without an answer.

An error can also surface later: after a few requests, or after some seconds. Read by the two rules, such a fault looks
as if values both passed and failed. So where they seem to, the probes are read again with a longer *reach*. Each
failure is then blamed on the largest value within reach before it, and a pass stands only once it is out of reach. The
shortest reach under which every pass lies below every failure is adopted, for as long as that stays true.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from harness.records.problem import Purpose
from harness.search.axes.axis import Axis
from harness.search.probes import Score, ScoredProbe

MOST_LAG = 4  # requests


@dataclass(frozen=True)
class Failed:
    """A failure, put down to the probe that caused it. The value, the freshness and the seed are that probe's."""

    value: int
    index: int  # of the probe that shows the failure
    signature: str
    fresh: bool
    seed: int
    cause: int  # the index of the probe that is blamed

    @property
    def late(self) -> bool:
        """True if the blamed probe was answered, and the failure showed only afterwards."""
        return self.cause != self.index


@dataclass(frozen=True)
class Reach:
    """How long after a probe its failure may show: within so many more probes, or so many seconds."""

    probes: int = 1
    seconds: float = 0


NEXT_PROBE = Reach()


class Timeline:
    """The probes in the order of each boot. Boots may overlap, so neighbours in the list may be unrelated."""

    def __init__(self, axis: Axis, probes: Sequence[ScoredProbe], reach: Reach = NEXT_PROBE) -> None:
        """Group the probes by boot, and work out which passes can be trusted.

        `reach` is how long after a probe its failure may still show. Probes are named by their index in `probes`.
        """
        self.axis, self.probes, self.reach = axis, probes, reach
        self.pass_before: dict[int, int] = {}  # the index of the one before on the same boot, if that passed
        self.standing: set[int] = set()  # the passes that their server outlived by the whole reach
        self.waiting: set[int] = set()  # the passes on the last boot that may yet come to stand
        self.boots: dict[int, list[int]] = {}
        for index, probe in enumerate(probes):
            self.boots.setdefault(probe.boot, []).append(index)
        for indexes in self.boots.values():
            self._add_boot(indexes)

    def _add_boot(self, indexes: list[int]) -> None:
        """Sort the passes of one boot, given the indexes of its probes, into `standing` and `waiting`.

        A pass stands once the server has shown signs of life for the whole reach after it: the time in which its
        failure could still show. The more recent passes wait, if the search's last probe is a pass on this boot. A
        witness, which only checks on the server, does not wait.
        """
        passes = {index for index in indexes if self.probes[index].outcome == Score.PASS}
        self.pass_before.update((later, index) for index, later in pairwise(indexes) if index in passes)
        if self.axis.is_always_fresh:  # a witness would be more traffic, so every pass stands without one
            self.standing |= passes
            return
        # Where a failure shows by the next probe, one token of that probe is a sign of life, even if it then failed.
        tokens_are_enough = self.reach == NEXT_PROBE
        signs_of_life = [
            index for index in indexes if index in passes or (tokens_are_enough and self.probes[index].served)
        ]
        recent = passes.intersection(self._within_reach(signs_of_life))
        self.standing |= passes - recent
        if len(self.probes) - 1 in passes:
            self.waiting = {index for index in recent if self.probes[index].purpose != Purpose.WITNESS}

    def repeats_a_pass(self, index: int) -> bool:
        """Return True if the probe before this one, on its boot, passed and had the same value."""
        if index not in self.pass_before:
            return False
        probe, before = self.probes[index], self.probes[self.pass_before[index]]
        return (before.value, before.span) == (probe.value, probe.span)

    def suspects(self, index: int) -> list[int]:
        """Return the earlier probes of a failure's boot that are within reach of it."""
        return self._within_reach([i for i in self.boots[self.probes[index].boot] if i < index])

    def _within_reach(self, indexes: list[int]) -> list[int]:
        """Return the last few of one boot's probe indexes: those whose failure could still show after the last of them.

        `reach` says how far back that goes, in seconds if it has any, and otherwise in probes.
        """
        if not (self.reach.seconds and indexes):
            return indexes[-self.reach.probes :]
        since = self.probes[indexes[-1]].at - self.reach.seconds
        return [index for index in indexes if self.probes[index].at > since]


def blame(timeline: Timeline) -> list[Failed]:
    """Return each failure with the probe that caused it, which may be an earlier one than the probe that showed it.

    A failure that a sweep caused is left out, since a sweep (a probe with a `span`) covers many values. So is a failed
    boot, unless the value is part of the launch.
    """
    probes = timeline.probes
    failed = [index for index, probe in enumerate(probes) if probe.outcome == Score.FAIL]
    if not timeline.axis.sets_up_server:
        failed = [index for index in failed if not probes[index].at_boot]
    causes = _next_probe_causes(timeline, failed) if timeline.reach == NEXT_PROBE else _late_causes(timeline, failed)
    return [
        Failed(
            value=probes[cause].value,
            index=index,
            signature=probes[index].signature,
            fresh=probes[cause].fresh,
            seed=probes[cause].seed,
            cause=cause,
        )
        for index, cause in causes.items()
        if not probes[cause].span
    ]


def late_reading(timeline: Timeline, failures: Sequence[Failed]) -> Timeline | None:
    """Return the probes read again as if failures showed late, if that turns these failures into one clean edge.

    The reach, how late a failure may show, is tried at 2 probes and more, and then at the axis's `linger` seconds. The
    first that fits is taken. Return None if none does, or if some failure cannot be late: it was its server's first
    probe, or left the server alive.
    """
    axis, shown = timeline.axis, [timeline.probes[failure.index] for failure in failures]
    if any(probe.fresh or not probe.fatal for probe in shown):
        return None
    reaches = []
    # Where a server only ever gets one value, a late failure differs from chance only by always having the same delay.
    lifetimes = {len(timeline.boots[probe.boot]) for probe in shown}
    if len(lifetimes) == 1 or not axis.sets_up_server:
        reaches += [Reach(probes=lag) for lag in range(2, MOST_LAG + 1)]
    if axis.linger:
        reaches.append(Reach(seconds=axis.linger))
    readings = (Timeline(axis, timeline.probes, reach) for reach in reaches)
    return next((reading for reading in readings if is_one_edge(reading, failures)), None)


def is_one_edge(reading: Timeline, failures: Sequence[Failed]) -> bool:
    """Return True if failures that show late would explain all outcomes by one edge, above which values fail.

    `reading` says how late they may show. Each failure's cause is the largest value sent within that reach before it,
    and must lie above every pass that the server outlived.
    """
    probes = reading.probes
    causes = [max((probes[i].value for i in reading.suspects(failure.index)), default=None) for failure in failures]
    highest_pass = max((probes[index].value for index in reading.standing if not probes[index].span), default=None)
    if highest_pass is None:
        # Without a pass, a delay of some requests looks like a failure that needs earlier traffic. Only seconds count.
        return bool(reading.reach.seconds) and None not in causes
    return all(cause is not None and cause > highest_pass for cause in causes)


def _late_causes(timeline: Timeline, failed: list[int]) -> dict[int, int]:
    """Return, for the index of each failure, that of the largest value within reach before it."""
    probes = timeline.probes
    return {index: max(timeline.suspects(index), key=lambda i: probes[i].value, default=index) for index in failed}


def _next_probe_causes(timeline: Timeline, failed: list[int]) -> dict[int, int]:
    """Map the index of each failed probe to that of the probe to blame: itself, or the pass just before it.

    The pass is blamed if the failed probe got no token, and so may only have found the server dead, and either (1) it
    was a witness, a known good value, that never failed by itself, or (2) it repeated that pass's value, and nothing
    shows that the value leaves a server working or that this failure kills before any token.
    """
    probes = timeline.probes
    fails_by_itself = {probes[i].value for i in failed if not _is_silent_witness(timeline, i) and not probes[i].span}
    leaves_it_working = {probes[i].value for i in timeline.standing}
    kills_unanswered = {probes[i].signature for i in failed if _killed_unanswered(timeline, i)}

    def is_late(index: int) -> bool:
        """Return True if the pass before this failed probe killed the server, and this probe only found it dead.

        A witness's own value must never have failed by itself. A repeat's value must never have left a server working,
        and its failure must not be one that is known to kill before any token.
        """
        if _is_silent_witness(timeline, index):
            return probes[index].value not in fails_by_itself
        repeated = _got_nothing(probes[index]) and timeline.repeats_a_pass(index)
        return (
            repeated
            and probes[index].value not in leaves_it_working
            and probes[index].signature not in kills_unanswered
        )

    return {index: timeline.pass_before[index] if is_late(index) else index for index in failed}


def _got_nothing(probe: ScoredProbe) -> bool:
    """Return True if a failed probe got no token from a server that is now dead."""
    return probe.fatal and not probe.served


def _is_silent_witness(timeline: Timeline, index: int) -> bool:
    """Return True for a witness that got no token from a dead server, straight after a pass of another value.

    A witness is a probe of a value that is known to pass, sent only to check on the server.
    """
    probe = timeline.probes[index]
    after_another = index in timeline.pass_before and not timeline.repeats_a_pass(index)
    return probe.purpose == Purpose.WITNESS and _got_nothing(probe) and after_another


def _killed_unanswered(timeline: Timeline, index: int) -> bool:
    """Return True if this probe itself must have killed the server, before it got any token.

    That needs a server which was known to work: no pass came just before this probe, or that pass was a witness, a
    probe that only checks on the server.
    """
    probes, before = timeline.probes, timeline.pass_before.get(index)
    if not _got_nothing(probes[index]):
        return False
    if before is None:
        return True
    # A witness of the same value may itself be to blame. And a witness that fails may only have found the server dead.
    witnessed = probes[before].purpose == Purpose.WITNESS and not timeline.repeats_a_pass(index)
    return witnessed and probes[index].purpose != Purpose.WITNESS
