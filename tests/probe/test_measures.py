"""The measures that come from the server's counters."""

from harness.probe.measuring import difference, measures


def test_counters_that_fell_measure_nothing():
    assert difference({"generated": 9, "drafted": 4}, {"generated": 1, "drafted": 8}) == {}
    assert measures({"old_cache_hits": 16, "old_cache_queries": 64}).cache_hit_rate == 0.25
