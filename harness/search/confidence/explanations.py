"""The ways in which a fault can behave, and how well each explains the probes.

Every explanation has an edge above which values fail. A *step* has the same edge on every boot, but its failing side
may fail only by chance, some boots may be immune, and any request may crash as a stray. A *band* has an edge that
moves: from boot to boot, from request to request, or once the server is warm. Requests on one boot share that boot's
edge and immunity, so many passes on one boot can count for as little as one.

The priors are assumptions, checked only against simulated faults (`benchmarks/verdicts.py`).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.base.terms import Variation
from harness.records.problem import Hint

Array = NDArray[np.float64]

# Each step: its prior, the rate at which its failing side fails, the share of immune boots, and the rate of strays.
_STEPS = np.array(
    [
        (0.5, 1, 0, 0),
        *((prior, rate, 0, 0) for prior, rate in ((0.04, 0.8), (0.05, 0.5), (0.05, 0.3), (0.01, 0.15), (0.001, 0.05))),
        *((prior, 1, immune, 0) for prior, immune in ((0.05, 0.1), (0.05, 0.3), (0.002, 0.6))),
        *((prior, 1, 0, stray) for prior, stray in ((0.04, 0.03), (0.01, 0.1))),
        (0.0005, 0.4, 0, 0.03),
        (0.001, 0.4, 0.3, 0),
        (0.002, 1, 0.3, 0.03),
    ]
)
_BAND_PRIORS = {Variation.BOOT: 0.08, Variation.CHANCE: 0.08, Variation.WARMTH: 0.03}
_PAGE = 256  # an edge that moves with the allocator rarely moves by less than this
_IF_STEADY = 0.1  # a Python exception is this much less likely to be anything but an exact step
_PREDICTED = 0.5  # the chance that an edge lies where a limit or a crash's position puts it
_EVERYWHERE, _NOWHERE = 0.1, 0.05  # the chances that all values fail, and that none does but by a stray
_TINY = 1e-12  # stands for impossible, so that logarithms stay finite
_WIDTHS: Array = np.unique(np.round(2 * 1.6 ** np.arange(48)))
_PLACES = (np.arange(8) + 0.5) / 8  # where bands are placed, within the room that the evidence leaves


ANOTHER_BOOT = -1  # the number of a boot that is only imagined


class Try(NamedTuple):
    """A pass or a failure that counts."""

    value: int
    boot: int
    fresh: bool
    failed: bool


@dataclass(frozen=True)
class Prior:
    """What is assumed before any probe. Each gap between two rungs is as likely to hold the edge as any other."""

    rungs: Sequence[int]
    predictions: Sequence[Hint]
    steady: bool

    def between_rungs(self, values: Array) -> Array:
        """Return the chance that an edge which was not predicted is at or below each value."""
        return np.interp(values, self.rungs, np.arange(len(self.rungs)) / max(len(self.rungs) - 1, 1))


class Counts:
    """The tries as tables: passes and failures by boot and value. The last row is the live boot, or else empty."""

    def __init__(self, tries: Sequence[Try], prior: Prior, live_boot: int | None) -> None:
        """Count the passes and the failures in two tables, with a row for each boot and a column for each value.

        The columns are `grid`: the values that were tried, the ends of the ladder and the predicted edges. The last row
        is that of `live_boot`, whose server is still up. `bracket` is the highest pass and the lowest failure.
        """
        predicted = [end for hint in prior.predictions for end in (hint.above, hint.at_most)]
        ends = [prior.rungs[0], prior.rungs[-1], *predicted]
        self.value, boot, fresh, failed = (np.array(column, dtype=float) for column in zip(*tries, strict=True))
        self.fresh, self.failed = fresh > 0, failed > 0
        self.grid = np.unique(np.concatenate([self.value, ends]))
        # Each boot gets a row, and the tries of the live one are moved to an extra row at the end.
        boots, rows = np.unique(boot, return_inverse=True)
        rows[boot == live_boot] = len(boots)
        # Both tables are counted at once, as one array by (failed, row, column) in which each try has a flat index.
        shape = (2, len(boots) + 1, len(self.grid))
        cells = np.ravel_multi_index((self.failed, rows, np.searchsorted(self.grid, self.value)), shape)
        self.passes, self.failures = np.bincount(cells, minlength=prod(shape)).reshape(shape).astype(float)
        self.bracket = self.bracket_of(chosen=True)  # among all the tries

    def bracket_of(self, chosen: NDArray[np.bool_] | bool) -> tuple[float, float]:
        """Return the highest pass and the lowest failure among some tries, or the ends of the grid."""
        passes, failures = self.value[chosen & ~self.failed], self.value[chosen & self.failed]
        return passes.max(initial=self.grid[0] - 1), failures.min(initial=self.grid[-1] + 1)


class Steps:
    """Every step, for each cell that its edge may lie in. Cell c is above `lows[c]` and at most `highs[c]`."""

    def __init__(self, counts: Counts, prior: Prior) -> None:
        """Compute `log_mass`: the log of prior times likelihood, for each kind of step and each place of its edge.

        A step is a fault with a fixed edge. Each kind has a rate of failure from the edge on, a share of boots that are
        immune, and a rate of stray crashes at any value. A place, or cell, is a gap between two values of the grid. The
        likelihood is that of all failures being strays, times how much better the fault explains the tries.
        `_live_has_fault` is the chance that the server which is up is not immune.
        """
        grid = counts.grid
        # One more cell lies at each end, for an edge below or above the whole grid.
        self.lows, self.highs = np.append(grid[0] - 1, grid), np.append(grid, grid[-1] + 1)
        weight, self.rate, self.immune, stray_rate = _STEPS.T
        # The chance that one request fails below the edge, and from the edge on.
        self._below = np.maximum(stray_rate, _TINY)
        self._above = np.minimum(self.rate + stray_rate * (1 - self.rate), 1 - _TINY)
        # `fit` is the log of how much better the tries from each edge on fit the fault than strays alone.
        passes, failures = (_counts_from_each_column(table) for table in (counts.passes, counts.failures))
        per_failure, per_pass = np.log(self._above / self._below), np.log((1 - self._above) / (1 - self._below))
        fit = np.outer(per_failure, failures.sum(axis=0)) + np.outer(per_pass, passes.sum(axis=0))
        # For steps that spare some boots, it is worked out boot by boot, each of which has the fault or is immune.
        # `gain` and `by_boot` are by step, boot and cell. The last boot is the live one.
        has_immune = self.immune > 0
        gain = per_failure[has_immune, None, None] * failures + per_pass[has_immune, None, None] * passes
        immune = self.immune[has_immune, None, None]
        by_boot = np.logaddexp(np.log(1 - immune) + gain, np.log(immune))
        fit[has_immune] = by_boot.sum(axis=1)
        self._live_has_fault = np.ones_like(fit)
        self._live_has_fault[has_immune] = 1 - np.exp(np.log(immune[:, 0]) - by_boot[:, -1])
        fit_if_no_fault = counts.failures.sum() * np.log(self._below) + counts.passes.sum() * np.log(1 - self._below)
        # A steady failure lowers the prior of every step but the first, in which nothing is random.
        weight = np.append(weight[0], weight[1:] * (_IF_STEADY if prior.steady else 1))
        self.log_mass: Array = (
            fit + (fit_if_no_fault + np.log(weight))[:, None] + np.log(self._cell_prior(prior) + _TINY)
        )

    def chances(self, *, live: bool, repeats: int) -> tuple[Array, Array]:
        """Return the chance of at least one failure in `repeats` probes: for a value below the edge, and one beyond.

        Each has a row for each kind of step. `live` means on the server that is up, and otherwise on a fresh one.
        """
        below, above = (1 - (1 - chance[:, None]) ** repeats for chance in (self._below, self._above))
        has_fault = self._live_has_fault if live else 1 - self.immune[:, None]
        return below, below + has_fault * (above - below)

    def _cell_prior(self, prior: Prior) -> Array:
        """Return the chance, before any probe, that the edge lies in each cell, or gap between two values of the grid.

        It is spread evenly over the gaps between rungs. If there are predictions, a fixed share goes to the cells
        inside them. The first cell means that all values fail, and the last that none does.
        """
        chances = prior.between_rungs(self.highs) - prior.between_rungs(self.lows)
        if prior.predictions:
            inside = [(self.lows >= hint.above) & (self.highs <= hint.at_most) for hint in prior.predictions]
            widths = np.array(inside) * (self.highs - self.lows)
            by_prediction = widths / widths.sum(axis=1, keepdims=True)  # each is spread over its cells, by their width
            chances = (1 - _PREDICTED) * chances + _PREDICTED * by_prediction.mean(axis=0)
        chances[0], chances[-1] = _EVERYWHERE, _NOWHERE
        return chances


class Band:
    """Bands of one kind. In each, nothing fails up to its `foot`, and everything fails `width` values above that."""

    def __init__(self, variation: Variation, counts: Counts, prior: Prior) -> None:
        """Lay out the possible bands of one kind, and compute `log_mass`: the log of each one's prior times likelihood.

        A band is the range in which an edge moves, from `foot` to `width` above it. `variation` says what moves it: the
        boot, each request's chance, or the server's warmth. `share` is how much of the prior a band stands for.
        """
        self.variation = variation
        span = max(counts.grid[-1] - counts.grid[0], 2)
        sample_bands = _warm_places if variation == Variation.WARMTH else _places
        self.foot, self.width, share = sample_bands(counts, span)
        # The highest pass and the lowest failure of the server that is up, which has the last row.
        self._live_pass = counts.grid[counts.passes[-1] > 0].max(initial=-np.inf)
        self._live_failure = counts.grid[counts.failures[-1] > 0].min(initial=np.inf)
        # The prior: that of this kind, less if the failure is steady, times that of the width and of the start.
        weight = _BAND_PRIORS[variation] * (_IF_STEADY if prior.steady else 1) * share * self._density(counts, prior)
        if variation != Variation.CHANCE:  # such an edge rarely moves by less than a page
            weight *= np.minimum(self.width / _PAGE + 0.01, 1)
        # A weight of 0 needs a finite logarithm, which is kept far below that of any real weight.
        self.log_mass: Array = np.log(weight + _TINY**3) + self._log_fit(counts)

    def keep(self, chosen: NDArray[np.bool_]) -> None:
        """Drop all but the chosen bands."""
        self.foot, self.width, self.log_mass = self.foot[chosen], self.width[chosen], self.log_mass[chosen]

    def chances(self, values: Array, *, live: bool, repeats: int = 1) -> Array:
        """Return, for each band and value, the chance of a failure in so many repeats on one server.

        `live` means the server that is up, and otherwise a fresh one. Under warmth, a fresh server's edge is the band's
        foot and a used one's is its top. Otherwise the chance rises evenly across the band, and repeats add to it only
        if each request is drawn anew (CHANCE).
        """
        if self.variation == Variation.WARMTH:
            edge = self.foot + (self.width if live else 0)
            return (values > edge[:, None]).astype(float)
        chances = self._ramp(values)
        if self.variation == Variation.BOOT and live:  # this boot's edge lies within what it has passed and failed
            passed, failed = self._ramp(np.array([self._live_pass, self._live_failure])).T[:, :, None]
            chances = clipped((chances - passed) / (failed - passed + _TINY))
        return 1 - (1 - chances) ** repeats if self.variation == Variation.CHANCE and repeats > 1 else chances

    def _ramp(self, values: Array) -> Array:
        """Return, for each band and value, how far up the band the value lies, from 0 to 1."""
        return clipped((values - self.foot[:, None]) / self.width[:, None])

    def _log_fit(self, counts: Counts) -> Array:
        """Return, for each band, the log of the chance that it would give these passes and failures.

        Where each boot draws its own edge from the band, that edge must lie between the boot's highest pass and its
        lowest failure. Where each request is drawn anew, it fails with a chance that rises evenly across the band.
        """
        if self.variation == Variation.WARMTH:  # only bands that fit the tries were laid out
            return np.zeros_like(self.foot)
        if self.variation == Variation.BOOT:
            highest_pass = np.where(counts.passes > 0, counts.grid, -np.inf).max(axis=1)
            lowest_failure = np.where(counts.failures > 0, counts.grid, np.inf).min(axis=1)
            fit = np.log(np.maximum(self._ramp(lowest_failure) - self._ramp(highest_pass), _TINY)).sum(axis=1)
        else:
            chance = clipped(self._ramp(counts.grid), _TINY)
            fit = np.log(chance) @ counts.failures.sum(axis=0) + np.log(1 - chance) @ counts.passes.sum(axis=0)
        return np.asarray(fit)

    def _density(self, counts: Counts, prior: Prior) -> Array:
        """Return, for each band, the prior chance that a band starts at exactly its `foot`.

        Without predictions it is the same for all: that of one value near the lowest failure. With them, a fixed share
        of the prior goes to the bands that overlap a prediction.
        """
        _, lowest_failure = counts.bracket
        # It is kept inside the ladder, since the prior is 0 outside it.
        near_failure = min(max(lowest_failure, prior.rungs[0] + 1), prior.rungs[-1])
        before, after = prior.between_rungs(np.array([near_failure - 1, near_failure]))
        density = np.full_like(self.foot, after - before)
        for hint in prior.predictions:
            covers = (self.foot < hint.at_most) & (hint.above <= self.foot + self.width)
            # Each prediction's part is divided among the feet from which a band of this width would overlap it.
            density += _PREDICTED * covers / (self.width + hint.at_most - hint.above) / len(prior.predictions)
        return density * (1 - _PREDICTED) if prior.predictions else density


def clipped(chances: Array, margin: float = 0) -> Array:
    """Return the chances, kept this far inside 0 and 1."""
    return np.minimum(np.maximum(chances, margin), 1 - margin)


def _counts_from_each_column(table: Array) -> Array:
    """Return, for each row of a table, the sum from each column to the last, with a column of zeros added.

    With boots as rows and values as columns, that counts the tries on the failing side of each possible edge.
    """
    sums = np.zeros((len(table), table.shape[1] + 1))
    sums[:, :-1] = table[:, ::-1].cumsum(axis=1)[:, ::-1]
    return sums


def _places(counts: Counts, span: float) -> tuple[Array, Array, Array]:
    """Return a sample of the bands that start below every failure and end above every pass, as three arrays.

    They are each band's foot (where it starts), its width, and its share of the prior. The share is how many exact feet
    it stands for, times its width's prior, which is even in the logarithm. `span` is the range of the values.
    """
    highest_pass, lowest_failure = counts.bracket
    # The widths go a little beyond the span. Each that is wide enough is tried at every one of `_PLACES`.
    all_widths = _WIDTHS[: np.searchsorted(_WIDTHS, span) + 2]
    widths = np.repeat(all_widths[all_widths > highest_pass + 1 - lowest_failure], len(_PLACES))
    # How many feet would do, counting down from the highest, which is just below the lowest failure.
    room = widths + lowest_failure - highest_pass - 1
    feet = lowest_failure - 1 - np.floor(room * np.tile(_PLACES, len(widths) // len(_PLACES)))
    return feet, widths, room / len(_PLACES) / len(all_widths)


def _warm_places(counts: Counts, span: float) -> tuple[Array, Array, Array]:
    """Return a sample of the faults whose edge is lower on a fresh server than on a warm one, as three arrays.

    They are the last value that passes when fresh, how much higher that is when warm, and each one's share of the
    prior. They are empty if the fresh tries, or the warm ones, have no clean edge. `span` is the range of the values.
    """
    fresh_pass, fresh_failure = counts.bracket_of(counts.fresh)
    warm_pass, warm_failure = counts.bracket_of(~counts.fresh)
    warm_room = warm_failure - warm_pass
    if warm_room <= 0 or fresh_failure <= fresh_pass:
        return np.zeros(0), np.zeros(0), np.zeros(0)
    # A row for each sample of the last value that passes when warm, and a column for each sample of the width.
    warm_last = (warm_pass + np.floor(warm_room * _PLACES))[:, None]
    # The widths, even in the logarithm, are those that put the fresh edge between the fresh pass and failure.
    narrowest, widest = np.maximum(warm_last - fresh_failure + 1, 1), np.maximum(warm_last - fresh_pass + 1, 1)
    widths = np.floor(narrowest * (widest / narrowest) ** _PLACES)
    # The number of warm edges, times these widths' part of all widths on a log scale, over the number of samples.
    share = warm_room * np.maximum(np.log(widest / narrowest), 0) / np.log(2 * span) / len(_PLACES) ** 2
    return (warm_last - widths).ravel(), widths.ravel(), np.repeat(share, len(_PLACES))
