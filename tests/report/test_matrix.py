"""The one table of a matrix, and what the title and the verdict say of its settings."""

import re

import harness
from tests.forked import command
from tests.support import DRAFT

K_BY_CACHING = {"ladder": {"num_speculative_tokens": [5, 15]}, "matrix": {"prefix_caching": [True, False]}}


def in_view(result):
    """Return a report's title, its verdict and the cells of its tables, as far as they are not folded."""
    text = harness.render(result).partition("<details>")[0]
    title, verdict, *_ = text.split("\n\n")
    rows = re.findall(r"(?m)^\| (?!---)(.*) \|$", text)
    return title, verdict, [[re.sub(r" \(.*|`", "", cell) for cell in row.split(" | ")] for row in rows]


def test_a_setting_that_makes_no_difference_is_not_blamed(rig):
    result = rig.run("k >= 12", server=DRAFT, options={"every_rung": True}, **K_BY_CACHING)
    title, verdict, table = in_view(result)
    assert "prefix_caching" not in title
    assert (verdict.startswith("**Boundary"), "`prefix_caching` makes no difference" in verdict) == (True, True)
    assert table == [
        ["num_speculative_tokens", "prefix_caching=true", "prefix_caching=false"],
        *([str(k), *[cell] * 2] for k, cell in {5: "passes", 11: "passes", 12: "FAILS", 15: "FAILS"}.items()),
    ]
    assert "makes no difference" in harness.render(result, "html")


def test_only_the_setting_that_makes_a_difference_is_in_the_title(rig):
    matrix = {"prefix_caching": [True, False], "max_tokens": [1, 2]}
    title, verdict, table = in_view(rig.run("caching", matrix=matrix, ladder=None))
    assert ("prefix_caching=true" in title, "max_tokens" in title) == (True, False)
    assert verdict.startswith("With `prefix_caching=true`: ")
    assert table == [
        ["prefix_caching", "max_tokens=1", "max_tokens=2"],
        ["true", "FAILS", "FAILS"],
        ["false", "passes", "passes"],
    ]


def test_a_variant_without_an_answer_shows_neither_a_difference_nor_none(rig):
    refused = {"when": "not caching", "do": "die at boot", "log": "refusal"}
    title, verdict, _ = in_view(rig.run("prompt >= 120", refused, matrix={"prefix_caching": [True, False]}))
    assert ("prefix_caching" in title, "no difference" in verdict) == (False, False)


def test_every_rung_can_be_added_to_a_finished_run(rig):
    blocks = {"ladder": {"prompt_tokens": [100, 101, 200, 300, 400]}, "matrix": {"max_tokens": [1, 2]}}
    result = rig.run("prompt >= 101", **blocks)
    assert in_view(result)[2][-3:-1] == [["200", "not tried", "not tried"], ["300", "not tried", "not tried"]]
    assert command("run", rig.file, "--out", rig.out, "--resume", "--every-rung").returncode == 1
    assert in_view(harness.load_result(rig.out))[2][-3:-1] == [["200", "FAILS", "FAILS"], ["300", "FAILS", "FAILS"]]


def test_a_wide_bracket_does_not_show_that_a_setting_makes_no_difference(rig):
    blocks = {"ladder": {"prompt_tokens": [100, 200]}, "matrix": {"prefix_caching": [True, False]}}
    result = rig.run("prompt >= (130 if caching else 140)", options={"tolerance": 60}, **blocks)
    assert "no difference" not in harness.render(result)


def test_a_variant_that_never_got_as_far_is_no_difference(rig):
    result = rig.run("prompt >= 300", ladder={"prompt_tokens": [100, "max"]}, matrix={"max_model_len": [256, 512]})
    assert "max_model_len" not in in_view(result)[0]


def test_a_scans_table_has_its_rungs_and_the_ends_of_what_fails(rig):
    matrix = {"variant": {"plain": {}, "short": {"max_tokens": 1}}}
    result = rig.run("prompt in (103, 104)", ladder={"prompt_tokens": [100, 108]}, scan=True, matrix=matrix)
    cells = {row[0]: row[1] for row in in_view(result)[2]}
    assert [cells[each] for each in ("100", "103", "104", "108")] == ["passes", "FAILS", "FAILS", "passes"]
    assert "The variant `short` has `max_tokens=1`." in harness.render(result)
