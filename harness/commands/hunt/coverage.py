"""Counts what has become of a server's goals, for a hunt's report."""

from collections import Counter
from typing import Any

from harness.commands.hunt.generator import Known
from harness.commands.hunt.space import Goal, Space, names_in
from harness.records.hunt import Coverage


def coverage_of(space: Space, known: Known, variant: dict[str, Any], trouble: str | None) -> Coverage:
    """Count how many of a server's goals were covered, rejected, kept out or not reached, for the hunt's report.

    A goal is something to try: one feature (a request option, or a length or batch size), or a pair of features.
    `known` is what the probes have shown. `trouble` says why the server could not be hunted on properly, if so.
    """
    states = {goal: _state_of(goal, space, known) for goal in space.goals}
    counts = Counter(states.values())
    rejected_features = {goal[0]: why for goal, why in known.rejected.items() if len(goal) == 1}
    return Coverage(
        variant=variant,
        covered=counts["covered"],
        rejected=counts["rejected"],
        kept_out=counts["kept out"],
        not_reached=counts["not reached"],
        options=[name for name in space.options if (name,) in known.covered],
        edges=[name for name in space.edges if (name,) in known.covered],
        rejected_features=rejected_features,
        unreached_features=_features_in([goal for goal, state in states.items() if state == "not reached"], space),
        unserved={name: why for name, why in rejected_features.items() if _should_be_served(name, space, known)},
        trouble=trouble,
    )


def _state_of(goal: Goal, space: Space, known: Known) -> str:
    """Return what has become of a goal, which is a feature or a pair of features that the hunt should try.

    It is "kept out" if its probe would set off a known bug, or if it was given up after its probe failed.
    """
    if goal in known.covered:
        return "covered"
    if known.is_rejected(goal):
        return "rejected"
    if known.is_open(goal) and not known.keeps_out(space.smallest(goal)):
        return "not reached"
    return "kept out"


def _features_in(goals: list[Goal], space: Space) -> list[str]:
    """Name each edge in these goals, and each option that is a goal by itself."""
    names = (name for goal in goals for name in names_in(goal) if name in space.edges or len(goal) == 1)
    return list(dict.fromkeys(names))


def _should_be_served(feature: str, space: Space, known: Known) -> bool:
    """Return True if the rejection of a feature counts against the server.

    It does for an edge that only sets lengths, since those fit the server, and for an option whose reply was cut short.
    It does not for an option that the server refused, since it may not support that. Nor does it for an edge with
    further settings, such as a cache hit or a client that hangs up, which may not come about.
    """
    if edge := space.edges.get(feature):
        return not edge.more
    return (feature,) in known.cut_short
