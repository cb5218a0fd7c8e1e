"""Looks for the edges on a server that goes on after a failure, where a failing probe costs no boot.

That server has been changed, so its probes are no evidence. The edges that they show become hints, and the search then
tests them on stock servers, under the same rules as any other answer.
"""

from collections.abc import Sequence
from dataclasses import replace

from harness.records.problem import Hint, Problem, Purpose
from harness.search.confidence.answer import best_answer
from harness.search.evidence.tally import Evidence, read_evidence
from harness.search.phases import extent, luck, narrow
from harness.search.probes import NextProbe, Score, ScoredProbe

BOOTS = 3  # one to explore in, and two to confirm
_NARROWEST = 3  # tolerances. Across less, stock servers find the edge and confirm it in as few boots
_FAILURES = 3  # at the edge. They show most failures that come by chance
_MOST_PROBES = 300  # a periodic failure has any number of edges


def is_worthwhile(evidence: Evidence, probe: NextProbe) -> bool:
    """Return True if exploring should take the place of this probe, which needs a new stock server.

    The failure must be one that a server can go on after, with a wide gap to close and no prediction left to try.
    """
    goal, values = evidence.goal, evidence.values
    if goal.explored is not None or evidence.live or probe.purpose == Purpose.RUNG or values.mixed:
        return False
    if not (goal.follows_hints and evidence.axis.shares_server and evidence.wanted):
        return False
    is_recoverable = all(evidence.probes[each.index].recoverable and not each.late for each in evidence.failures)
    wide = [edge for edge in values.edges if edge.width > _NARROWEST * evidence.axis.tolerance]
    is_predicted = any(
        edge.passes_at <= hint.above and hint.at_most <= edge.fails_at for edge in wide for hint in goal.predictions
    )
    return is_recoverable and bool(wide) and not is_predicted


def decide(
    problem: Problem, stock: Sequence[ScoredProbe], tried: Sequence[ScoredProbe]
) -> NextProbe | tuple[Hint, ...]:
    """Return the next probe for the server that recovers, or the edges that it has shown.

    `stock` are the search's own probes, and `tried` are those on that server. There are no edges if it was lost, or if
    a value has both passed and failed: whether chance or the change is the cause, only stock servers can tell.
    """
    if len(tried) >= _MOST_PROBES or (tried and tried[-1].fatal):
        return ()
    evidence = read_evidence(replace(problem, wait=0), [*stock, *tried], live=bool(tried))
    if evidence.values.mixed or sum(each.outcome == Score.LOST for each in tried) > 1:
        return ()
    probe = narrow.next_probe(evidence) or extent.try_exception(evidence) or _repeat_sides(evidence)
    if isinstance(probe, NextProbe):
        return replace(probe, fresh=False)
    return tuple(Hint(edge.passes_at, edge.fails_at) for edge in evidence.values.edges)


def _repeat_sides(evidence: Evidence) -> NextProbe | None:
    """Return a repeat of one side of the first edge, until neither is likely to be luck."""
    answer = best_answer(evidence)
    if evidence.fails[answer.fails_at] < _FAILURES and evidence.can_probe(answer.fails_at):
        return NextProbe(answer.fails_at, Purpose.REPEAT)
    return luck.repeat_passing_side(evidence, answer)
