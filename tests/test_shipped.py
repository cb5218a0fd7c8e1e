"""The shipped scenarios for GPUs, against the stand-in with each report's behaviour planted."""

import json
import shlex
import subprocess
import sys
import zipfile

import pytest

import harness
from harness.scenario import examples, serve
from tests.standin import parse_flags
from tests.support import ROOT, STANDIN, boundary, command, corpus


def planted(rig, name, fault, **settings):
    env = {f"server.env.{key}": value for key, value in rig.env(fault).items()}
    scenario = harness.load_scenario(examples.find(name), {"command": STANDIN, "needs": {}, **env, **settings})
    return harness.run(scenario, out=rig.out, runtime="process").findings


def flags_of(words):
    return {name: json.loads(v) if str(v).startswith("{") else v for name, v in parse_flags(words).items()}


def shipped_flags(name):
    server = harness.load_scenario(examples.find(name)).server
    return flags_of([server.model, *serve.flags(server)])


def test_the_h200_scenario_finds_where_the_draft_runs_out(rig):
    (finding,) = planted(rig, "h200-short-draft", {"when": "prompt + max_tokens + k > 131072", "log": "illegal"})
    assert (*boundary(finding), finding.failure.kind) == ("boundary", 130_993, 130_994, True, "illegal-memory-access")


def test_the_workaround_differs_from_the_report_only_in_the_drafts_config():
    report, workaround = (harness.load_scenario(examples.find(f"h200-short-draft{end}")) for end in ("", "-workaround"))
    assert workaround.server == report.server.model_copy(update={"draft_config": {"max_position_embeddings": 393216}})
    assert "does not make every draft safe" in harness.check(workaround).warnings[0].message


def test_the_workaround_gives_the_reporters_table(rig):
    env = {f"server.env.{key}": value for key, value in rig.env().items()}
    small = {"command": STANDIN, "needs": {}, "draft_config": {}, "checks.needle_depth": 0.01, **env}
    result = harness.run(harness.load_scenario(examples.find("h200-short-draft-workaround"), small), runtime="process")
    header, _, *rows = (line.split(" | ") for line in harness.render(result).splitlines()[:30] if line.startswith("|"))
    table = [
        [row[header.index(name)] for name in ("| `prompt_tokens`", "Restarts", "Acceptance", "Needle |")]
        for row in rows
    ]
    assert table == [[f"| {length}000", "0", "46.7%", "found |"] for length in (8, 120, 150, 260, 350)]


def test_the_spark_scenario_finds_k_only_with_prefix_caching(rig):
    fault = {"when": "caching and k >= 10 and max_tokens > 33", "log": "assert"}
    cached, uncached = planted(rig, "spark-gdn-gather", fault)
    assert (cached.variant, *boundary(cached)) == ({"prefix_caching": True}, "boundary", 9, 10, True)
    assert (uncached.variant, uncached.conclusion) == ({"prefix_caching": False}, "no-failure")
    assert "temperature" not in rig.seen("request")[0]["body"]


@pytest.mark.parametrize(
    ("name", "fault", "smaller", "found"),
    [
        ("gdn-mtp-under-load", "in_flight > 3", {"concurrency": [3, 4], "duration": 0.2, "max_tokens": 40}, [4]),
        ("mtp-long-generation", "max_tokens > 1499", {"prompt_tokens": 100, "max_tokens": [1499, 1500]}, [1500]),
        ("gdn-speculation-tp2", "k and flags['tensor-parallel-size'] == '2'", {}, [2, None]),
        ("gdn-prompt-of-k-plus-1", {"when": "prompt == k + 1", "do": "diverge"}, {}, [6]),
        ("mamba-cached-prefix", "cached and prompt > 100_999", {"prompt_tokens": [100_999, "101k"]}, [101_000]),
        ("dflash-cumulative", "n == 22 and body['temperature']", {"prompt_tokens": 100, "concurrency": 1}, [22, None]),
    ],
)
def test_each_reported_scenario_finds_its_fault_planted_in_the_stand_in(rig, name, fault, smaller, found):
    fault = {"when": fault, "log": "illegal"} if isinstance(fault, str) else fault
    slowly = {"env.STANDIN_DECODE": 200} if "load" in name else {}
    assert [finding.fails_at for finding in planted(rig, name, fault, **smaller, **slowly)] == found
    assert "has not run this on" in examples.find(name).read_text()


def test_the_h200_launch_is_the_reported_one():
    assert shipped_flags("h200-short-draft") == {
        "model": "RedHatAI/Muse-Glimmer-30B-FP8-block",
        "tensor-parallel-size": "2",
        "max-model-len": "393216",
        "enable-prefix-caching": True,
        "hf-overrides": {"text_config": {"max_position_embeddings": 393216}},
        "speculative-config": {
            "method": "dflash",
            "model": "z-lab/Muse-Glimmer-30B-DFlash2",
            "num_speculative_tokens": 15,
        },
    }


@pytest.mark.parametrize("file", [f for f in corpus("launches") if f.stem in {"57941", "42084"}], ids=lambda f: f.name)
def test_the_launches_have_every_flag_of_the_pasted_reports(file):
    text = file.read_text().partition("vllm serve")[2].replace("\\\n", " ").splitlines()[0]
    reported = flags_of(shlex.split(text))
    shipped = shipped_flags({"57941": "h200-short-draft", "42084": "spark-gdn-gather"}[file.stem])
    if file.stem == "42084":  # it mounts its models, and picks its own address
        reported["speculative-config"]["model"] = shipped["speculative-config"]["model"]
        reported = {name: value for name, value in reported.items() if name not in {"model", "host", "port"}}
    assert {name: shipped.get(name) for name in reported} == reported


@pytest.mark.parametrize("saved", ["results/example", "tests/released/format-1/real-demo"])
def test_a_saved_run_still_opens_and_renders(saved):
    folder = ROOT / saved
    result = harness.load_result(folder)
    assert boundary(result.findings[0]) == ("boundary", 496, 497, True)
    assert harness.load_scenario(folder / "scenario.yaml").name == result.scenario
    for form in ("md", "html", "csv", "json", "junit", "sh"):
        shown = command("report", folder, "--format", form)
        assert (shown.returncode, "497" in shown.stdout) == (0, True), shown.stderr


def test_a_wheel_carries_the_examples(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    where = "from harness.scenario.examples import shipped; print(*shipped().values(), sep='\\n')"
    found = subprocess.run([sys.executable, "-c", where], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert found.stdout.split() == [f"{tmp_path}/harness/scenario/shipped/{name}.yaml" for name in examples.shipped()]
