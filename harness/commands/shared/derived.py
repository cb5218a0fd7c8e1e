"""Makes a new scenario out of one point of another, as for a smaller case or a hunt's bug."""

from typing import Any

from harness.scenario.schema import Point, Scenario


def scenario_for(point: Point, old: Scenario, name: str, *, least_repeats: int, **fields: Any) -> Scenario:
    """Return a scenario that sends one point.

    It keeps the old scenario's issue, needs, timeouts, `fresh` and `look_for`, unless `fields` gives others.
    """
    kept = {key: getattr(old, key) for key in ("issue", "needs", "timeouts", "fresh", "look_for")}
    return Scenario(name=name, repeats=max(old.repeats, least_repeats), **(kept | fields), **dict(point))
