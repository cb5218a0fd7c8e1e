"""The answer that the evidence favours so far: an edge, a band or neither, with its probability."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from harness.base.terms import Variation
from harness.records.problem import Purpose
from harness.search import ends, hints, shape
from harness.search.evidence import Evidence
from harness.search.explanations import Prior, Sample
from harness.search.posterior import Posterior

CONFIDENCE = 0.99  # nothing is confirmed below this
_SURELY_A_BAND = 0.8  # then it is called one, even if its exact start is surer still
_LOG_PRIOR = {"small values fail": -1.5, "a window": -4.0}  # against a fault of all large values


@dataclass(frozen=True)
class Answer:
    """`passes_at` is None if no value is clean. Of a band, `fails_at` is the first value that failed at all."""

    passes_at: int | None
    fails_at: int
    confidence: float
    posterior: Posterior
    is_band: bool = False
    variation: Variation | None = None

    @property
    def direction(self) -> int:
        """+1 if large values fail, and -1 if small ones do."""
        return self.posterior.direction


def best_answer(evidence: Evidence, imagined: Sequence[Sample] = ()) -> Answer:
    """Return the likeliest answer about the search's failure. `imagined` are samples to suppose as well."""
    samples = [*_samples(evidence), *imagined]
    prior = Prior(evidence.problem.rungs, hints.predictions(evidence), evidence.steady)
    live = evidence.last.boot if evidence.live and evidence.last else None
    failing = {sample.value for sample in samples if sample.failed}
    if not evidence.mixed:
        return _first_edge(evidence, samples, prior, live, failing)
    posterior = _best_fitting(samples, prior, live, max(failing))
    edges = [_edge(posterior, *ends) for ends in _brackets(evidence, failing, posterior.direction)]
    first, best = edges[0], max(edges, key=lambda edge: edge.confidence)
    if first.passes_at is not None and posterior.of_band > min(max(best.confidence, 0.5), _SURELY_A_BAND):
        # A band is as sure as that the edge moves, or else as that it starts exactly here.
        nearest = max(
            (v for v in evidence.passing_values if (first.fails_at - v) * first.direction > 0),
            key=lambda v: v * first.direction,
        )
        exact = first.confidence if abs(first.fails_at - first.passes_at) == 1 else 0
        return Answer(nearest, first.fails_at, max(posterior.of_band, exact), posterior, True, posterior.variation)
    if posterior.of_no_edge > best.confidence:
        return Answer(None, first.fails_at, posterior.of_no_edge, posterior, variation=posterior.variation)
    return best


def _samples(evidence: Evidence) -> list[Sample]:
    """Return the passes and the failures that count. A prompt that is sent again is no new pass."""
    seen = evidence.observations
    passes = [seen[index] for index in evidence.passed if seen[index].purpose != Purpose.SAME_PROMPT]
    if evidence.per_boot:
        passes = list({(each.value, each.boot): each for each in reversed(passes)}.values())
    return [
        *(Sample(each.value, each.boot, each.fresh, False) for each in passes),
        *(Sample(failure.value, seen[failure.index].boot, failure.fresh, True) for failure in evidence.failures),
    ]


def _first_edge(evidence: Evidence, samples: list[Sample], prior: Prior, live: int | None, failing: set[int]) -> Answer:
    """Return the lowest edge of values that have each only passed or only failed, weighed by its own two sides."""
    edges = shape.edges(shape.runs_of(evidence.passing_values, failing))
    if not edges:
        # Where later builds no longer start, the last one that fails is the one to confirm.
        step = -1 if evidence.problem.versions and ends.first_without_answer(evidence, 1) is not None else 1
        posterior = Posterior(samples, prior, live, step)
        return Answer(None, min(failing) if step > 0 else max(failing), posterior.of_no_edge, posterior)
    edge = edges[0]
    sides = {*edge.passing, *edge.failing}
    posterior = Posterior([sample for sample in samples if sample.value in sides], prior, live, edge.step)
    return Answer(edge.passes_at, edge.fails_at, posterior.of_edge(edge.passes_at, edge.fails_at), posterior)


def _best_fitting(samples: list[Sample], prior: Prior, live: int | None, highest_failure: int) -> Posterior:
    """Return the posterior for large values failing or, if the largest only pass, for the shape that fits best."""
    rising = Posterior(samples, prior, live)
    within = [sample for sample in samples if sample.value <= highest_failure]
    if len(within) == len(samples):
        return rising
    falling, window = Posterior(samples, prior, live, -1), Posterior(within, prior, live)
    fits = [(rising, 0.0), (falling, _LOG_PRIOR["small values fail"]), (window, _LOG_PRIOR["a window"])]
    return max(fits, key=lambda pair: pair[0].log_fit + pair[1])[0]


def _brackets(evidence: Evidence, failing: set[int], direction: int) -> Iterator[tuple[int | None, int]]:
    """Yield each failing value that follows a passing one, and the first failing value in any case.

    Its passing side is as far off as the tolerance allows.
    """
    passed: list[int] = []
    is_next = True
    for value in sorted(evidence.passing_values | failing, reverse=direction < 0):
        if value in failing and is_next:
            near = (each for each in passed if abs(value - each) <= evidence.problem.tolerance)
            yield next(near, passed[-1] if passed else None), value
        is_next = value in evidence.passing_values
        if is_next:
            passed.append(value)


def _edge(posterior: Posterior, passes_at: int | None, fails_at: int) -> Answer:
    confidence = 0 if passes_at is None else posterior.of_edge(passes_at, fails_at)
    return Answer(passes_at, fails_at, confidence, posterior, variation=posterior.variation)
