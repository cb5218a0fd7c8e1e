"""Faults that differ from boot to boot or surface late, planted in the stand-in. Counts stand in for chance."""

import json

import pytest

import harness
from tests.forked import command
from tests.support import AT_120, DRAFT, boundary

# The number of this server's boot, counted over all that the test has started.
BOOT = "open(env['STANDIN_RECORD']).read().count('\"event\": \"boot\"')"
DEVICE_FAULT = {"when": "prompt >= 120", "log": "illegal"}


def night(number, **settings):
    (entry,) = harness.run_suite(["suite"], out=f"results/{number}", settings=settings).entries
    return entry


def test_a_threshold_that_moves_by_boot_is_a_band_that_repro_sh_repeats(rig):
    moving = {"when": f"prompt >= int(env.get('EDGE', [300, 700, 450, 620, 380][{BOOT} % 5]))", "log": "illegal"}
    result = rig.run(moving, ladder={"prompt_tokens": [100, 1000]})
    (finding,) = result.findings
    assert (finding.conclusion, finding.confirmed) == ("band", True)
    assert finding.passes_at < finding.fails_at < finding.always_fails_from
    assert (
        f"**Band (confirmed): nothing was seen to fail up to `prompt_tokens` {finding.passes_at}, "
        in harness.render(result)
    )
    assert rig.repro().returncode == 1
    assert rig.repro(EDGE="1").returncode == 1, "the passing side fails in the same way"


def test_an_engine_that_dies_a_moment_after_its_reply_is_found_and_repeated(rig):
    # The expression plants no fault of its own: it starts a timer that kills the engine.
    timer = "die_after(0.7, 'illegal')"
    result = rig.run(f"prompt >= 120 and {timer}", ladder=AT_120, timeouts={"linger": 2})
    assert boundary(result.findings[0]) == ("boundary", 119, 120, True)
    assert "Its error surfaces later" in harness.render(result)
    assert rig.repro().stdout.endswith("Reproduced.\n")


def test_an_immune_boot_fools_neither_verify_nor_repro_sh(rig):
    rig.run(DEVICE_FAULT | {"when": f"prompt >= 120 and {BOOT} != int(env.get('IMMUNE', 0))"}, ladder=AT_120)
    first_after = len(rig.seen("boot")) + 2
    (proof,) = harness.verify(rig.out, {"env.IMMUNE": first_after}).proofs
    assert (proof.ruling, proof.rows[0].after.boots) == ("still-fails", 2)

    before = len(rig.seen("boot"))
    assert rig.repro(IMMUNE=str(before + 1)).returncode == 1
    assert len(rig.seen("boot")) == before + 2


def test_git_bisect_does_not_call_a_commit_good_for_one_immune_boot(rig):
    rig.write(DEVICE_FAULT | {"when": f"{BOOT} != 2"}, ladder=None)
    statuses = [command("run", rig.file, "--git-bisect", "--out", "bisect").returncode for _ in range(2)]
    assert (statuses, len(rig.seen("boot"))) == ([1, 1], 3)


@pytest.mark.parametrize("look_for", [None, {"exception": "torch.AcceleratorError"}, {"message": "illegal"}])
def test_git_bisect_is_not_fooled_by_an_immune_boot_before_any_commit_has_failed(rig, look_for):
    rig.write(DEVICE_FAULT | {"when": f"{BOOT} != 1"}, ladder=None, look_for=look_for)
    assert (command("run", rig.file, "--git-bisect", "--out", "bisect").returncode, len(rig.seen("boot"))) == (1, 2)


def test_a_night_takes_several_boots_to_call_a_device_fault_fixed(rig):
    when = f"prompt >= 120 and 'CURED' not in env and {BOOT} != int(env.get('IMMUNE', 0))"
    rig.add("guard", DEVICE_FAULT | {"when": when}, ladder=AT_120)
    night(1)
    assert night(2, **{"env.IMMUNE": len(rig.seen("boot")) + 1}).changes != ["fixed"]
    cured = night(3, **{"env.CURED": 1})
    assert cured.changes == ["fixed"]
    assert cured.result.boots >= 3


@pytest.mark.parametrize(
    ("max_tokens", "change", "said"),
    [
        (1, {"env.STANDIN_ACCEPTED": "None"}, "nothing is drafted"),
        (64, {"env.STANDIN_ACCEPTED": "0"}, "0 draft tokens were accepted"),
        (1, {"speculative": None}, "speculation is off"),
    ],
)
def test_a_night_is_not_fixed_if_drafting_is_lost(rig, max_tokens, change, said):
    blocks = {"request": {"max_tokens": max_tokens}, "expect": {"fails_at": 120}}
    rig.add("known", "prompt >= 120 and 'CURED' not in env", server=DRAFT, ladder=AT_120, **blocks)
    night(1)
    lost = night(2, **change, **{"env.CURED": 1})
    assert (lost.outcomes, lost.changes) == (["not-tested"], ["not-tested"])
    assert said in (lost.result.folder.parent / "summary.md").read_text()
    cured = night(3, **{"env.CURED": 1})
    assert (cured.outcomes, cured.changes, cured.result.boots) == (["fixed"], ["fixed"], 1)


def test_an_expected_band_is_not_fixed_on_fewer_boots_than_the_plan_asks_for(rig, monkeypatch):
    monkeypatch.setattr("harness.search.phases.find._clear_known_failure", lambda evidence: None)
    finding = rig.find(ladder=AT_120, expect={"conclusion": "band", "always_fails_from": 120})
    assert finding.outcome == "not-tested"
    assert finding.fix_doubt.endswith("on 1 of 3 boots")


def test_a_change_that_vllm_refuses_at_boot_has_its_own_ruling(rig):
    rig.run({"when": "'BAD' in env", "do": "die at boot", "log": "refusal"}, "prompt >= 120", ladder=AT_120)
    found = harness.verify(rig.out, {"env.BAD": 1})
    saved = json.loads((found.folder / "verify.json").read_text())
    assert (saved["proofs"][0]["ruling"], found.exit_status) == ("refused-at-boot", 125)
    assert "| refused at boot: " in (found.folder / "verify.md").read_text()
