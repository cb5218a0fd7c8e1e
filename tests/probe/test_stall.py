"""How long a server may be silent before it counts as hung."""

from harness.probe.stall import Prefills


def test_the_allowance_for_a_prefill_follows_what_was_measured():
    prefills = Prefills()
    assert prefills.allowance(350_000) == 1750
    prefills.learn(8_000, 4)
    prefills.learn(120_000, 80)
    assert prefills.allowance(8_000) == 8
    assert prefills.allowance(100_000) == 160
    assert 700 < prefills.allowance(350_000) < 900
