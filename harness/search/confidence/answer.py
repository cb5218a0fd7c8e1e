"""The answer that the evidence favours so far: an edge, a band or neither, with its probability."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from harness.base.terms import Variation
from harness.records.problem import Purpose
from harness.search import hints
from harness.search.confidence.explanations import Prior, Try
from harness.search.confidence.posterior import Posterior
from harness.search.evidence.tally import Evidence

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

    def is_on_failing_side(self, value: int) -> bool:
        """Return True for the first failing value and all beyond it."""
        return (value - self.fails_at) * self.direction >= 0


def best_answer(evidence: Evidence, imagined: Sequence[Try] = ()) -> Answer:
    """Return the likeliest answer: an edge between two values, a band (an edge that moves), or no clean value.

    `imagined` are failures that have not happened, to see what the answer would be if they did.
    """
    tries = [*_tries(evidence), *imagined]
    prior = Prior(evidence.axis.rungs, hints.predictions(evidence), evidence.steady)
    failing = {each.value for each in tries if each.failed}
    if not evidence.values.mixed:  # no value has both passed and failed
        return _first_edge(evidence, tries, prior, failing)
    posterior = _best_fitting(tries, prior, evidence.live_boot, max(failing))
    edges = [_edge_between(posterior, *ends) for ends in _possible_edges(evidence, failing, posterior.direction)]
    first, best = edges[0], max(edges, key=lambda edge: edge.confidence)
    # A band must be likelier than not, and either beat the best exact edge or be nearly sure.
    is_band = posterior.of_band > min(max(best.confidence, 0.5), _SURELY_A_BAND)
    if is_band and first.passes_at is not None:
        return _as_band(evidence, first)
    if posterior.of_no_edge > best.confidence:
        return replace(first, passes_at=None, confidence=posterior.of_no_edge)
    return best


def _as_band(evidence: Evidence, edge: Answer) -> Answer:
    """Turn the answer for the first failing value into a band, an edge that moves, which starts there.

    Its passing side is the nearest value before it that passed. Its confidence is the probability that the edge moves
    or, if the two sides are neighbours and this is higher, that the failures start exactly there.
    """
    passing_before = (value for value in evidence.values.passing if not edge.is_on_failing_side(value))
    nearest = max(passing_before, key=lambda value: value * edge.direction)
    is_exact = edge.passes_at == edge.fails_at - edge.direction
    confidence = max(edge.posterior.of_band, edge.confidence if is_exact else 0)
    return replace(edge, passes_at=nearest, confidence=confidence, is_band=True)


def _tries(evidence: Evidence) -> list[Try]:
    """Return the passes and the failures that count. A prompt that is sent again is no new pass."""
    probes = evidence.probes
    passes = [probes[index] for index in evidence.passed if probes[index].purpose != Purpose.SAME_PROMPT]
    if evidence.per_boot:  # only the first pass of each value on each boot
        passes = list({(probe.value, probe.boot): probe for probe in reversed(passes)}.values())
    return [
        *(Try(probe.value, probe.boot, probe.fresh, failed=False) for probe in passes),
        *(Try(failure.value, probes[failure.index].boot, failure.fresh, failed=True) for failure in evidence.failures),
    ]


def _first_edge(evidence: Evidence, tries: list[Try], prior: Prior, failing: set[int]) -> Answer:
    """Return the answer where no value has both passed and failed: the lowest place at which the outcome changes.

    Its confidence uses only the tries in the passing and the failing stretch that meet there. If every value has
    failed, the answer has no passing side. `failing` are the values that failed.
    """
    values = replace(evidence.values, failing=failing)
    if not values.edges:
        direction = evidence.axis.direction_without_edge(values)
        posterior = Posterior(tries, prior, evidence.live_boot, direction)
        return Answer(None, min(failing) if direction > 0 else max(failing), posterior.of_no_edge, posterior)
    edge = values.edges[0]
    sides = {*edge.passing, *edge.failing}
    posterior = Posterior([each for each in tries if each.value in sides], prior, evidence.live_boot, edge.direction)
    return Answer(edge.passes_at, edge.fails_at, posterior.of_edge(edge.passes_at, edge.fails_at), posterior)


def _best_fitting(tries: list[Try], prior: Prior, live_boot: int | None, highest_failure: int) -> Posterior:
    """Return the posterior of the shape that best fits the tries: large values fail, small ones do, or a window does.

    The last two are considered only if a value above `highest_failure` has passed. A window is weighed as large values
    failing, without the passes above it.
    """
    rising = Posterior(tries, prior, live_boot)
    up_to_last_failure = [each for each in tries if each.value <= highest_failure]
    if len(up_to_last_failure) == len(tries):
        return rising
    falling = Posterior(tries, prior, live_boot, direction=-1)
    window = Posterior(up_to_last_failure, prior, live_boot)
    log_priors = {rising: 0.0, falling: _LOG_PRIOR["small values fail"], window: _LOG_PRIOR["a window"]}
    return max(log_priors, key=lambda posterior: posterior.log_fit + log_priors[posterior])


def _possible_edges(evidence: Evidence, failing: set[int], direction: int) -> Iterator[tuple[int | None, int]]:
    """Yield (passes_at, fails_at) for each place where the edge may lie, going toward the failing side.

    `fails_at` is a failing value that follows a passing one, or the first value of all. `passes_at` is the farthest
    earlier pass within the tolerance, or else the nearest, or None if there is none.
    """
    passed: list[int] = []
    follows_a_pass = True  # or is the first of all
    for value in sorted(evidence.values.passing | failing, reverse=direction < 0):
        if value in failing and follows_a_pass:
            near = (each for each in passed if abs(value - each) <= evidence.axis.tolerance)
            yield next(near, passed[-1] if passed else None), value
        follows_a_pass = value in evidence.values.passing
        if follows_a_pass:
            passed.append(value)


def _edge_between(posterior: Posterior, passes_at: int | None, fails_at: int) -> Answer:
    """Return the answer that the edge lies between these two values."""
    confidence = 0 if passes_at is None else posterior.of_edge(passes_at, fails_at)
    return Answer(passes_at, fails_at, confidence, posterior, variation=posterior.variation)
