"""How likely each answer is, given the tries, and which probe would tell the most about it.

An answer is a step with its edge at one exact value, a band, or no edge at all. Its probability is the share of all
explanations that give it, each weighted by its prior and by how well it fits. That probability is the confidence that
a finding states. The next probe is the one that is expected to say the most about the answer for what it costs.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from harness.base.terms import Variation
from harness.records.problem import Hint
from harness.search.confidence.explanations import Array, Band, Counts, Prior, Steps, Try, clipped

_QUANTILES = np.array([0.005, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9])
_NARROW = 32  # values. The foot of a ramp this short is found like the edge of a step
_NOTHING = 1e-300  # keeps a divisor above zero
_NEGLIGIBLE = 12  # in the log of a probability
_THROUGH_A_BAND = np.array([0, 0.1, 0.25, 0.5, 0.75, 1])


class Posterior:
    def __init__(self, tries: Sequence[Try], prior: Prior, live_boot: int | None, direction: int = 1) -> None:
        """Weigh every explanation of the tries, so that the probabilities (masses) of all add up to 1.

        An explanation is a step, whose edge is fixed, or a band, whose edge moves. `direction` is -1 if small values
        fail: they are then negated inside, but callers always use the axis's own values. `log_fit` is the log of how
        likely the tries are under the whole model.
        """
        self.direction = direction
        if direction < 0:
            tries = [each._replace(value=-each.value) for each in tries]
            # Only a prediction whose failing end is the lower one says that small values fail.
            mirrored = [Hint(-hint.above, -hint.at_most) for hint in prior.predictions if hint.at_most < hint.above]
            prior = Prior([-rung for rung in reversed(prior.rungs)], mirrored, prior.steady)
        counts = Counts(tries, prior, live_boot)
        self._steps = Steps(counts, prior)
        bands = [Band(kind, counts, prior) for kind in (Variation.BOOT, Variation.CHANCE, Variation.WARMTH)]
        parts: list[Steps | Band] = [self._steps, *bands]
        # Masses are taken relative to the largest, so that they do not all underflow.
        peak = max(each.log_mass.max(initial=-np.inf) for each in parts)
        for band in bands:
            band.keep(band.log_mass > peak - _NEGLIGIBLE)
        step_mass, *band_masses = (np.exp(each.log_mass - peak) for each in parts)
        total = step_mass.sum() + sum(mass.sum() for mass in band_masses)
        self.log_fit = float(peak + np.log(total))
        self._step_mass: Array = step_mass / total  # by kind of step, and by the gap (cell) that holds its edge
        self._cells: Array = self._step_mass.sum(axis=0)
        self._bands = [(band, mass / total) for band, mass in zip(bands, band_masses, strict=True) if len(mass)]

    def of_edge(self, passes_at: int, fails_at: int) -> float:
        """Return the probability that the first failing value is beyond `passes_at`, and no further than `fails_at`.

        That is the mass of the fixed edges (steps) in that range, plus that of the moving ones (bands) that start in
        it.
        """
        low, high = passes_at * self.direction, fails_at * self.direction
        of_steps = self._cells[(self._steps.lows >= low) & (self._steps.highs <= high)].sum()
        return float(of_steps + sum(mass[(band.foot >= low) & (band.foot < high)].sum() for band, mass in self._bands))

    def of_luck(self, passes_at: int) -> float:
        """Return the probability that a value has only passed by luck, which more probes on one boot would expose.

        That is the mass of the explanations under which it fails some of the time: steps with a rate below 1 whose edge
        it has reached, and ramps of rising chance that start below it.
        """
        value = passes_at * self.direction
        steps = self._step_mass[self._steps.rate < 1][:, self._steps.highs <= value].sum()
        ramps = (mass[band.foot < value].sum() for band, mass in self._bands if band.variation == Variation.CHANCE)
        return float(steps + sum(ramps))

    @cached_property
    def of_band(self) -> float:
        """The probability that the edge moves."""
        return float(sum(mass.sum() for _, mass in self._bands))

    @cached_property
    def of_no_edge(self) -> float:
        """The probability that no value is clean."""
        below = (mass[band.foot < self._steps.highs[0]].sum() for band, mass in self._bands)
        return float(self._cells[0] + self._cells[-1] + sum(below))

    @cached_property
    def variation(self) -> Variation | None:
        """What most likely makes one value pass at one time and fail at another, or None if only stray crashes do.

        If the edge probably moves, it is the likeliest kind of band. Otherwise it is CHANCE if most fixed edges fail
        only some requests, or no value has the fault, and BOOT if most spare some boots.
        """
        if self.of_band > 0.5:
            return max(self._bands, key=lambda pair: pair[1].sum())[0].variation
        steps, mass = self._steps, self._step_mass.sum(axis=1)  # by kind of step
        of_no_fault = self._cells[-1]  # the edge lies beyond every value
        if mass[steps.rate < 1].sum() + of_no_fault > mass.sum() / 2:
            return Variation.CHANCE
        return Variation.BOOT if mass[steps.immune > 0].sum() > mass.sum() / 2 else None

    def of_risk_above(self, value: int, risk: float) -> float:
        """Return the probability that a value lies in a band, and fails a fresh server more often than `risk`."""
        at = np.array([value * self.direction], dtype=float)
        return float(sum(mass[band.chances(at, live=False)[:, 0] > risk].sum() for band, mass in self._bands))

    def stairs(self, top: int) -> list[int]:
        """Return four values that lead up to `top`, each about equally likely to be the first to fail.

        `top` lies in a band, the range in which an edge moves. The values lie between the lowest start of any likely
        band and `top`, where the risk on a fresh server reaches set shares of the risk at `top`.
        """
        # A band is likely if its kind has over 5% of all mass, and it has over 1% of that of the best of its kind.
        feet = np.concatenate([band.foot[mass > mass.max() / 100] for band, mass in self._bands if mass.sum() > 0.05])
        # The risk is sampled from the lowest of their starts (feet) to `top`, and the curve is then read backwards.
        values = np.linspace(min(feet.min(), top * self.direction), top * self.direction, 200)
        risks = sum(mass @ band.chances(values, live=False) for band, mass in self._bands)
        stairs = np.interp(np.max(risks) * np.array([0.1, 0.3, 0.5, 0.75]), risks, values)
        return [int(value) * self.direction for value in stairs]

    def candidates(self) -> set[int]:
        """Return values worth probing: quantiles of where a fixed edge lies, and points across the likeliest bands.

        A band is the range in which an edge moves. One is taken of each kind that is not yet ruled out.
        """
        steps, cumulative = self._steps, np.append(0, self._cells.cumsum())
        # `cumulative` is the mass of the fixed edges below each border between two cells, or gaps between values.
        edges = np.interp(_QUANTILES * cumulative[-1], cumulative, np.append(steps.lows, steps.highs[-1]))
        values = [np.floor(edges), np.ceil(edges)]
        for band, mass in self._bands:
            if mass.sum() > 1e-4:  # this kind is not ruled out
                likeliest = mass.argmax()
                values.append(np.ceil(band.foot[likeliest] + band.width[likeliest] * _THROUGH_A_BAND))
        return {int(value) * self.direction for value in np.concatenate(values)}

    def forecast(self, values: Sequence[int], *, live: bool, repeats: int = 1) -> tuple[Array, Array]:
        """Return, for each value, the chance that it fails, and what its outcome would tell about the answer, in nats.

        The value gets `repeats` probes on the live server if `live`, and otherwise on a fresh one. What it tells is the
        entropy of its outcome, less the `noise`: the entropy that would be left if the answer were known. The answers
        are each cell, a gap between two values in which a fixed edge may lie, and each kind of band, or moving edge.
        """
        likely, mirrored = self._likely_cells, np.array(values, dtype=float) * self.direction
        cells, lows, highs = self._cells[likely], self._steps.lows[likely], self._steps.highs[likely]
        # For each cell: the mass that fails at a value below the cell's edge, and at one that is not.
        below, above = (
            (self._step_mass * each).sum(axis=0)[likely] for each in self._steps.chances(live=live, repeats=repeats)
        )
        chance, noise = np.zeros_like(mirrored), np.zeros_like(mirrored)
        for band, mass in self._bands:
            chances = band.chances(mirrored, live=live, repeats=repeats)
            narrow = mass * _is_narrow_ramp(band)
            if narrow.any():  # a narrow ramp gives the same answer as a fixed edge at its foot, so it joins that cell
                feet = np.maximum(band.foot, self._steps.lows[0])[:, None]
                in_cell = narrow[:, None] * ((lows <= feet) & (feet < highs))
                cells, above = cells + in_cell.sum(axis=0), above + chances.T @ in_cell
            # The other bands of this kind are one answer, which adds its share to the chance and to the noise.
            failing, total = (mass - narrow) @ chances, (mass - narrow).sum() + _NOTHING
            chance, noise = chance + failing, noise + total * _entropy(failing / total)
        # The chance that each value is past the edge, which is equally likely to be anywhere in its cell.
        past_edge = clipped((mirrored[:, None] - lows) / (highs - lows))
        # Each cell adds its share too: as failing side where the value is past the edge, and else as passing side.
        for share, failing in ((past_edge, above), (1 - past_edge, below)):
            chance += (share * failing).sum(axis=1)
            noise += (share * _entropy(failing / (cells + _NOTHING))) @ cells
        return chance, _entropy(chance) - noise

    @cached_property
    def _likely_cells(self) -> NDArray[np.bool_]:
        """A mask of the cells (gaps between values) that may hold a fixed edge, or the start of a narrow ramp."""
        likely: NDArray[np.bool_] = self._cells > np.exp(-_NEGLIGIBLE)
        for band, _ in self._bands:
            starts = band.foot[_is_narrow_ramp(band)]
            # The last cell's upper end is left out, so that any start beyond it falls into that cell.
            likely[np.searchsorted(self._steps.highs[:-1], starts, side="right")] = True
        return likely


def _is_narrow_ramp(band: Band) -> NDArray[np.bool_]:
    """Passes alone can find the foot of a narrow ramp, so it gives the same answer as a step there."""
    return band.width <= (_NARROW if band.variation == Variation.CHANCE else 0)


def _entropy(chance: Array) -> Array:
    chance = clipped(chance, 1e-12)
    return -chance * np.log(chance) - (1 - chance) * np.log(1 - chance)
