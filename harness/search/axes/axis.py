"""What the phases may ask of an axis, with the answers that most kinds share."""

from collections.abc import Sequence
from itertools import pairwise
from math import gcd

from harness.records.problem import Hint, Problem, Purpose
from harness.search.evidence.values import Edge, Stretch, Values
from harness.search.probes import NextProbe, ScoredProbe

# Between two values that cannot be tested, others are tried only while few have been lost this way, or
# the whole stretch is short (a draft may take only the multiples of some k).
_FEW_BLOCKED = 8
_SHORT_STRETCH = 16
_SMALLEST_BLOCK = 4  # vLLM's block, tile and chunk sizes are all multiples of this


class Axis:
    """The values of one search, and what it takes to probe them. Unless a kind says otherwise, each costs a boot."""

    shares_server = False  # one server can be sent any value, so only a failure costs a boot
    sets_up_server = False  # the value is part of the launch, so a boot that fails counts against it
    is_always_fresh = False  # each probe must be the only one of its server
    can_sweep = False  # one request can decode across many values
    starts_at_top = False  # the highest rung is tried first, and the search goes down from there

    def __init__(self, problem: Problem) -> None:
        self.rungs = problem.rungs  # ascending
        self.lowest, self.highest = problem.rungs[0], problem.rungs[-1]
        self.tolerance = problem.tolerance  # a bracket this wide is closed
        self.can_restart = problem.can_restart  # if not, a server is fresh only after it has died
        self.counts_only_first = problem.fresh  # a pass says nothing unless it was its server's first request
        self.linger = problem.linger  # seconds after a reply within which an engine may still die of it
        self.varies_prompts = problem.seeded  # probes with different seeds send different prompts

    # Costs

    @property
    def shares_launch(self) -> bool:
        """True if a server that has had one value can be sent another, whether or not that would count."""
        return not (self.sets_up_server or self.is_always_fresh)

    def server_for(self, value: int) -> int | None:
        """Return what names the launch that a value needs. Values with the same answer can use the same server."""
        return value if self.sets_up_server else None

    def prefers_passes(self) -> bool:
        """Return True if the search should spend passes to avoid failures."""
        return False

    def restart_seconds(self, boot_seconds: float) -> float:
        """Return how long the search waits for another server after a failure."""
        return boot_seconds

    # Freshness

    def boots_to_pass(self, failure: ScoredProbe) -> int:
        """Return on how many boots a value must pass to count as free of this failure.

        This is for axes on which the passing and the failing value cannot be tried on one server. A `certain` failure
        is a refusal, and a `steady` one rarely differs from boot to boot, as a Python exception does.
        """
        if failure.certain:
            return 1
        # A device fault may spare whole boots. If it spares 3 in 10, three in a row come under 3 times in 100.
        return 2 if failure.steady else 3

    def is_broken_by(self, failure: ScoredProbe) -> bool:
        """Return True if an unrelated failure, seen once, shows that its value will never answer."""
        return False

    def doubts_failed_boot(self, *, repeated: bool) -> bool:
        """Return True if a failure at boot may be noise. `repeated` says that one value had it twice, and no pass."""
        return not repeated

    # Candidate values

    def rungs_to_try(self, values: Values, failure: ScoredProbe | None) -> Sequence[int]:
        """Return the rungs that still matter, in the order to try them. `failure` is the one that is searched for.

        All matter until some value has only failed, and with the failure that the scenario looks for. Then those above
        a single rising edge are dropped. Where values both pass and fail, one rung that always fails is enough.
        """
        always_failing = values.failing - values.passing
        if not (failure and failure.wanted and always_failing):
            return self.rungs
        if values.mixed:
            return self.rungs if always_failing.isdisjoint(self.rungs) else ()
        edge = values.edges[0] if len(values.edges) == 1 else None
        if edge is None or edge.direction < 0:
            return self.rungs
        # Large values fail. Rungs below the bracket cannot move it, so they are tried only if they cost no boot.
        below_failure = [rung for rung in self.rungs if rung < edge.fails_at]
        return [rung for rung in below_failure if rung > edge.passes_at or self.shares_server]

    def needless_rungs(self, values: Values) -> set[int]:
        """Return the untried rungs that a verdict of no failure can do without."""
        return set()

    def value_below(self, fails_at: int) -> int:
        """Return the value to try while none has passed, and this is the lowest that has failed."""
        return self.lowest

    def around_blocked_end(self, values: Values) -> NextProbe | None:
        """Return a probe halfway from the lowest value that passed or failed to the next untestable one below it.

        That is needed only if the lowest value has failed, since a passing one may lie just below. Otherwise return
        None.
        """
        if not values.failing or min(values.answered) not in values.failing:
            return None
        return halfway(min(values.answered), values.first_blocked_beyond(-1))

    def value_between(self, values: Values, passes_at: int, fails_at: int, risk: float = 0.5) -> int | None:
        """Return the value to try between a passing and a failing one, or None if the gap is closed or has none left.

        It lies the share `risk` of the way from the passing side. If blocked values, which cannot be tested, lie
        between the two, it halves the widest gap that they leave.
        """
        if abs(fails_at - passes_at) <= self.tolerance:
            return None
        blocked = values.blocked_between(passes_at, fails_at)
        near, far = max(gaps_between(passes_at, blocked, fails_at), key=lambda gap: abs(gap[1] - gap[0]))
        width = abs(far - near)
        if width == 1:
            return None
        distance = width // 2 if blocked else min(self.distance(width, risk), width - 1)
        return near + distance if fails_at > passes_at else near - distance

    def distance(self, width: int, risk: float) -> int:
        """Return how far into a bracket of this width a probe has this chance of failing."""
        return max(round(width * risk), self.tolerance)

    def round_numbers(self) -> list[Hint]:
        """Return the places where a table or buffer of a round size would run out."""
        return []

    def may_fail_before(self, edge: Edge) -> list[int]:
        """Return the values on the passing side of the only edge that are the likeliest to fail after all."""
        return []

    def may_pass_beyond(self, edge: Edge) -> list[int]:
        """Return the values on the failing side of the only edge that are the likeliest to pass after all.

        The highest rung would show that only a window of values fails. The value after the first failing one is added
        if that failure is exactly on a rung, or if all failures lie whole blocks apart.
        """
        first = edge.fails_at
        if edge.direction < 0 or first >= self.highest:
            return []
        # If every value below a rung passed, the rung may have hit a narrow window by luck.
        on_a_rung = first in self.rungs and first - 1 not in self.rungs
        # If the failures are all a multiple of some block size apart, they may be periodic.
        grid = gcd(*(value - first for value in edge.failing))
        on_a_grid = grid > 0 and grid % _SMALLEST_BLOCK == 0
        if self.tolerance == 1 and (on_a_rung or on_a_grid):
            return [first + 1, self.highest]
        return [self.highest]

    def surprising_stretches(self, values: Values) -> list[Stretch]:
        """Return the passing stretches that lie above a failure. They show a window, unless they were luck."""
        return [stretch for stretch in values.stretches[1:] if not stretch.failing]

    def direction_without_edge(self, values: Values) -> int:
        """Return 1 if the lowest failing value is the one to report where none passes, and -1 for the highest."""
        return 1


def halfway(answered: int, blocked: int | None) -> NextProbe | None:
    """Return a probe halfway from a value that answered to a blocked one, or None if no value lies between."""
    if blocked is None or abs(answered - blocked) <= 1:
        return None
    return NextProbe((answered + blocked) // 2, Purpose.BISECT)


def gaps_between(start: int, blocked: list[int], end: int) -> list[tuple[int, int]]:
    """Return the gaps, as pairs of their ends, into which untestable (`blocked`) values cut `start` to `end`.

    If many blocked values cover a long stretch, those between them are not worth trying: return only the outer gaps.
    """
    gaps = list(pairwise([start, *blocked, end]))
    if len(blocked) >= _FEW_BLOCKED and abs(blocked[-1] - blocked[0]) > _SHORT_STRETCH:
        return [gaps[0], gaps[-1]]
    return gaps
