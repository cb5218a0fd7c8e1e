"""`repro.sh` and the report's launch make their own copies, and need none of the author's caches."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import harness
from tests import hub
from tests.support import AT_120, DRAFT, STANDIN, commands_in, diff, paste, pasted_launch

CONFIG = {"limit": 500, "dflash_config": {"mask": 1, "layers": [0, 2]}}
FILES = {"config.json": json.dumps(CONFIG).encode()}
CHANGES = {"limit": 119, "dflash_config": {"layers": [0]}}
CHANGED = {"limit": 119, "dflash_config": {"mask": 1, "layers": [0]}}
OVER_THE_LIMIT = "prompt > config(draft['model'])['limit']"


def move_away(rig, *folders):
    """Leave only the journal, as on another machine, and write repro.sh from it."""
    for folder in (Path("cache"), *folders):
        shutil.rmtree(folder, ignore_errors=True)
    script = harness.render(harness.load_result(rig.out), "sh")
    (rig.out / "repro.sh").write_text(script)
    assert str(Path("cache").absolute()) not in script
    return script


def last_draft(rig):
    return next(json.loads(word) for word in rig.seen("boot")[-1]["argv"] if '"method"' in word)


@pytest.fixture
def draft(tmp_path):
    (folder := tmp_path / "my 'dflash'").mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "weights").write_text("heavy")
    return {"command": STANDIN, "speculative": DRAFT["speculative"] | {"model": str(folder)}}


def test_the_script_and_the_pasted_launch_write_a_changed_config(rig, draft):
    rig.run(OVER_THE_LIMIT, server=draft | {"draft_config": CHANGES}, ladder=AT_120)
    move_away(rig)
    report = (rig.out / "report.md").read_text()
    launch, request = commands_in(report)
    with pasted_launch(launch, Path("pasted.log")):
        assert "EngineCore encountered an issue" in paste(request)
    shutil.rmtree(Path(last_draft(rig)["model"]).parents[2])
    assert rig.repro().returncode == 1
    copy = Path(last_draft(rig)["model"])
    assert (copy.name, (copy / "weights").read_text()) == ("my 'dflash'", "heavy")
    assert json.loads((copy / "config.json").read_text()) == CHANGED


def test_each_side_of_a_boundary_gets_its_own_config(rig, draft):
    rig.run("config(draft['model'])['limit'] > 1", server=draft, ladder={"draft_config.limit": [1, 2]})
    move_away(rig)
    done = rig.repro()
    assert (done.returncode, "limit 1: served" in done.stdout) == (1, True)
    shutil.rmtree(draft["speculative"]["model"])
    assert rig.repro().returncode == 125


@pytest.mark.parametrize("load_format", ["dummy", "auto"])
def test_models_in_a_hub_cache_are_fetched_by_name(rig, tmp_path, load_format):
    cache = tmp_path / "mine" / "hub"
    target, draft, tokenizer = (hub.fill_cache(cache, f"org/{name}", FILES) for name in ("target", "draft", "words"))
    server = {
        "command": STANDIN,
        "model": str(target),
        "speculative": DRAFT["speculative"] | {"model": str(draft)},
        "draft_config": CHANGES,
        "args": {"load-format": load_format, "tokenizer": str(tokenizer)},
    }
    rig.run(OVER_THE_LIMIT, server=server, env={"HF_HUB_OFFLINE": "1", "HF_HOME": str(cache.parent)}, ladder=AT_120)
    script = move_away(rig, cache.parent)
    assert [word for word in ("HF_HOME", "OFFLINE", "snapshots") if word in script] == []
    with hub.serving() as fake:
        fake.repos["org/draft"] = FILES
        done = rig.repro(HF_HOME=str(tmp_path / "theirs"), HF_ENDPOINT=f"http://127.0.0.1:{fake.server_port}")
    assert done.returncode == 1, done.stdout + done.stderr
    assert any("safetensors" in path for path in fake.asked) == (load_format == "auto")
    argv = " ".join(rig.seen("boot")[-1]["argv"])
    for words in ("org/target ", f"--revision {hub.COMMIT}", "--tokenizer org/words", f"-revision {hub.COMMIT}"):
        assert words in argv


def test_a_hub_model_with_only_a_config_can_be_changed_if_its_weights_are_dummy(rig, tmp_path):
    hub.fill_cache(tmp_path / "hub", "tiny/draft", FILES)
    server = DRAFT | {"draft_config": CHANGES, "args": {"load-format": "dummy"}}
    env = {"HF_HUB_CACHE": str(tmp_path / "hub")}
    assert rig.find(OVER_THE_LIMIT, server=server, env=env, ladder=AT_120).fails_at == 120


@pytest.fixture
def package(tmp_path):
    (folder := tmp_path / "site" / "vllm").mkdir(parents=True)
    (folder / "__init__.py").write_text("from vllm.limits import LONGEST\n")
    (folder / "limits.py").write_text("LONGEST = 9000\n")
    Path("one.diff").write_text(diff("limits.py", "LONGEST = 9000", "LONGEST = 5  # $HOME `x`") + "\nEND_OF_PATCH\n")
    Path("two.diff").write_text(diff("limits.py", "LONGEST = 5  # $HOME `x`", "LONGEST = 119"))
    yield {"PYTHONPATH": str(folder.parent), "STANDIN_IMPORTS": "1"}
    assert (folder / "limits.py").read_text() == "LONGEST = 9000\n"


def test_the_script_carries_its_patches_with_every_kind_of_copy(rig, package, draft):
    model = draft["speculative"]["model"]
    changed = {"patch": ["one.diff", "two.diff"], "draft_config": CHANGES, "model": model, "target_config": CHANGES}
    rig.run("prompt > vllm.LONGEST", server=draft | changed, env=package, ladder=AT_120)
    for name in changed["patch"]:
        Path(name).unlink()
    move_away(rig)
    done = rig.repro()
    assert done.returncode == 1, done.stdout + done.stderr
    assert "`repro.sh` makes that and starts the server" in (rig.out / "report.md").read_text()


def test_a_run_without_the_text_of_its_patch_uses_the_file(rig, package):
    rig.run("vllm.LONGEST == 5", server={"command": STANDIN, "patch": "one.diff"}, env=package, ladder=None)
    saved = rig.out / "journal.jsonl"
    saved.write_text(saved.read_text().replace('"diffs"', '"unknown"'))
    assert "LONGEST = 5" not in move_away(rig)
    assert rig.repro().returncode == 1


def test_only_the_passing_side_may_have_a_patch(rig, package):
    Path("fix.diff").write_text(diff("limits.py", "LONGEST = 9000", "LONGEST = 1"))
    rig.run("vllm.LONGEST > 1", server={"command": STANDIN}, env=package, ladder={"patch": ["fix.diff", None]})
    Path("fix.diff").unlink()
    assert "LONGEST = 1" in move_away(rig)
    assert rig.repro().returncode == 1


def test_a_launcher_runs_the_python_that_makes_the_copy(rig, draft):
    server = draft | {"image": "some/image", "draft_config": CHANGES}
    rig.run(OVER_THE_LIMIT, server=server, ladder=AT_120, options={"launcher": "env IMAGE={image}"})
    assert f"IMAGE=some/image env {sys.executable} -c" in move_away(rig).replace('"${HOME}"', str(Path.home()))
    assert rig.repro().returncode == 1
