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
    """Return True if each failure fits a pattern of its own. A pattern stands for one bug."""
    if not failures:
        return True
    fitting = (index for index, pattern in enumerate(patterns) if Bug(failures[0]).fits(pattern))
    return any(are_named(failures[1:], [*patterns[:index], *patterns[index + 1 :]]) for index in fitting)


def rule_on_night(earlier: Sequence[Finding], now: Finding) -> Ruled:
    """Rule on a variant whose scenario has `known`. `earlier` are its findings since that was written, oldest first."""
    first, is_gone = _state_after(earlier)
    own = now.outcome or Comparison.NOT_TESTED
    if not now.saw_failure:
        may_be_fixed_tonight = not is_gone and own != Comparison.SKIPPED
        if first and may_be_fixed_tonight:
            return since(first, now), None
        return own, None
    if not now.known:
        return Comparison.DIFFERENT_FAILURE, None
    if is_gone:
        return Comparison.REGRESSED, Reason(why=Why.RETURNED)
    if first and (reason := another_bug(first, now)):
        return Comparison.DIFFERENT_FAILURE, reason
    if now.conclusion == Conclusion.INCONCLUSIVE or gaps(now):
        return Comparison.NOT_TESTED, None
    if first and not same_place(first, now):
        return Comparison.BOUNDARY_MOVED, _why_worse(first, now)
    return Comparison.KNOWN, None


def _why_worse(first: Finding, now: Finding) -> Reason | None:
    """Return the reason to fail the night for a known bug whose edge has moved, or None if it has become milder."""
    if _is_milder(first, now):
        return None
    return Reason(why=Why.WORSE, at={first.axis: first.fails_at} if first.axis else {})


def another_bug(first: Finding, now: Finding, *, may_move: bool = False) -> Reason | None:
    """Return why a failure is not shown to be the one of an earlier finding, or None if it is."""
    if not (first.failure and now.failure):
        return None
    has_no_place = may_move or Conclusion.INCONCLUSIVE in (first.conclusion, now.conclusion)
    if Bug(first.failure).is_shown_in(now.failure, same_place=has_no_place or same_place(first, now)):
        return None
    return Reason(why=Why.ANOTHER_BUG, tried=Retest(effect=Effect.OTHER_FAILURE, failure=first.failure))


def _state_after(nights: Sequence[Finding]) -> tuple[Finding | None, bool]:
    """Return the finding that says which bug `known` means and where it begins, and whether it has gone since.

    `nights` are a variant's earlier findings, oldest first.
    """
    first = None
    is_gone = False
    for night in nights:
        if not night.saw_failure:
            is_gone |= is_an_answer(night, first) and not gaps(night)
        elif night.known and (first is None or _supersedes(night, first)):
            first = night
    return first, is_gone


def _supersedes(night: Finding, first: Finding) -> bool:
    """Return True if a night shows the same bug as `first`, and either shows it milder or `first` had no answer."""
    says_more = first.conclusion == Conclusion.INCONCLUSIVE or _is_milder(first, night)
    return says_more and not another_bug(first, night)


def _is_milder(before: Finding, now: Finding) -> bool:
    """Return True if the value at which a bug began now passes, and its edge has moved away from the passing side."""
    if same_place(before, now) or now.conclusion not in {Conclusion.BOUNDARY, Conclusion.BAND}:
        return False
    if type(before.fails_at) is not int or type(now.passes_at) is not int:
        return any(row.value == before.fails_at and row.passes and not row.failures for row in now.tested)
    if before.passes_at is not None and before.small_values_fail != now.small_values_fail:
        return False
    return bool(now.passes_at <= before.fails_at if now.small_values_fail else now.passes_at >= before.fails_at)


def known_finds(finds: Sequence[Find], patterns: Sequence[FailurePattern], earlier: Sequence[Hunt]) -> set[int]:
    """Return the numbers of a hunt's finds that are known. `earlier` are the hunts since the patterns were written."""
    known: set[int] = set()
    for pattern in patterns:
        fitting = [find for find in finds if Bug(find.failure).fits(pattern)]
        meant = _bug_meant_by(pattern, earlier, fitting)
        if meant:
            known |= {find.number for find in fitting if find is meant or is_one_bug(meant, find)}
    return known


def _bug_meant_by(pattern: FailurePattern, earlier: Sequence[Hunt], tonight: Sequence[Find]) -> Find | None:
    """Return the first find that a pattern of `known` ever fitted, or None if a hunt has since shown it to be gone.

    `tonight` has the finds of the present hunt that fit the pattern.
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
    """Return True if a hunt sent what sets a bug off, and did not meet it. A whole hunt sends every pair."""
    trigger = find.trigger
    if trigger is None or sum(map(len, trigger.options)) + len(trigger.sizes) > 2:
        return False
    own = [each for each in hunt.coverage if each.variant == find.variant]
    is_whole = any(each.covered and not (each.not_reached or each.trouble) for each in own)
    return is_whole and not any(Bug(find.failure).may_be(each.failure) for each in hunt.finds)


def _overlap(one: Trigger | None, other: Trigger | None) -> bool:
    """Return True if two triggers have the same options and numbers, and some request has both."""
    if not (one and other and one.options == other.options and one.sizes.keys() == other.sizes.keys()):
        return False
    pairs = ((span, other.sizes[name]) for name, span in one.sizes.items())
    return all(ours.holds(theirs.low) or theirs.holds(ours.low) for ours, theirs in pairs)
