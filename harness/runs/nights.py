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
_BUG_KEYS = (("known",), ("look_for",), ("expect",), *_TRAFFIC)
_DRAFTING_KEYS = (("server", "model"), ("server", "speculative"), ("variants",), *_TRAFFIC)
_GREEN = {Comparison.AS_EXPECTED, Comparison.KNOWN}


def rule_on(record: PastFinding, past: Sequence[PastFinding], *, on_cluster: bool = False) -> known.Ruled:
    """Return a finding's outcome in a nightly suite, and the reason if only the earlier nights in `past` show it.

    An accepted failure must still be the same bug. A night that would be green must also still draft speculative tokens
    as it used to. Each check looks back over the nights on the same hardware, as far as the last edit of the scenario's
    keys that it rests on.
    """
    now, earlier = record.finding, runs_before(record, past)
    if now.outcome == Comparison.SKIPPED:
        return _rule_on_skip(record, earlier, on_cluster=on_cluster)
    if _is_fixed_by_not_drafting(now):
        return Comparison.DRAFTING_STOPPED, None
    same_hardware = [each for each in earlier if each.hardware == record.hardware]
    outcome, reason = _rule_on_bug(record, _since_last_edit(same_hardware, record, _BUG_KEYS))
    if outcome in _GREEN and (
        stopped := _lost_drafting(record, _since_last_edit(same_hardware, record, _DRAFTING_KEYS))
    ):
        outcome = Comparison.NOT_TESTED if stopped.ruling == Ruling.NOT_TESTED else Comparison.DRAFTING_STOPPED
        return outcome, stopped
    return outcome, reason


def _rule_on_skip(record: PastFinding, earlier: Sequence[PastFinding], *, on_cluster: bool) -> known.Ruled:
    """Return NOT_TESTED, with the reason, for a skipped scenario that used to run here. Otherwise return SKIPPED.

    Except on a cluster, "here" means on the same CPU: another kind of machine may share the history, and never have had
    what the scenario needs.
    """
    if any(is_telling(each.finding) and (on_cluster or each.cpu == record.cpu) for each in earlier):
        return Comparison.NOT_TESTED, Reason(why=Why.RAN_BEFORE, detail=record.finding.reason or "")
    return Comparison.SKIPPED, None


def _is_fixed_by_not_drafting(finding: Finding) -> bool:
    """Return True if a known failure only seems fixed because drafting has collapsed, though speculation is still on.

    The `objection` says why a run does not show a fix. This does not apply where `expect` has judged the finding.
    """
    objection = finding.objection
    if objection is None or finding.as_expected is not None:
        return False
    return objection.ruling == Ruling.DRAFTING_COLLAPSED and objection.why != Why.SPECULATION_OFF


def _rule_on_bug(record: PastFinding, earlier: Sequence[Finding]) -> known.Ruled:
    """Return a night's outcome and its reason, checking that an accepted failure is still the same bug.

    A scenario accepts a failure by `known` or by `expect`. Under `expect`, it is compared with the first of the
    `earlier` findings that failed as expected, and another bug gives DIFFERENT_FAILURE.
    """
    now, outcome = record.finding, record.finding.outcome or Comparison.NOT_TESTED
    if now.as_expected is None and dig(record.settings, "known"):
        return known.rule_on_night(earlier, now)
    first = next((each for each in earlier if each.as_expected and each.failure), None)
    reason = first and outcome == Comparison.AS_EXPECTED and known.another_bug(first, now, may_move=True)
    return (Comparison.DIFFERENT_FAILURE, reason) if reason else (outcome, None)


def _lost_drafting(record: PastFinding, earlier: Sequence[Finding]) -> Reason | None:
    """Return how speculative drafting has collapsed in this night's finding, or None if it has not.

    Each night, oldest first, is compared with the last one that had no collapse. So a collapse that lasts for several
    nights does not become the norm.
    """
    speculative = dig(record.settings, "server", "speculative")
    drafted = [each for each in earlier if any(row.drafting for row in each.tested)]
    last_sound: Finding | None = None
    for finding in (*drafted, record.finding):
        collapses = map(drafting.collapse, _drafting_comparisons(last_sound, finding, speculative))
        reason = next(filter(None, collapses), None)
        if reason is None:
            last_sound = finding
    return reason  # that of the last night, which is `record`'s


def _drafting_comparisons(before: Finding | None, now: Finding, speculative: Any) -> Iterator[drafting.Drafting]:
    """Yield the drafting counters of two nights, to compare: at each value that passed in both, then over all values.

    A value is left out if the earlier night has too little there to tell. `speculative` is the scenario's block of that
    name, which says whether its method drafts on every step.
    """
    before_by_value = {repr(row.value): row.drafting for row in _served(before)}
    rows = _served(now)
    for row in rows:
        counts_before = before_by_value.get(repr(row.value), {})
        if "drafts" in counts_before and drafting.can_tell(counts_before):
            yield drafting.Drafting(counts_before, row.drafting, at={now.axis: row.value} if now.axis else {})
    all_before, all_now = total(before_by_value.values()), total(row.drafting for row in rows)
    if rows and ("drafts" in all_now or "drafts" in all_before):
        yield drafting.Drafting(all_before, all_now, always_drafts=bool(speculative) and always_drafts(speculative))


def _served(finding: Finding | None) -> list[ValueRow]:
    return [row for row in finding.tested if row.passes] if finding else []


def _since_last_edit(
    earlier: Sequence[PastFinding], record: PastFinding, keys: Sequence[tuple[str, ...]]
) -> list[Finding]:
    """Return the `earlier` findings since any of these scenario keys last differed from `record`'s, oldest first.

    A run whose scenario was not kept counts as unchanged.
    """

    def values(settings: Mapping[str, Any] | None) -> list[Any]:
        return [dig(settings, *key) for key in keys]

    def is_unchanged(each: PastFinding) -> bool:
        return each.settings is None or values(each.settings) == values(record.settings)

    return [each.finding for each in takewhile(is_unchanged, reversed(earlier))][::-1]
