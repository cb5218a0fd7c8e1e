"""How much a budget lends, what its boots count against, and which error ends the work."""

import pytest

from harness.runner.budget import SHARE_USED, Budget, LimitReachedError, Share, ShareUsedError


@pytest.mark.parametrize(
    ("boots", "spent", "share", "lent"),
    [
        (None, 5, Share(), None),
        (None, 5, Share(most_boots=7, part=1 / 3), 7),
        (30, 0, Share(most_boots=7, part=1 / 3), 7),
        (30, 18, Share(most_boots=7, part=1 / 3), 4),
        (4, 0, Share(most_boots=7, part=1 / 3), 2),
        (4, 3, Share(most_boots=7, part=1 / 3), 1),
        (4, 4, Share(most_boots=7, part=1 / 3), 0),
        (30, 0, Share(most_boots=1), 1),
        (30, 0, Share(boots_kept=4), 26),
        (3, 0, Share(boots_kept=4), 0),
    ],
)
def test_the_boots_of_a_share(boots, spent, share, lent):
    budget = Budget(boots)
    budget.spend(spent)
    with budget.lend(share) as found:
        assert (found.boots_left, budget.usable_boots) == (lent, lent)


@pytest.mark.parametrize(("seconds", "lent"), [(None, None), (3000, pytest.approx(1000, abs=10))])
def test_the_time_of_a_share(seconds, lent):
    with Budget(seconds=seconds).lend(Share(part=1 / 3)) as share:
        assert share.seconds_left == lent


def test_a_boot_counts_once_against_each_lender_and_the_rest_of_a_share_comes_back():
    budget = Budget(10)
    with budget.lend(Share(5)) as share, share.lend(Share(3)) as inner:
        budget.spend(1)
        share.spend(1)
        assert (budget.boots_left, share.boots_left, inner.boots_left) == (8, 3, 1)
    assert budget.usable_boots == 8


@pytest.mark.parametrize(
    ("limits", "said"),
    [
        ({"boots": 2, "as_typed": True}, "--max-boots 2 was reached"),
        ({"boots": 2}, "--max-boots was reached"),
        ({"seconds": 0, "as_typed": True}, "--max-time of 0 s was reached"),
        ({"seconds": 0}, "--max-time was reached"),
    ],
)
def test_a_spent_budget_ends_the_run_even_while_it_has_lent_a_share(limits, said):
    budget = Budget(**limits)
    budget.spend(2)
    with budget.lend(Share()), pytest.raises(LimitReachedError, match=f"^{said}$"):
        boot(budget)


@pytest.mark.parametrize("spent", [Share(most_boots=0), Share(part=0)])
def test_a_spent_share_ends_only_a_part_of_the_lenders_run_but_all_of_its_own(spent):
    budget = Budget(10, 3000)
    with budget.lend(spent) as share:
        budget.require_time()  # a probe that has begun goes on
        with pytest.raises(ShareUsedError):
            boot(budget)
        with pytest.raises(LimitReachedError, match=SHARE_USED):
            boot(share)
    assert not budget.finishes_within(spent, lambda: boot(budget))
    assert budget.finishes_within(Share(), lambda: boot(budget))


def boot(budget):
    budget.require_probe()
    budget.require_boot()
