"""Chooses which failure a search is about, where it has met several."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from harness.search.evidence.blame import Failed, Timeline
from harness.search.probes import ScoredProbe

# A failure seen once and then not in this many tries is too rare to bisect: under 10%, at 95% confidence.
ONE_OFF_PASSES = 30
ONE_OFF_BOOTS = 3

Passes = Mapping[int, Sequence[ScoredProbe]]  # those that count, by value


class _Merit(NamedTuple):
    """Why a failure should be the subject, the weightiest reason first. More is better in each."""

    is_wanted: bool  # it is the one in `look_for`
    is_no_doubtful_boot: bool
    firmness: int  # failures that cannot be noise. Two are as good as more
    is_not_below_passes: bool
    nearness: int  # to the lowest passing value, as a negative distance
    failures: int


def choose_subject(timeline: Timeline, failures: Sequence[Failed], passes: Passes, repeats: int) -> str | None:
    """Return the signature of the failure to search for, or None if each was seen once and never again.

    `passes` are the passing probes by value, and `repeats` is how many passes the user asked of a value.
    """
    groups: dict[str, list[Failed]] = defaultdict(list)
    for failure in failures:
        groups[failure.signature].append(failure)
    candidates = [
        signature
        for signature, group in groups.items()
        if len(group) > 1 or not _never_came_again(timeline, group[0], passes, repeats)
    ]
    return max(candidates, key=lambda signature: _merit(timeline, groups[signature], passes), default=None)


def _never_came_again(timeline: Timeline, failure: Failed, passes: Passes, repeats: int) -> bool:
    """Return True if a failure that was seen once is too rare to bisect, since its value has passed so often since.

    That takes many passes, on several boots unless the failure is `steady` or the server cannot be restarted. Where
    each try is a whole boot, only the boots are counted.
    """
    axis, shown = timeline.axis, timeline.probes[failure.index]
    # A spare may be used after a server that started later, so the order of boots is not that of their numbers.
    earlier_boots = {probe.boot for probe in timeline.probes[: failure.index]} - {shown.boot}
    passes_since = [probe for probe in passes.get(failure.value, ()) if probe.boot not in earlier_boots]
    enough_boots = len({probe.boot for probe in passes_since}) >= ONE_OFF_BOOTS or not axis.can_restart
    if shown.at_boot or axis.is_always_fresh or axis.counts_only_first:  # a try is a whole boot
        return enough_boots
    return len(passes_since) >= max(ONE_OFF_PASSES, repeats) and (enough_boots or shown.steady)


def _merit(timeline: Timeline, group: Sequence[Failed], passes: Passes) -> _Merit:
    """Score the failures that have one signature. The search is about the signature with the highest score.

    In order, it prefers: the failure in `look_for`; one that is no doubtful failure at boot; one that cannot be noise;
    one at or above the lowest pass; the nearest to that pass; the most frequent.
    """
    axis, shown = timeline.axis, timeline.probes[group[0].index]
    lowest_pass, highest_pass = min(passes, default=axis.lowest), max(passes, default=axis.lowest)
    counts = Counter(failure.value for failure in group)
    never_passed = {value: count for value, count in counts.items() if value not in passes}
    # A single failure among passing values may be noise.
    firm_failures = sum(
        count for value, count in never_passed.items() if count > 1 or not lowest_pass < value < highest_pass
    )
    repeated = max(never_passed.values(), default=0) > 1  # at a value that has never passed
    # The first failing value from the lowest pass up or, if all lie below that pass, the highest of them.
    nearest = min((value for value in counts if value >= lowest_pass), default=max(counts))
    return _Merit(
        is_wanted=shown.wanted,
        is_no_doubtful_boot=not (shown.at_boot and axis.doubts_failed_boot(repeated=repeated)),
        firmness=min(firm_failures, 2),
        is_not_below_passes=nearest >= lowest_pass,
        nearness=-abs(nearest - lowest_pass),
        failures=len(group),
    )
