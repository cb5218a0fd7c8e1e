"""Rules on one variant of a night, in the light of the nights before it.

What a scenario accepts holds from the night on which someone wrote it. So each ruling looks back only as far as the
keys that it rests on were as they are now, and changing one of them is how a red night is dealt with.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

from harness.probe.measuring import total
from harness.records.followups import Reason, Ruling, Why
from harness.records.result import Comparison, Finding, ValueRow
from harness.rulings import drafting, known
from harness.rulings.comparisons import is_telling
from harness.runs.past_runs import PastFinding
from harness.runs.trends import runs_before
from harness.scenario.speculative import always_drafts
from harness.scenario.values import dig

# Other traffic has another boundary, and other text another acceptance.
_TRAFFIC = (("request",), ("workload",))
_OF_A_BUG = (("known",), ("look_for",), ("expect",), *_TRAFFIC)
_OF_DRAFTING = (("server", "model"), ("server", "speculative"), ("variants",), *_TRAFFIC)
_GREEN = {Comparison.AS_EXPECTED, Comparison.KNOWN}


def rule_on(record: PastFinding, past: Sequence[PastFinding], *, on_cluster: bool = False) -> known.Ruled:
    """Return a finding's outcome in a suite, and the reason if only the earlier nights show it."""
    now, earlier = record.finding, runs_before(record, past)
    if now.outcome == Comparison.SKIPPED:
        return _of_a_skip(record, earlier, on_cluster=on_cluster)
    if _is_fixed_by_not_drafting(now):
        return Comparison.DRAFTING_STOPPED, None
    alike = [each for each in earlier if each.hardware == record.hardware]
    outcome, reason = _of_its_bug(record, _since_last_edit(alike, record, _OF_A_BUG))
    if outcome in _GREEN and (stopped := _lost_drafting(record, _since_last_edit(alike, record, _OF_DRAFTING))):
        outcome = Comparison.NOT_TESTED if stopped.ruling == Ruling.NOT_TESTED else Comparison.DRAFTING_STOPPED
        return outcome, stopped
    return outcome, reason


def _of_a_skip(record: PastFinding, earlier: Sequence[PastFinding], *, on_cluster: bool) -> known.Ruled:
    """Count a skipped scenario as not tested if it used to run here.

    Another kind of machine may share the history, and never have had what the scenario needs.
    """
    if any(is_telling(each.finding) and (on_cluster or each.cpu == record.cpu) for each in earlier):
        return Comparison.NOT_TESTED, Reason(why=Why.RAN_BEFORE, detail=record.finding.reason or "")
    return Comparison.SKIPPED, None


def _is_fixed_by_not_drafting(finding: Finding) -> bool:
    """Return True if a known failure has gone along with the drafting, though speculation is still on."""
    objection = finding.objection
    if objection is None or finding.as_expected is not None:
        return False
    return objection.ruling == Ruling.DRAFTING_COLLAPSED and objection.why != Why.SPECULATION_OFF


def _of_its_bug(record: PastFinding, earlier: Sequence[Finding]) -> known.Ruled:
    """Hold a failure that `known` or `expect` accepts to the one bug that they first met."""
    now, outcome = record.finding, record.finding.outcome or Comparison.NOT_TESTED
    if now.as_expected is None and dig(record.settings, "known"):
        return known.rule_on_night(earlier, now)
    first = next((each for each in earlier if each.as_expected and each.failure), None)
    reason = first and outcome == Comparison.AS_EXPECTED and known.another_bug(first, now, may_move=True)
    return (Comparison.DIFFERENT_FAILURE, reason) if reason else (outcome, None)


def _lost_drafting(record: PastFinding, earlier: Sequence[Finding]) -> Reason | None:
    """Return how drafting has collapsed since the last night on which it was sound, or None if it has not."""
    draft = dig(record.settings, "server", "speculative")
    drafted = [each for each in earlier if any(row.drafting for row in each.tested)]
    sound: Finding | None = None
    for finding in (*drafted, record.finding):
        collapses = map(drafting.collapse, _draftings(sound, finding, draft))
        reason = next(filter(None, collapses), None)
        if reason is None:
            sound = finding
    return reason


def _draftings(before: Finding | None, now: Finding, draft: Any) -> Iterator[drafting.Drafting]:
    """Yield the drafting of two nights at each value that both served, and then at all values together."""
    old = {repr(row.value): row.drafting for row in _served(before)}
    rows = _served(now)
    for row in rows:
        was = old.get(repr(row.value), {})
        if "drafts" in was and drafting.can_tell(was):
            yield drafting.Drafting(was, row.drafting, at={now.axis: row.value} if now.axis else {})
    all_before, all_now = total(old.values()), total(row.drafting for row in rows)
    if rows and ("drafts" in all_now or "drafts" in all_before):
        yield drafting.Drafting(all_before, all_now, bool(draft) and always_drafts(draft))


def _served(finding: Finding | None) -> list[ValueRow]:
    return [row for row in finding.tested if row.passes] if finding else []


def _since_last_edit(
    earlier: Sequence[PastFinding], record: PastFinding, keys: Sequence[tuple[str, ...]]
) -> list[Finding]:
    """Return the findings since any of these keys was last changed, oldest first."""

    def values(settings: Mapping[str, Any] | None) -> list[Any]:
        return [dig(settings, *key) for key in keys]

    def is_unchanged(each: PastFinding) -> bool:
        return each.settings is None or values(each.settings) == values(record.settings)

    return [each.finding for each in takewhile(is_unchanged, reversed(earlier))][::-1]
