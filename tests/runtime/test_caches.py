"""`crashladder cache`, and the mirror of a model cache. tests/real/test_docker.py has root's files."""

import os
import shutil

from harness.base.files import cache_root, cpu_rig
from harness.builds import caches
from harness.models import mirror
from harness.records.build import Build
from harness.runtime.compile_cache import CompileCache
from harness.scenario.schema import Server
from tests.forked import command
from tests.hub import fill_cache


def compiled(model):
    (cache := CompileCache.of(Server(model=model), Build(program="vllm"))).make()
    (cache.graphs / "graph").write_text("code")
    return cache


def test_pruning_deletes_what_has_not_been_used_and_then_everything(tmp_path):
    old, new = compiled("old"), compiled("new")
    for folder in (old.graphs, new.graphs, new.kernels):
        os.utime(folder, (0, 0))
    new.make()
    weights = fill_cache(tmp_path / "models", "org/m") / "model.safetensors"
    linked = mirror.update(tmp_path / "models")
    cpu_rig().mkdir()
    assert command("cache").stdout.splitlines()[-1].startswith("4 folders")
    assert command("cache", "--prune", "--unused-for", "1d").returncode == 0
    assert {entry.path for entry in caches.entries()} == {new.graphs, new.kernels, linked}
    assert command("cache", "--prune").stdout.splitlines()[-1].startswith("deleted 3 folders")
    assert (caches.entries(), weights.read_text(), cpu_rig().exists()) == ([], "weights", True)


def test_nothing_is_pruned_under_a_live_run():
    cache = compiled("m")
    with caches.in_use():
        done = command("cache", "--prune")
    assert (done.returncode, "a run is using" in done.stderr, cache.graphs.exists()) == (125, True, True)


def test_a_mirror_follows_the_later_ref_and_drops_what_was_deleted(tmp_path):
    cache = tmp_path / "models"
    repo = fill_cache(cache, "org/m").parent.parent
    copy = mirror.update(cache) / repo.name
    copy.joinpath("refs/main").write_text("fetched into the mirror")
    assert mirror.update(cache).joinpath(repo.name, "refs/main").read_text() == "fetched into the mirror"
    os.utime(copy / "refs/main", (0, 0))
    shutil.rmtree(repo / "blobs")
    mirror.update(cache)
    assert (copy / "refs/main").read_text() == (repo / "refs/main").read_text()
    assert list(copy.glob("snapshots/*/*")) == []


def test_a_cache_in_a_folder_of_other_things_prunes_only_its_own(tmp_path):
    others = [
        fill_cache(cache_root() / "hub", "org/m"),
        cache_root() / "compile/project/src",
        cache_root() / "mirrors/apt",
    ]
    for folder in others:
        folder.mkdir(parents=True, exist_ok=True)
    compiled("m")
    assert command("cache", "--prune").stdout.splitlines()[-1].startswith("deleted 2 folders")
    assert all(folder.exists() for folder in others)
