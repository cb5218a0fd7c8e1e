"""Repeats a passing value on the server that is up, since that costs no boot and shows whether it passed by luck."""

from harness.records.problem import Purpose
from harness.search.confidence.answer import Answer, best_answer
from harness.search.confidence.explanations import ANOTHER_BOOT, Try
from harness.search.evidence.tally import Evidence
from harness.search.probes import NextProbe

# Such passes are taken until luck is this unlikely, so that no one kind of fault uses up the whole margin.
_LUCK = 0.002
_MOST_LIVE_PASSES = 16  # a value that fails 3 times in 10 passes this often about once in 300


def repeat_passing_side(evidence: Evidence, answer: Answer) -> NextProbe | None:
    """Return a repeat of the answer's passing value on the live server, or None if it has passed often enough.

    That is `repeats` times, and more while its passes may be luck. There is no repeat if it would cost a boot, if a try
    is a whole boot (`per_boot`), or if the failure is a refusal (`certain`), which never comes by chance.
    """
    value = answer.passes_at
    if value is None or evidence.per_boot or evidence.certain:
        return None
    if not evidence.is_live_at(value) or not evidence.can_probe(value):
        return None
    passes = evidence.passes[value]
    may_be_luck = passes < _MOST_LIVE_PASSES and answer.posterior.of_luck(value) > _LUCK
    return NextProbe(value, Purpose.REPEAT) if may_be_luck or passes < evidence.goal.repeats else None


def repeat_before(evidence: Evidence, value: int) -> NextProbe | None:
    """Return a repeat of the passing value just below `value`, to send before `value` kills the server. Or None.

    If `value` fails, the boundary is found, and the passing side will need repeats. They cost no boot now. So this
    imagines that failure, here and on another boot, and asks whether the passing side would then need more.
    """
    passes_at = max((each for each in evidence.values.passing if each < value), default=None)
    if passes_at is None or value - passes_at > evidence.axis.tolerance or not evidence.passed_fresh(passes_at):
        return None
    if evidence.values.mixed or evidence.live_boot is None or not evidence.is_live_at(value):
        return None
    fails_here = Try(value, evidence.live_boot, fresh=False, failed=True)
    fails_again = Try(value, ANOTHER_BOOT, fresh=True, failed=True)
    answer = best_answer(evidence, imagined=[fails_here, fails_again])
    return repeat_passing_side(evidence, answer) if answer.passes_at == passes_at else None
