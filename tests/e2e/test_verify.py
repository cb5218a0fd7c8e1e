"""`verify`, and the patches and config overrides that it is given."""

import hashlib
import json
from pathlib import Path

import pytest

import harness
from tests.forked import command
from tests.support import DRAFT, STANDIN, diff

LADDER = {"prompt_tokens": [119, 120, 500]}
BUG = "prompt >= int(env.get('EDGE', 120))"
CURED = {"env.EDGE": 9000}


def verify(rig, settings, **options):
    found = harness.verify(rig.out, settings, **options)
    return found, found.proofs[0].ruling, found.exit_status


@pytest.mark.parametrize(
    ("settings", "ruling", "status", "said"),
    [
        (CURED, "fixed", 0, "served in full 4 times after it, and the rest of the ladder passes"),
        ({"env.NOTHING": 1}, "still-fails", 1, "it fails the same way"),
        ({"env.EDGE": 300}, "boundary-moved", 1, "at prompt_tokens 500 it fails the same way"),
        (CURED | {"env.WORSE": 1}, "different-failure", 1, "out-of-memory"),
        ({"max_model_len": 150}, "refused", 125, "maximum context length is 150"),
        (CURED | {"max_model_len": 600}, "refused", 125, "refuses any over 600 tokens, not 8192"),
        ({"speculative": None} | CURED, "drafting-collapsed", 125, "speculation is off"),
        (CURED | {"env.STANDIN_ACCEPTED": "None if prompt > 200 else 7"}, "drafting-collapsed", 125, "0 drafts were"),
        (CURED | {"env.STANDIN_ACCEPTED": "0"}, "drafting-collapsed", 125, "0 draft tokens were accepted"),
        (CURED | {"args.disable-log-stats": True}, "not-tested", 125, "gives no counters"),
        ({"command": ["absent"]}, "not-tested", 125, "absent was not found"),
    ],
)
def test_only_a_real_cure_is_fixed(rig, settings, ruling, status, said):
    rig.run({"when": "'WORSE' in env", "log": "memory"}, BUG, server=DRAFT, ladder=LADDER)
    found, *outcome = verify(rig, settings)
    assert outcome == [ruling, status]
    assert said in (found.folder / "verify.md").read_text()
    assert found.boots == (0 if "command" in settings else 2)


def test_drafting_is_gauged_even_where_the_request_generates_one_token(rig):
    worse = {"when": "'WORSE' in env and max_tokens > 1", "log": "memory"}
    rig.run(worse, BUG, server=DRAFT, ladder={"prompt_tokens": [119, 120, "max"]}, request={"max_tokens": 1})
    assert verify(rig, CURED | {"env.STANDIN_ACCEPTED": "None if prompt > 200 else 7"})[1] == "drafting-collapsed"
    assert verify(rig, CURED | {"env.WORSE": 1})[1] == "different-failure"
    found, ruling, _ = verify(rig, CURED)
    assert (ruling, found.boots) == ("fixed", 2)


def test_nothing_is_fixed_that_did_not_fail_before(rig, monkeypatch):
    rig.run(BUG, ladder=LADDER)
    monkeypatch.setenv("EDGE", "9000")
    assert verify(rig, {"env.OTHER": 1})[1:] == ("not-reproduced", 125)
    assert verify(rig, {})[1:] == ("nothing-changed", 125), "the shell is no part of the launch"


def test_a_failure_that_comes_by_chance_gets_more_trials(rig):
    seeded = "__import__('random').Random(len(open(env['STANDIN_RECORD']).readlines())).random() < 0.3"
    finding = rig.find(f"'CURED' not in env and {seeded}", ladder=None, repeats=12)
    assert finding.failure_rate.failures < finding.failure_rate.trials
    found, ruling, _ = verify(rig, {"env.CURED": 1})
    assert ruling == "fixed"
    assert found.proofs[0].rows[0].after.served > 10


def test_a_failure_that_needs_earlier_traffic_gets_it_again(rig):
    assert rig.find("n == int(env.get('AT', 4))", ladder=None, repeats=6).conclusion == "cumulative"
    assert [verify(rig, {"env.AT": at})[1] for at in (3, 99)] == ["still-fails", "fixed"]


def test_an_interrupted_verification_resumes_and_only_the_server_may_change(rig):
    rig.run(BUG, ladder=LADDER)

    def interrupt(progress):
        if progress.line == "boot 2: booting (after)":
            raise KeyboardInterrupt

    assert verify(rig, CURED, out="v", on_progress=interrupt)[1:] == ("not-tested", 130)
    before = len(rig.seen("boot"))
    assert verify(rig, CURED, out="v", resume=True)[1] == "fixed"
    assert len(rig.seen("boot")) == before + 1
    done = command("verify", rig.out, "--set", "max_tokens=1")
    assert (done.returncode, "only the server can change" in done.stderr) == (2, True)


@pytest.fixture
def package(rig, tmp_path):
    """A run whose failure comes from a limit in a package named vllm."""
    folder = tmp_path / "site" / "vllm"
    (folder / "inner").mkdir(parents=True)
    (folder / "__init__.py").write_text("from vllm.inner.limits import LONGEST\nimport vllm.other\n")
    (folder / "other.py").touch()
    (folder / "inner" / "limits.py").write_text("LONGEST = 119\n")
    env = {"PYTHONPATH": str(folder.parent), "STANDIN_IMPORTS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    rig.run("prompt > vllm.LONGEST", server={"command": STANDIN}, env=env, ladder=LADDER)
    yield folder
    assert sorted(file.name for file in folder.rglob("*")) == ["__init__.py", "inner", "limits.py", "other.py"]
    assert (folder / "inner" / "limits.py").read_text() == "LONGEST = 119\n"


def test_a_patch_is_applied_to_a_copy_and_its_hash_is_recorded(rig, package):
    tests_too = diff("inner/limits.py", "LONGEST = 119", "LONGEST = 9000") + diff("../tests/x.py", "a", "b").replace(
        "vllm/../", ""
    )
    Path("fix.diff").write_bytes(tests_too.replace("\n", "\r\n").encode())
    done = command("verify", rig.out, "--set", "patch=fix.diff", "--out", "v")
    assert done.returncode == 0, done.stdout + done.stderr
    digest = hashlib.sha256(Path("fix.diff").read_bytes()).hexdigest()
    assert digest in Path("v/verify.md").read_text()

    patched = harness.load_scenario(rig.out / "scenario.yaml", {"patch": "fix.diff"})
    assert digest in harness.render(harness.run(patched, out="patched"))
    Path("fix.diff").write_text(diff("inner/limits.py", "LONGEST = 119", "LONGEST = 8000"))
    with pytest.raises(harness.UsageError, match="fix.diff has been edited"):  # noqa: RUF043
        harness.run(patched, out="patched", resume=True)


@pytest.mark.parametrize(
    ("patch", "said"),
    [
        (diff("inner/limits.py", "LONGEST = 5", "LONGEST = 9000"), "does not apply"),
        ("not a diff", "does not apply"),
        (diff("x.cu", "a", "b").replace("vllm/", "csrc/"), "needs a build"),
        (diff("x.py", "a", "b").replace("vllm/", "docs/"), "changes nothing under vllm/"),
    ],
)
def test_a_patch_that_does_not_apply_makes_the_point_untestable(rig, package, patch, said):
    Path("fix.diff").write_text(patch)
    found, *outcome = verify(rig, {"patch": "fix.diff"})
    assert (outcome, found.boots, said in found.proofs[0].reason) == (["not-tested", 125], 0, True)


def test_a_config_is_overridden_in_a_copy_that_shares_the_weights(rig, tmp_path):
    draft = tmp_path / "my-dflash"
    draft.mkdir()
    config = {"max_position_embeddings": 199, "text_config": None, "rope_config": {"theta": 1, "type": "x"}}
    (draft / "config.json").write_text(json.dumps(config))
    (draft / "weights").write_text("heavy")
    server = {"speculative": DRAFT["speculative"] | {"model": str(draft)}}
    rig.run(
        # As in vLLM, a draft's positions stop at max_model_len.
        "min(prompt + max_tokens + k, 8192) > config(draft['model'])['max_position_embeddings']",
        server=server,
        ladder={"prompt_tokens": [120, 121]},
    )
    found, ruling, _ = verify(rig, {"draft_config.max_position_embeddings": "8K", "draft_config.rope_config.theta": 2})
    assert ruling == "fixed"
    assert "does not make every draft safe" in (found.folder / "verify.md").read_text()
    copy = Path(json.loads(rig.seen("boot")[-1]["argv"][2])["model"])
    changed = config | {"max_position_embeddings": 8192, "rope_config": {"theta": 2, "type": "x"}}
    assert (copy.name, json.loads((copy / "config.json").read_text())) == ("my-dflash", changed)
    assert ((copy / "weights").readlink(), json.loads((draft / "config.json").read_text())) == (
        draft / "weights",
        config,
    )


def test_a_crash_that_moves_to_another_variant_is_not_fixed(rig):
    rig.run(
        "prompt >= 120 and caching == ('MOVE' not in env) and 'FIX' not in env",
        ladder=LADDER,
        matrix={"prefix_caching": [True, False]},
    )
    for change, rulings, status in (("MOVE", ["fixed", "boundary-moved"], 1), ("FIX", ["fixed", "unharmed"], 0)):
        found = harness.verify(rig.out, {f"env.{change}": 1})
        assert ([proof.ruling for proof in found.proofs], found.exit_status) == (rulings, status)


def test_a_patch_goes_on_top_of_the_one_that_the_run_had(rig, package):
    Path("pr.diff").write_text(diff("inner/limits.py", "LONGEST = 119", "LONGEST = 118"))
    Path("idle.diff").write_text(diff("inner/limits.py", "LONGEST = 118", "LONGEST = 118  # as before"))
    harness.run(harness.load_scenario(rig.file, {"patch": "pr.diff", "prompt_tokens": [118, 119]}), out="pr")
    assert [harness.verify("pr", {"patch": patch}).proofs[0].ruling for patch in ("idle.diff", None)] == [
        "still-fails",
        "boundary-moved",  # back to 120, which is past this run's rungs
    ]


def test_an_edited_scenario_is_refused(rig):
    rig.run(BUG, ladder=LADDER, request={"max_tokens": 7})
    file = rig.out / "scenario.yaml"
    file.write_text(file.read_text().replace("max_tokens: 7", "max_tokens: 1"))
    with pytest.raises(harness.UsageError, match=r"request\.max_tokens: 7 is now 1"):
        harness.verify(rig.out)


def test_a_run_from_another_machine_is_shown_and_asked_about(rig, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "s3cr3t-value")
    rig.run(BUG, ladder=LADDER, env={"LD_PRELOAD": "", "SENT": "${MY_TOKEN}"})
    shown = []
    harness.verify(rig.out, CURED, confirm=shown.append, max_time=0)
    assert shown == []

    monkeypatch.setattr("socket.gethostname", lambda: "another")
    monkeypatch.setattr("harness.cli.shared._can_ask", lambda: True)
    boots, refused = len(rig.seen("boot")), command("verify", rig.out, input="n\n")
    assert (refused.returncode, len(rig.seen("boot"))) == (2, boots)
    for said in (STANDIN[-1], "command chooses the program", "LD_PRELOAD can make", "reads your variable MY_TOKEN"):
        assert said in refused.stderr
    assert "s3cr3t" not in refused.stderr
    assert command("verify", rig.out, "--set", "env.EDGE=9000", input="y\n").returncode == 0
