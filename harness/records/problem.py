"""What a search was asked, and why it asked for each probe, as the journal has them."""

from dataclasses import dataclass
from enum import StrEnum

SPARE_BOOTS = 20


@dataclass(frozen=True)
class Hint:
    """A guess that `above` passes and `at_most` fails."""

    above: int
    at_most: int


@dataclass(frozen=True)
class KnownFailure:
    """Where an earlier run failed, and the passes there that would show it to be gone: so many on each boot."""

    value: int
    boots: int
    passes: int
    sufficient: bool = True  # False if it is so rare that even these could be luck


@dataclass(frozen=True)
class Problem:
    """What is to be searched, and how. The search reads it only to build its `Axis` and its `Goal`."""

    rungs: tuple[int, ...]  # ascending; they bound the range
    needs_boot: bool = False  # each value needs a server of its own
    repeats: int = 2
    scan: bool = False  # every rung is tried, whatever the others did
    can_restart: bool = True  # a live server can be exchanged for a fresh one
    tolerance: int = 1  # a bracket this wide is closed
    midpoint: bool = False  # the baseline: no prices and no hints
    limits: tuple[int, ...] = ()  # each the first value at which some limit in a config is exceeded
    accumulates: bool = False  # a value is an amount of traffic, so each probe needs a server of its own
    versions: bool = False  # the values are builds, in order. The search starts from the first rung and the last
    first_failure: bool = False  # stop there
    every_rung: bool = False  # also the rungs that cannot change the boundary, where another failure may be
    last_boundary: Hint | None = None  # what the last run found
    neighbour: Hint | None = None  # what the search of an earlier variant found
    listed: bool = False  # the values are places in a list, which need not be in any order
    reaches: tuple[int, ...] = ()  # of a length: how far past it a request may read
    can_sweep: bool = False  # generating more tokens reaches the positions that a longer prompt would
    seeded: bool = True  # probes with different seeds send different prompts
    linger: float = 0  # seconds after a reply within which an engine may still die of it
    spare_boots: int = SPARE_BOOTS  # it ends once it has used this many beyond what its rungs need
    known: KnownFailure | None = None
    fresh: bool = False  # only a server's first request counts
    suspect: int | None = None  # the value that is the likeliest to fail as a server's first request
    explored: tuple[Hint, ...] | None = None  # the edges on a server that recovers, or None if none was explored
    wait: float | None = None  # seconds that a failure costs now, where spare servers make that less than a boot


class Purpose(StrEnum):
    """Why the search asked for a probe."""

    RUNG = "rung"
    BISECT = "bisect"
    REPEAT = "repeat"
    WITNESS = "witness"  # shows that the server still works after the pass before it
    BEYOND = "beyond"  # looks for passing values above a boundary, or failing ones below it
    CONFIRM = "confirm"
    HINT = "hint"
    FIRST = "first"  # the likeliest value to fail as a server's first request
    USED = "used"  # a value that has failed only as a first request, on a server that has had another
    RECHECK = "recheck"  # the passing side again, as the first request of a new boot
    SAME_PROMPT = "same-prompt"  # a prompt that passed at a failing value, to see if the prompt decides
    SWEEP = "sweep"  # decodes across the bracket; it is another point than the axis's, and so no evidence
