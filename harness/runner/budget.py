"""The boots and the time that a command may spend, and the shares of them that it lends to parts of its work."""

from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass

from harness.base import timing

SHARE_USED = "its share of the hunt's time or boots was used up"
_FEWEST_SHARE_BOOTS = 2  # boots. With fewer, a failure cannot be seen twice


class LimitReachedError(Exception):
    """The budget of a run is spent, which ends the run."""


class ShareUsedError(Exception):
    """The share that is lent to a part of a run is spent. The run itself goes on."""


@dataclass(frozen=True)
class Share:
    """How much of a budget to lend."""

    most_boots: int | None = None
    part: float = 1  # of the boots and of the time that are left
    boots_kept: int = 0  # for the work that comes after


class Budget:
    """So many boots, and so many seconds from now. None is no limit.

    Its errors name the options --max-boots and --max-time. With `as_typed`, they also give the amount.
    """

    def __init__(self, boots: int | None = None, seconds: float | None = None, *, as_typed: bool = False) -> None:
        """Allow so many boots and seconds, or any with None. With `as_typed`, errors quote these as the user's own."""
        self.boots, self._seconds, self._as_typed = boots, seconds, as_typed
        self._began, self._spent = timing.now(), 0
        self._lender: Budget | None = None  # whose share this is
        self._lent_share: Budget | None = None  # the share that is lent now

    @property
    def boots_left(self) -> int | None:
        return None if self.boots is None else max(self.boots - self._spent, 0)

    @property
    def seconds_left(self) -> float | None:
        return None if self._seconds is None else max(self._began + self._seconds - timing.now(), 0)

    @property
    def part_spent(self) -> float:
        """The larger of the shares of the boots and of the time that are spent. It is 0 without a limit."""
        of_time = (timing.now() - self._began) / self._seconds if self._seconds else 0
        return max(of_time, self._spent / self.boots if self.boots else 0)

    @property
    def usable_boots(self) -> int | None:
        """The boots that may be spent now, which are those of the share while one is lent."""
        return self._lent_share.usable_boots if self._lent_share else self.boots_left

    def has_boots(self, boots: int) -> bool:
        """Return True if at least so many boots are left."""
        return self.boots_left is None or self.boots_left >= boots

    @contextmanager
    def lend(self, share: Share) -> Iterator["Budget"]:
        """Set a part of this budget aside for the `with` block, and yield it as a budget of its own.

        Boots that are spent meanwhile count against both budgets. A run on this budget raises ShareUsedError once the
        share is spent. The share can also be given to another run, as that run's whole budget.
        """
        seconds = self.seconds_left
        lent = Budget(self._boots_for(share), None if seconds is None else seconds * share.part)
        lent._lender = self
        self._lent_share = lent
        try:
            yield lent
        finally:
            self._lent_share = None

    def finishes_within(self, share: Share, work: Callable[[], object]) -> bool:
        """Call `work` with only a share of this budget. Return True if it finished, and False if the share ran out.

        A share that runs out ends only `work`, and not the whole run.
        """
        try:
            with self.lend(share):
                work()
        except ShareUsedError:
            return False
        return True

    def spend(self, boots: int) -> None:
        """Count boots as spent in every budget of the chain that this one belongs to.

        A budget can lend a share, which is a budget too and can lend in turn. So this goes up to the outermost budget,
        and from there down through each share that is lent now.
        """
        outermost = self
        while outermost._lender:
            outermost = outermost._lender
        budget: Budget | None = outermost
        while budget:
            budget._spent += boots
            budget = budget._lent_share

    @contextmanager
    def one_boot(self, boots: Sized) -> Iterator[None]:
        """Require a boot for the `with` block, and spend those that it adds to `boots`.

        A server that is refused before it starts costs none.
        """
        self.require_boot()
        before = len(boots)
        try:
            yield
        finally:
            self.spend(len(boots) - before)

    def require_time(self) -> None:
        """Raise LimitReachedError if the time is up."""
        if self.seconds_left == 0:
            raise self.out_of_time()

    def require_probe(self) -> None:
        """Raise an error unless both the run and any share that is lent have time left to begin a probe.

        The share's time is checked only here, so a probe that has begun runs to its end.
        """
        self.require_time()
        if self._lent_share and self._lent_share.seconds_left == 0:
            raise ShareUsedError

    def require_boot(self) -> None:
        """Raise LimitReachedError if this budget has no boot left, or ShareUsedError if the share it lent has none."""
        if self.boots_left == 0:
            raise self._limit_reached("--max-boots", str(self.boots))
        if self.usable_boots == 0:
            raise ShareUsedError

    def out_of_time(self) -> LimitReachedError:
        """Return the error which says that the time is up."""
        return self._limit_reached("--max-time", f"of {self._seconds or 0:g} s")

    def _boots_for(self, share: Share) -> int | None:
        """Return how many boots a share gets, or None for no limit.

        It gets the fraction `share.part` of the boots that are left and not kept for later work. That is raised to a
        minimum if so many are free, and is never more than `share.most_boots`.
        """
        if self.boots_left is None:
            return share.most_boots
        free = max(self.boots_left - share.boots_kept, 0)
        boots = min(free, max(int(free * share.part), _FEWEST_SHARE_BOOTS))
        return boots if share.most_boots is None else min(boots, share.most_boots)

    def _limit_reached(self, option: str, amount: str) -> LimitReachedError:
        """Return the error for a spent budget. It names the command-line `option`, unless this budget is a share."""
        if self._lender:
            return LimitReachedError(SHARE_USED)
        return LimitReachedError(f"{option} {amount} was reached" if self._as_typed else f"{option} was reached")
