"""Whole runs in which a config or a crash points at the boundary."""

import json
from pathlib import Path

import harness
from tests.forked import command
from tests.support import boundary

TARGET = {"max_position_embeddings": 8192, "num_attention_heads": 12, "num_key_value_heads": 4}
DRAFT = {"max_position_embeddings": 512, "num_attention_heads": 4, "block_size": 16}


def models(target=TARGET, draft=DRAFT, k=15):
    for name, config in (("target", target), ("draft", draft)):
        Path(name).mkdir(exist_ok=True)
        Path(name, "config.json").write_text(json.dumps(config))
    return {"model": "./target", "speculative": {"method": "dflash", "model": "./draft", "num_speculative_tokens": k}}


def short_draft(rig, **options):
    blocks = {"ladder": {"prompt_tokens": [256, 1024]}, "request": {"max_tokens": 1}} | options
    return rig.run(server=models(), env={"STANDIN_POSITIONS": "512"}, **blocks)


def test_a_run_shows_the_warning_takes_two_boots_and_says_why(rig):
    result = short_draft(rig)
    assert (*boundary(result.findings[0]), result.boots) == ("boundary", 496, 497, True, 2)
    assert "first overrun at 497" in result.warnings[0]
    arithmetic = "497 prompt + 1 generated + 15 speculative > the draft's 512 positions. That is a match, not a proof"
    assert arithmetic in harness.render(result)


def test_on_the_k_axis_it_takes_four_and_one_for_the_top_rung(rig):
    result = short_draft(
        rig, ladder={"num_speculative_tokens": [1, 15]}, request={"prompt_tokens": 500, "max_tokens": 1}
    )
    assert (*boundary(result.findings[0]), result.boots) == ("boundary", 11, 12, True, 5)
    assert result.findings[0].matches.startswith("500 prompt + 1 generated + 12 speculative")


def test_a_boundary_elsewhere_is_not_said_to_match(rig):
    finding = rig.find(
        "prompt >= 500", server=models(), ladder={"prompt_tokens": [490, 505]}, request={"max_tokens": 1}
    )
    assert (*boundary(finding), finding.matches) == ("boundary", 499, 500, True, None)


def test_without_configs_the_crash_and_one_sweep_find_the_position(rig):
    result = rig.run(env={"STANDIN_POSITIONS": "3333"}, ladder={"prompt_tokens": [500, 8000]})
    assert (*boundary(result.findings[0]), result.boots) == ("boundary", 3269, 3270, True, 4)
    assert result.findings[0].other_failures == []
    assert [probe.purpose for probe in result.probe_log].count("sweep") == 1


def test_the_command_takes_a_strategy_and_a_tolerance(rig):
    rig.write("prompt >= 113", server=models())
    done = command("run", rig.file, "--strategy", "midpoint", "--tolerance", 5, "--no-config-hints")
    assert "prompt_tokens 110 passes and 115 fails (confirmed)" in done.stdout
    assert "gave no answer" not in done.stdout
