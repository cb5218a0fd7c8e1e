"""The checks of a reply's text, and the comparison with a control."""

import pytest

from harness.probe.control import reference
from harness.probe.traffic.checks import check_degenerate
from harness.probe.traffic.reply import Reply
from harness.probe.traffic.trouble import TroubleError
from harness.records.outcome import Output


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
    answer = Reply("0", None, True)
    answer.text, answer.generated = text, 16
    try:
        check_degenerate(answer)
    except TroubleError:
        assert is_degenerate
    else:
        assert not is_degenerate


def test_a_tool_call_is_output():
    answer = Reply("0", None, True)
    call = {"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    answer.add({"choices": [{"message": {"role": "assistant", "tool_calls": [call]}, "finish_reason": "tool_calls"}]})
    check_degenerate(answer)
    assert answer.text == 'weather{"city": "Oslo"}'
