"""Shrinking a list to the items that a failure needs."""

from hypothesis import given, strategies as st

from harness.search.shrink import fewest_that_fail


@given(st.sets(st.integers(0, 49), min_size=1, max_size=5))
def test_shrinking_finds_just_the_needed_items(needed):
    tried = set()

    def fails(some):
        tried.add(tuple(some))
        return needed <= set(some)

    assert fewest_that_fail(range(50), fails) == sorted(needed)
    assert len(tried) <= 8 * len(needed)
