"""Silent failures: they bisect like crashes, and a weak model is not blamed on vLLM."""

import pytest

import harness
from harness.probe.reference import Output, reference
from harness.traffic.answer import Answer
from harness.traffic.checks import check_degenerate
from harness.traffic.trouble import TroubleError
from tests.support import DRAFT, boundary

LADDER = {"prompt_tokens": [300, 900]}
BUG = "k and prompt >= 777 and 'FIX' not in env"


@pytest.mark.parametrize(
    ("checks", "action", "kind", "most_boots"),
    [
        ({"needle": True}, "forget", "needle-missed", 3),
        ({"degenerate": True}, "babble", "degenerate-output", 3),
        ({"control": True}, "diverge", "differs-from-control", 8),
        ({"min_acceptance": "20%"}, None, "low-acceptance", 2),
    ],
)
def test_wrong_output_is_bisected_repeated_and_verified(rig, checks, action, kind, most_boots):
    env = {"STANDIN_ACCEPTED": f"1 if {BUG} else 7"}
    result = rig.run({"when": BUG, "do": action}, server=DRAFT, checks=checks, ladder=LADDER, env=env)
    (finding,) = result.findings
    assert (*boundary(finding), finding.failure.symptom, finding.failure.kind) == (
        "boundary",
        776,
        777,
        True,
        "wrong-output",
        kind,
    )
    assert (result.boots <= most_boots, finding.tested[-1].restarts, result.exit_status) == (True, 0, 1)
    assert (rig.repro().returncode, rig.repro(FIX="1").returncode) == (1, 0)
    assert [harness.verify(rig.out, {f"env.{name}": 1}).proofs[0].ruling for name in ("FIX", "OTHER")] == [
        "fixed",
        "still-fails",
    ]


@pytest.mark.parametrize(
    ("checks", "action"),
    [({"needle": True}, "forget"), ({"degenerate": True}, "babble"), ({"min_acceptance": 0.9}, None)],
)
def test_a_check_that_the_model_cannot_pass_at_all_blames_nothing(rig, checks, action):
    result = rig.run({"when": "True", "do": action}, server=DRAFT, checks=checks, ladder=LADDER)
    (finding,) = result.findings
    assert (finding.conclusion, finding.failure, result.exit_status) == ("inconclusive", None, 125)
    assert "nothing is blamed" in finding.reason
    assert not (rig.out / "repro.sh").exists()


@pytest.mark.parametrize(
    ("when", "conclusion", "said"),
    [("k", "always-fails", "the same request passes"), ("prompt >= 777", "boundary", "the model's own limit")],
)
def test_a_missed_needle_is_tried_again_without_speculation(rig, when, conclusion, said):
    result = rig.run({"when": when, "do": "forget"}, server=DRAFT, checks={"needle": True}, ladder=LADDER)
    assert (result.findings[0].conclusion, said in harness.render(result)) == (conclusion, True)


@pytest.mark.parametrize("fault", [{"when": "k", "do": "tip a tie"}, {"when": "k or n % 2", "do": "diverge"}])
def test_output_may_differ_as_much_as_the_control_does(rig, fault):
    result = rig.run(fault, server=DRAFT, checks={"control": True}, request={"api": "chat"}, ladder=LADDER)
    assert (result.findings[0].conclusion, result.boots <= 3) == ("no-failure", True)


def test_the_controls_own_wobble_widens_a_tie():
    a, b = (Output(ids=(1, 2, last), near=({1: 0, 7: gap}, {2: 0, 8: 1.2}, {})) for last, gap in ((3, 2.0), (4, 2.4)))
    assert reference({"0": a}, {"0": b}, 0.5) == {"0": {"tokens": [1, 2], "ties": [[1], [2, 8]]}}
    assert reference({"0": a}, {"0": a}, 0.5)["0"]["ties"][1] == [2]


@pytest.mark.parametrize(
    ("text", "is_degenerate"),
    [
        ("!" * 16, True),
        ("The answer is" + " the the" * 9 + " th", True),
        ("\ufffd\ufffda\ufffd b\ufffd\ufffd", True),
        ("", True),
        ("Title\n" + "-" * 20 + "\nSome ordinary prose follows the rule.", False),
        ("Well, that is hard to say, and I would rather not......", False),
    ],
)
def test_degenerate_output_is_told_from_prose(text, is_degenerate):
    answer = Answer("0", None, True)
    answer.text, answer.generated = text, 16
    try:
        check_degenerate(answer)
    except TroubleError:
        assert is_degenerate
    else:
        assert not is_degenerate
