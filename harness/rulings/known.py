"""What "known" means on a night: that one bug, where it was, and nothing else.

A pattern such as `{exception: IndexError}` fits many bugs. The first night on which it fits says which one is meant.
Anything worse is red on every night, until someone deals with it by changing what the scenario says.
"""

from collections.abc import Sequence

from harness.base.terms import Conclusion
from harness.logs.bug import Bug
from harness.records.failure import Failure
from harness.records.followups import Effect, Reason, Retest, Why
from harness.records.hunt import Find, Hunt, Trigger
from harness.records.result import Comparison, Finding
from harness.rulings.comparisons import is_an_answer, same_place, since
from harness.rulings.coverage import gaps
from harness.scenario.schema import FailurePattern

Ruled = tuple[Comparison, Reason | None]


def are_named(failures: Sequence[Failure], patterns: Sequence[FailurePattern]) -> bool:
    """Return True if each failure can be paired with a different pattern that it fits. A pattern stands for one bug.

    It tries each fitting pattern for the first failure, and then pairs the other failures with the other patterns.
    """
    if not failures:
        return True
    fitting = (index for index, pattern in enumerate(patterns) if Bug(failures[0]).fits(pattern))
    return any(are_named(failures[1:], [*patterns[:index], *patterns[index + 1 :]]) for index in fitting)


def rule_on_night(earlier: Sequence[Finding], now: Finding) -> Ruled:
    """Judge tonight's finding of a scenario that marks its bug as `known`. Return the outcome, and a reason if any.

    It is KNOWN only for the same bug in the same place, with nothing left untested. `earlier` are the variant's
    findings since `known` was written, oldest first. The baseline among them shows which bug is meant, and where.
    """
    baseline, is_gone = _baseline_of(earlier)
    tonights_outcome = now.outcome or Comparison.NOT_TESTED
    if not now.saw_failure:
        may_be_fixed_tonight = not is_gone and tonights_outcome != Comparison.SKIPPED
        if baseline and may_be_fixed_tonight:
            return since(baseline, now), None
        return tonights_outcome, None
    if not now.known:
        return Comparison.DIFFERENT_FAILURE, None
    if is_gone:
        return Comparison.REGRESSED, Reason(why=Why.RETURNED)
    if baseline and (reason := another_bug(baseline, now)):
        return Comparison.DIFFERENT_FAILURE, reason
    if now.conclusion == Conclusion.INCONCLUSIVE or gaps(now):
        return Comparison.NOT_TESTED, None
    if baseline and not same_place(baseline, now):
        return Comparison.BOUNDARY_MOVED, _why_worse(baseline, now)
    return Comparison.KNOWN, None


def _why_worse(first: Finding, now: Finding) -> Reason | None:
    """Return the reason to fail a night on which a known bug's boundary has moved, or None if the bug is now milder."""
    if _is_milder(first, now):
        return None
    return Reason(why=Why.WORSE, at={first.axis: first.fails_at} if first.axis else {})


def another_bug(first: Finding, now: Finding, *, may_move: bool = False) -> Reason | None:
    """Return a reason if the failure of `now` is not shown to be the same bug as that of `first`, and otherwise None.

    Where the logs cannot tell, two failures must begin at the same value to be one bug. That is not asked with
    `may_move`, or if either search was inconclusive. A finding without a failure gives None.
    """
    if not (first.failure and now.failure):
        return None
    ignore_place = may_move or Conclusion.INCONCLUSIVE in (first.conclusion, now.conclusion)
    if Bug(first.failure).is_shown_in(now.failure, same_place=ignore_place or same_place(first, now)):
        return None
    return Reason(why=Why.ANOTHER_BUG, tried=Retest(effect=Effect.OTHER_FAILURE, failure=first.failure))


def _baseline_of(nights: Sequence[Finding]) -> tuple[Finding | None, bool]:
    """Return the baseline of a scenario's `known` bug, and whether a night has shown the bug to be gone.

    `nights` are a variant's earlier findings, oldest first. The baseline is the first that met the known bug, or None.
    A later one replaces it if it shows that bug milder, or if the baseline's search was inconclusive.
    """
    baseline = None
    is_gone = False
    for night in nights:
        if not night.saw_failure:
            is_gone |= is_an_answer(night, baseline) and not gaps(night)
        elif night.known and (baseline is None or _supersedes(night, baseline)):
            baseline = night
    return baseline, is_gone


def _supersedes(night: Finding, first: Finding) -> bool:
    """Return True if a night shows the same bug as `first`, and either shows it milder or `first` had no answer."""
    says_more = first.conclusion == Conclusion.INCONCLUSIVE or _is_milder(first, night)
    return says_more and not another_bug(first, night)


def _is_milder(before: Finding, now: Finding) -> bool:
    """Return True if a bug's boundary has moved so that more values pass, including the one that used to fail first.

    Whole numbers are compared by size. Any other value must have been tested now, and have passed.
    """
    if same_place(before, now) or now.conclusion not in {Conclusion.BOUNDARY, Conclusion.BAND}:
        return False
    if type(before.fails_at) is not int or type(now.passes_at) is not int:
        return any(row.value == before.fails_at and row.passes and not row.failures for row in now.tested)
    if before.passes_at is not None and before.small_values_fail != now.small_values_fail:
        return False
    return bool(now.passes_at <= before.fails_at if now.small_values_fail else now.passes_at >= before.fails_at)


def known_finds(finds: Sequence[Find], patterns: Sequence[FailurePattern], earlier: Sequence[Hunt]) -> set[int]:
    """Return the numbers of those failures of a hunt (`finds`) that the scenario's `known` patterns excuse.

    A pattern excuses only one bug: the first that it ever fitted. `earlier` are the hunts since it was written.
    """
    known: set[int] = set()
    for pattern in patterns:
        fitting = [find for find in finds if Bug(find.failure).fits(pattern)]
        known_bug = _bug_meant_by(pattern, earlier, fitting)
        if known_bug:
            known |= {find.number for find in fitting if find is known_bug or is_one_bug(known_bug, find)}
    return known


def _bug_meant_by(pattern: FailurePattern, earlier: Sequence[Hunt], tonight: Sequence[Find]) -> Find | None:
    """Return the first failure of any hunt that a `known` pattern fitted, which is the one bug that it stands for.

    `earlier` has the earlier hunts, oldest first, and `tonight` the present hunt's failures that fit the pattern.
    Return None if it never fitted, or if a hunt has since shown that bug to be gone.
    """
    for start, hunt in enumerate(earlier):
        for find in hunt.finds:
            if Bug(find.failure).fits(pattern):
                is_gone = any(_shows_it_gone(later, find) for later in earlier[start:])
                return None if is_gone else find
    return tonight[0] if tonight else None


def is_one_bug(old: Find, new: Find) -> bool:
    """Return True if the logs show two finds to be one bug or, where they cannot tell, the same traffic does."""
    return Bug(old.failure).is_shown_in(new.failure, same_place=_overlap(old.trigger, new.trigger))


def _shows_it_gone(hunt: Hunt, find: Find) -> bool:
    """Return True if a hunt must have sent the traffic that sets off a bug (`find`), and did not meet that bug.

    A complete hunt sends every pair of request options and sizes. So it shows nothing about a bug whose trigger is
    unknown, or needs more than two of them together.
    """
    trigger = find.trigger
    # The sum is how many things must come together: the options of each of its requests, and its sizes.
    if trigger is None or sum(map(len, trigger.options)) + len(trigger.sizes) > 2:
        return False
    variant_coverage = [each for each in hunt.coverage if each.variant == find.variant]
    is_complete = any(each.covered and not (each.not_reached or each.trouble) for each in variant_coverage)
    return is_complete and not any(Bug(find.failure).may_be(each.failure) for each in hunt.finds)


def _overlap(one: Trigger | None, other: Trigger | None) -> bool:
    """Return True if one request could meet both triggers, each being the traffic that sets off a bug.

    They must need the same request options and limit the same sizes, and their ranges of each size must overlap.
    """
    if not (one and other and one.options == other.options and one.sizes.keys() == other.sizes.keys()):
        return False
    pairs = ((span, other.sizes[name]) for name, span in one.sizes.items())
    return all(ours.holds(theirs.low) or theirs.holds(ours.low) for ours, theirs in pairs)
