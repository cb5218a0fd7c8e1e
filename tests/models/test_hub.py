"""Models are checked and fetched before the first boot, here from a Hub of the tests' own."""

import ctypes
from pathlib import Path

import pytest

from harness.models.sources import Source, needed_files, sources
from harness.scenario.schema import Server
from tests.forked import command, main_with_a_new_hub_client
from tests.hub import COMMIT, fill_cache, serving

MISTRAL = ["consolidated.safetensors", "model-1.safetensors", "model.safetensors.index.json", "params.json"]
GGUF = ["m-Q4_K_M.gguf", "Q8_0/m-Q8_0-1.gguf", "Q8_0/m-Q8_0-2.gguf", "config.json"]
PLAIN = [".gitattributes", "LICENSE", "README.md", "chart.png", "model.safetensors", "model.pt", "tokenizer.json"]


@pytest.fixture
def hub(monkeypatch):
    with serving() as server:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.delenv("HF_HUB_OFFLINE")
        yield server


def main_without_privileges():
    """Run the command line so that file permissions bind it, even as root."""
    header, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    libc, no_new_privileges = ctypes.CDLL(None), 38  # or the server would get them back
    assert (libc.capset(header, no_capabilities), libc.prctl(no_new_privileges, 1, 0, 0, 0)) == (0, 0)
    main_with_a_new_hub_client()


def run(rig, draft):
    speculative = {"method": "dflash", "model": draft, "num_speculative_tokens": 3}
    file = rig.write(server={"model": "org/target", "speculative": speculative})
    return command("run", file, program=main_without_privileges)


def boot(rig, **server):
    """Run one probe of a server, and return how the command ended."""
    return command("run", rig.write(server=server, ladder=None), program=main_without_privileges)


def files_of(cache, model):
    snapshot = Path(cache, f"models--org--{model}", "snapshots", COMMIT)
    return {file.name: file.read_bytes() for file in snapshot.iterdir() if file.is_file()}


@pytest.mark.processes
def test_both_models_are_fetched_without_their_spare_copies(rig, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "accepted-the-terms")
    done = run(rig, "org/gated")
    assert done.returncode == 0, done.stdout
    assert done.stderr.index("org/gated") < done.stderr.index("boot 1")
    for model in ("target", "gated"):
        snapshot = tmp_path / "hf" / "hub" / f"models--org--{model}" / "snapshots" / COMMIT
        assert sorted(file.name for file in snapshot.iterdir()) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(("draft", "said"), [("org/gated", "accept its terms"), ("org/absent", "check its name")])
def test_a_draft_without_access_stops_the_run_before_any_weights_or_boot(rig, hub, draft, said):
    done = run(rig, draft)
    assert (done.returncode, rig.seen("boot")) == (125, [])
    assert said in done.stdout
    assert not any("safetensors" in path for path in hub.asked)


@pytest.mark.parametrize(
    ("source", "load_format", "names", "wanted"),
    [
        (Source("org/m"), "auto", MISTRAL, [0, 2, 3]),
        (Source("org/m"), "mistral", MISTRAL, [0, 2, 3]),
        (Source("org/m"), "hf", MISTRAL, [1, 2, 3]),
        (Source("org/m"), "dummy", MISTRAL, [2, 3]),
        (Source("org/m:Q4_K_M"), "auto", GGUF, [0, 3]),
        (Source("org/m:Q8_0"), "auto", GGUF, [1, 2, 3]),
        (Source("org/m/m-Q4_K_M.gguf"), "auto", GGUF, [0, 3]),
        (Source("org/m"), "auto", GGUF, [3]),
        (Source("org/m"), "auto", PLAIN, [4, 6]),
        (Source("org/m"), "pt", PLAIN, [5, 6]),
        (Source("org/m", role="settings"), "auto", PLAIN, [6]),
        (Source("org/m", role="adapter"), "dummy", PLAIN, range(7)),
    ],
)
def test_only_the_files_that_vllm_reads_are_wanted(source, load_format, names, wanted):
    server = Server(model="org/m", args={} if load_format == "auto" else {"load-format": load_format})
    assert (source.repo, needed_files(server, source, names)) == ("org/m", [names[index] for index in wanted])


def test_a_tokenizer_and_adapters_in_each_form_are_found():
    modules = ["a=org/a", '{"name": "b", "path": "org/b"}', {"name": "c", "path": "/c"}, "{broken"]
    args = {"tokenizer": "org/words", "tokenizer-revision": "v2", "lora-modules": modules}
    found = [(source.repo, source.revision) for source in sources(Server(model="s3://bucket/m", args=args))]
    assert found == [(None, None), ("org/words", "v2"), ("org/a", None), ("org/b", None), (None, None)]


def test_a_speculators_target_a_tokenizer_and_an_adapter_are_fetched(rig, hub):
    done = boot(rig, model="org/speculator", args={"tokenizer": "org/words", "lora-modules": "a=org/adapter"})
    assert done.returncode == 0, done.stdout
    weights = {name: "model.safetensors" in files_of("hf/hub", name) for name in ("target", "words", "adapter")}
    assert weights == {"target": True, "words": False, "adapter": True}


@pytest.mark.processes
def test_a_cache_that_cannot_be_written_is_read_and_only_what_it_lacks_is_fetched(rig, hub, tmp_path):
    fill_cache(cache := tmp_path / "hf" / "hub", "org/target")
    before = sorted(cache.rglob("*"))
    for folder in (cache, *cache.rglob("*/")):
        folder.chmod(0o555)
    assert [run(rig, "org/draft").returncode for _ in range(2)] == [0, 0]
    mirror = rig.seen("boot")[-1]["env"]["HF_HUB_CACHE"]
    assert files_of(mirror, "target") == files_of(mirror, "draft") == files_of(cache, "target")
    assert [path.split("/")[2] for path in hub.asked if path.endswith(".safetensors")] == ["draft"] * 2, "HEAD and GET"
    assert sorted(cache.rglob("*")) == before


@pytest.mark.processes
def test_without_a_hub_the_server_is_told_to_use_the_cache(rig, hub, tmp_path):
    fill_cache(tmp_path / "hf" / "hub", "org/target")
    hub.down = True
    assert boot(rig, model="org/target").returncode == 0
    assert rig.seen("boot")[0]["env"]["HF_HUB_OFFLINE"] == "1"


def test_without_a_hub_a_model_without_its_weights_is_not_tested(rig, hub, tmp_path):
    fill_cache(tmp_path / "hf" / "hub", "org/target", {"config.json": b"{}"})
    hub.down = True
    done = boot(rig, model="org/target")
    assert (done.returncode, rig.seen("boot"), "hf download org/target" in done.stdout) == (125, [], True)


@pytest.mark.processes
def test_a_server_with_a_proxy_of_its_own_may_reach_a_hub_that_we_cannot(rig, hub):
    hub.down = True
    assert boot(rig, model="org/target", env=rig.env() | {"HTTPS_PROXY": "http://proxy.invalid"}).returncode == 0
    assert "HF_HUB_OFFLINE" not in rig.seen("boot")[0]["env"]


@pytest.mark.processes
def test_a_token_that_cannot_be_read_is_no_login(rig, hub):
    Path("hf").mkdir()
    Path("hf/token").touch(0o000)
    assert boot(rig, model="org/target").returncode == 0
    assert rig.seen("boot")[0]["env"]["HF_TOKEN_PATH"] == "/dev/null"
    doctor = command("doctor", program=main_without_privileges)
    assert "hf/token cannot be read: Permission denied" in doctor.stdout


@pytest.mark.parametrize("home", ["/dev/null", "closed"])
def test_a_home_that_cannot_be_used_is_named(rig, hub, monkeypatch, home):
    Path("closed").mkdir(0o000)
    monkeypatch.setenv("HOME", home := str(Path(home).absolute()))
    for name in ("HF_HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME", "CRASHLADDER_CACHE"):
        monkeypatch.delenv(name, raising=False)
    done, doctor = boot(rig, model="org/target"), command("doctor", program=main_without_privileges)
    assert (done.returncode, home in done.stdout) == (125, True), done.stderr
    assert (doctor.returncode, f"{home} cannot be written" in doctor.stdout) == (1, True), doctor.stderr
    prepared = command("demo", "--setup-only", program=main_without_privileges)
    assert (prepared.returncode, home in prepared.stderr) == (125, True), prepared.stderr
