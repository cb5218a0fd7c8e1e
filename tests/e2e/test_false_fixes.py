"""Changes that look like fixes on the failing request, and are none; and real fixes that look like none."""

from pathlib import Path

import pytest

import harness
from tests.forked import command
from tests.project import SERVER, WHEELS, Project
from tests.support import DRAFT, STANDIN

BUG = "prompt >= 1500 and 'CHANGED' not in env"
LADDER = {"prompt_tokens": [1499, 1500]}


def after(when, **fault):
    return {"when": f"'CHANGED' in env and {when}"} | fault


def verify(rig, *faults, settings=(), accept_rejection=False, **blocks):
    assert rig.find(*faults, BUG, **{"ladder": LADDER} | blocks).failure
    found = harness.verify(rig.out, {"env.CHANGED": 1} | dict(settings), accept_rejection=accept_rejection)
    return found, (found.folder / "verify.md").read_text()


FALSE_FIXES = {
    "a late death": (after("prompt >= 1500 and n == 4", do="answer, then die", after=0.5), "still-fails"),
    "the edge moves past the top rung": (after("prompt >= 1504"), "boundary-moved"),
    "only the longest fails": (after("prompt + max_tokens == 8192"), "boundary-moved"),
    "only whole blocks fail": (after("prompt > 1500 and prompt % 128 == 0"), "boundary-moved"),
    "the passing side fails": (after("prompt == 1499"), "boundary-moved"),
    "a rare failure": (after("prompt >= 1500 and n % 10 == 0"), "still-fails"),
    "garbage": (after("prompt >= 1500", do="babble"), "garbage-output"),
    "garbage on both sides": (after("True", do="babble"), "garbage-output"),
    "an empty reply": (after("prompt >= 1500", do="say nothing"), "refused"),
    "empty replies from just past the top rung": (after("prompt > 1500", do="say nothing"), "refused"),
    "rejections from just past the top rung": (after("prompt > 1500", do="reject"), "refused"),
    "garbage from just past the top rung": (after("prompt > 1500", do="babble"), "garbage-output"),
    "a leak": (after("n == 9", log="disk"), "not-tested"),
}


@pytest.mark.parametrize(("fault", "ruling"), FALSE_FIXES.values(), ids=FALSE_FIXES)
def test_a_false_fix_is_found_on_the_server_that_is_up(rig, fault, ruling):
    found, _ = verify(rig, fault, timeouts={"linger": 1 if "after" in fault else 0})
    assert (found.proofs[0].ruling, found.exit_status != 0) == (ruling, True)
    assert found.boots == 2 or ruling == "not-tested"


def test_a_death_beyond_the_rungs_that_cannot_be_told_from_the_bug_is_not_a_moved_boundary(rig):
    found, page = verify(rig, after("prompt > 8000", log="peer"))
    assert (found.proofs[0].ruling, found.exit_status, "in another way" in page) == ("not-tested", 125, False)


def test_garbage_is_seen_where_the_request_generates_one_token(rig):
    found, page = verify(rig, after("prompt >= 1500", do="babble"), request={"max_tokens": 1})
    assert (found.proofs[0].ruling, "ends by repeating '!'" in page) == ("garbage-output", True)


@pytest.mark.parametrize(
    ("faults", "said"),
    [
        ([], "could have been missed"),
        ([{"when": "prompt < 1500 or 'CHANGED' in env", "do": "babble"}], "Fixed"),
        ([after("prompt > 5000", log="memory")], "past what the run tried, there is another failure"),
    ],
    ids=["plain", "a model that always loops", "another bug beyond the rungs"],
)
def test_a_real_fix_is_fixed_in_two_boots(rig, faults, said):
    found, page = verify(rig, *faults, server=DRAFT)
    assert (found.proofs[0].ruling, found.exit_status, found.boots, said in page) == ("fixed", 0, 2, True)


def test_a_fix_of_k_is_tried_with_longer_prompts(rig):
    rig.run(
        "prompt + k > int(env.get('ROOM', 511))",
        server=DRAFT,
        request={"prompt_tokens": 500},
        ladder={"num_speculative_tokens": [11, 12]},
    )
    assert harness.verify(rig.out, {"env.ROOM": 1024}).proofs[0].ruling == "boundary-moved"


def test_the_longest_is_left_out_on_unified_memory(rig, gpus):
    gpus.install("GB10")
    rig.run(BUG, ladder=LADDER)
    assert command("verify", rig.out, "--set", "env.CHANGED=1").returncode == 0
    assert 1500 < max(request["prompt"] for request in rig.seen("request")) < 2000


@pytest.mark.parametrize(
    ("faults", "settings", "ruling"),
    [
        ([after("prompt >= 1500", do="reject")], {}, "fixed"),
        ([], {"max_model_len": 1400}, "fixed"),
        ([after("prompt >= 1000", do="reject")], {}, "refused"),
        ([after("prompt == 1500", do="reject"), after("prompt > 1500")], {}, "boundary-moved"),
        ([after("prompt == 1336")], {"max_model_len": 1400}, "boundary-moved"),
        ([after("prompt >= 1500", do="say nothing")], {}, "refused"),
    ],
)
def test_a_rejection_is_a_fix_if_it_is_accepted_and_what_fits_is_served(rig, faults, settings, ruling):
    found, page = verify(rig, *faults, settings=settings, accept_rejection=True, server=DRAFT)
    assert (found.proofs[0].ruling, "Fixed by rejection" in page) == (ruling, ruling == "fixed")
    assert command(
        "verify", rig.out, *(f"--set={k}={v}" for k, v in settings.items()), "--set", "env.CHANGED=1"
    ).returncode


def test_a_rung_that_is_rejected_is_not_said_to_pass(rig):
    blocks = {"ladder": {"prompt_tokens": [1499, 1500, 4000]}, "settings": {"max_model_len": 2000}}
    title = verify(rig, accept_rejection=True, **blocks)[1].partition("\n")[0]
    assert title.endswith("after it, and `prompt_tokens=4000` is rejected, as you have accepted.**")


def test_in_place_only_a_change_of_the_installed_files_can_be_a_fix(rig, tmp_path):
    package = tmp_path / "site" / "vllm"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("LONGEST = 119")
    env = {"PYTHONPATH": str(package.parent), "STANDIN_IMPORTS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    rig.run("prompt > vllm.LONGEST and not __import__('os').path.exists('lucky')", server={"command": STANDIN}, env=env)
    Path("lucky").touch()
    (package / "__init__.py").touch()
    assert [harness.verify(rig.out, each).proofs[0].ruling for each in ({}, {"env.STANDIN_IMPORTS": "1"})] == [
        "nothing-changed",
        "not-reproduced",
    ]
    (package / "__init__.py").write_text("LONGEST = 9000")
    found = harness.verify(rig.out)
    assert (found.proofs[0].ruling, found.proofs[0].differences) == ("fixed", ["installed files"])


@pytest.mark.parametrize(
    ("accepted", "edge", "doubt"),
    [
        ("None", 9000, "nothing is drafted"),
        ("0", 9000, "draft tokens were accepted"),
        ("7", 200, "fails the same way"),
        ("7", 9000, None),
    ],
)
def test_a_commit_is_the_first_fixed_only_by_the_same_rule(rig, tmp_path, monkeypatch, accepted, edge, doubt):
    Project(tmp_path / "project", 2).use(monkeypatch)
    fault = f"k and prompt >= (120 if vllm.NUMBER < 1 else {edge})"
    env = {"STANDIN_ACCEPTED": f"7 if vllm.NUMBER < 1 else {accepted}"}
    blocks = {"request": {"prompt_tokens": 120}, "ladder": {"vllm": ["main~1..main"]}}
    result = rig.run(fault, server=SERVER | DRAFT, env=env, options=WHEELS, **blocks)
    report = harness.render(result)
    assert ("The first fixed commit is" in report, result.findings[0].turn.kind == "fixed") == (not doubt, not doubt)
    assert (doubt or "") in report
