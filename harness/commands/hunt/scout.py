"""What a server that recovers has shown of a variant. It is kept apart, since only stock servers cover anything."""

from copy import deepcopy

from harness.commands.hunt.generator import Known
from harness.commands.hunt.space import Features, Goal


class Scout:
    """Steers the probes for the changed server, starting from what stock servers have shown so far."""

    def __init__(self, stock: Known) -> None:
        self.known, self._stock = deepcopy(stock), stock
        self.is_done = False  # stock servers have taken over

    def note_excused(self, features: Features, reason: str) -> None:
        """Note a probe that raised an exception which is no bug, as in Triton's interpreter.

        Stock would die of that, so it is the one thing that stock is spared. The goal then counts as not served.
        """
        before: set[Goal] = set(self.known.rejected)
        self.known.note_rejected(features, reason, is_refusal=False)
        for goal in self.known.rejected.keys() - before:
            self._stock.rejected[goal] = f"on a server changed to recover, {reason}"
            self._stock.cut_short.add(goal)
