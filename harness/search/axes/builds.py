"""A list of builds, in order. Each needs an install and a boot. Some have no wheel, and some do not start."""

from collections.abc import Iterable, Sequence

from harness.records.problem import SPARE_BOOTS, Purpose
from harness.search.axes.axis import Axis, gaps_between
from harness.search.evidence.values import Edge, Stretch, Values
from harness.search.probes import NextProbe, ScoredProbe

_MOST_ABSENT = 100  # in a row at an end. Some variants have one wheel a day, and a day has about 64 commits
# A bisection over this many builds takes one boot's word for many passes, and any of those may have been immune.
_MANY_BUILDS, _BOOTS_AMONG_MANY = 8, 5


def spare_boots_for(builds: int) -> int:
    """Return the spare boots of a ladder over so many builds. Where boots differ, each halving takes about three."""
    return SPARE_BOOTS + 3 * builds.bit_length()


class BuildAxis(Axis):
    sets_up_server = True

    def boots_to_pass(self, failure: ScoredProbe) -> int:
        """Return on how many boots a build must pass to count as free of this failure.

        Among many builds, a failure that may vary from boot to boot needs more than on other axes.
        """
        may_vary = not (failure.certain or failure.steady)
        if may_vary and self.highest - self.lowest >= _MANY_BUILDS:
            return _BOOTS_AMONG_MANY
        return super().boots_to_pass(failure)

    def is_broken_by(self, failure: ScoredProbe) -> bool:
        """A build that raises an exception at boot is broken, and is not started again."""
        return failure.at_boot and failure.steady

    def doubts_failed_boot(self, *, repeated: bool) -> bool:
        """Any history has builds that never start, however often they are tried."""
        return True

    def rungs_to_try(self, values: Values, failure: ScoredProbe | None) -> Sequence[int]:
        """Return the builds to try, in order: the first and the last that start, and then every testable rung.

        Once the failure that is looked for has a passing build beside it, return only the two ends: bisection takes
        over.
        """
        usable = [rung for rung in self.rungs if rung not in values.blocked]
        # One that dies at boot is stepped over, until it is known that nothing else fails.
        dies_at_boot = values.failing if failure and failure.at_boot else set()
        starting = [rung for rung in usable if rung not in dies_at_boot]
        ends = [*starting[:1], *starting[-1:]]
        if failure and failure.wanted and values.edges:
            return ends
        return [*ends, *usable]

    def around_blocked_end(self, values: Values) -> NextProbe | None:
        """Return a probe that looks for the first or the last testable build, or None if none is needed.

        None is needed once one build has passed and another has failed. An end that has no wheel (is `absent`) gives
        way to the build next to it, since looking for a wheel costs nothing. An end that does not start is likely to be
        one of many, so the last build that does is found by bisection.
        """
        if values.edges:
            return None
        builds = range(self.lowest, self.highest + 1)
        for from_one_end in (builds[:_MOST_ABSENT], builds[::-1][:_MOST_ABSENT]):
            end = next((build for build in from_one_end if build not in values.absent), None)
            if end is not None and values.is_untried(end):
                return NextProbe(end, Purpose.RUNG)
        build = _middle_build(values, _gaps_to_broken_builds(values))
        return None if build is None else NextProbe(build, Purpose.BISECT)

    def value_between(self, values: Values, passes_at: int, fails_at: int, risk: float = 0.5) -> int | None:
        """Return the middle build between a passing and a failing one, or None if none is left.

        Builds without a wheel (`absent`) are left out. Unlike broken ones, they say nothing of the builds beside them.
        """
        if not values.absent:
            return super().value_between(values, passes_at, fails_at, risk)
        broken = [build for build in values.blocked_between(passes_at, fails_at) if build not in values.absent]
        return _middle_build(values, gaps_between(passes_at, broken, fails_at))

    def may_pass_beyond(self, edge: Edge) -> list[int]:
        """Both ends of the list have been tried already."""
        return []

    def surprising_stretches(self, values: Values) -> list[Stretch]:
        """Failures followed only by passes are a fix. Bisection and confirmation give those passes their boots."""
        return [] if len(values.stretches) == 2 else super().surprising_stretches(values)

    def direction_without_edge(self, values: Values) -> int:
        """Where later builds no longer start, the last one that fails is the one to report."""
        return 1 if values.first_blocked_beyond(1) is None else -1


def _gaps_to_broken_builds(values: Values) -> list[tuple[int, int]]:
    """Return the pairs of builds between which the last build that starts, on either side, is still to be found.

    Each pair is the outermost build that passed or failed, and the nearest beyond it that exists but did not start.
    """
    if not values.answered:
        broken = values.blocked - values.absent
        # Neither end starts. One in the middle shows whether any does.
        return [(min(broken), max(broken))] if len(broken) == 2 else []
    above = (max(values.answered), values.first_blocked_beyond(1))
    below = (min(values.answered), values.first_blocked_beyond(-1))
    return [(answered, broken) for answered, broken in (above, below) if broken is not None]


def _middle_build(values: Values, gaps: Iterable[tuple[int, int]]) -> int | None:
    """Return the middle one of the builds in the gap that has the most, without those known to be absent."""
    inside = ([build for build in range(min(gap) + 1, max(gap)) if build not in values.absent] for gap in gaps)
    builds = max(inside, key=len, default=[])
    return builds[len(builds) // 2] if builds else None
