"""Whole runs whose boundary lies at one of the server's own sizes."""

from tests.support import DRAFT, boundary

BUDGET = {"args": {"max-num-batched-tokens": 110}}


def test_a_boundary_at_the_token_budget_takes_two_boots(rig):
    result = rig.run("prompt > 110", server=BUDGET, ladder={"prompt_tokens": [10, 5000]})
    (finding,) = result.findings
    assert (*boundary(finding), result.boots) == ("boundary", 110, 111, True, 2)
    assert finding.matches == "111 prompt > the token budget of 110 (max-num-batched-tokens)"


def test_a_boundary_elsewhere_names_no_limit(rig):
    finding = rig.find("prompt > 113", server=BUDGET)
    assert (finding.fails_at, finding.matches) == (114, None)


def test_a_boundary_in_k_is_matched_after_the_search(rig):
    finding = rig.find("k > 10", server=DRAFT | BUDGET, ladder={"num_speculative_tokens": [9, 12]})
    assert finding.matches == "100 prompt + 11 for drafting > the token budget of 110 (max-num-batched-tokens)"


def test_a_boundary_in_the_budget_itself_is_matched_with_the_prompt(rig):
    ladder = {"server.args.max-num-batched-tokens": [98, 101]}
    finding = rig.find("prompt > int(flags['max-num-batched-tokens'])", ladder=ladder)
    assert (finding.passes_at, finding.fails_at) == (100, 99)
    assert finding.matches == "100 prompt > the token budget of 99 (max-num-batched-tokens)"
