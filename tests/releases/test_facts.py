"""The facts of each release: how they are derived, chosen for a build, and found to have drifted."""

from pathlib import Path

import pytest

from harness.releases import __main__ as make_facts, drift, facts
from harness.releases.facts import Behaviour, Sort
from harness.releases.source import Source
from harness.scenario.release import build_of
from harness.scenario.schema import Server

NEWEST = facts.newest().release
SOURCE = {
    "PKG-INFO": "Name: vllm\nVersion: 0.99.0\n",
    "vllm/engine/arg_utils.py": """
group.add_argument("--enforce-eager", **model_kwargs["enforce_eager"])
group.add_argument("--block-size", "-bs", **cache_kwargs["block_size"])
group.add_argument("--headless", action="store_true")
""",
    "vllm/entrypoints/common/cli_args.py": "class FrontendArgs:\n    enable_docs: bool = True\n",
    "vllm/config/all.py": """
Tree = Literal["eagle"]
SpeculativeMethod = Literal["ngram", Tree]
class SpeculativeConfig:
    method: str
    enforce_eager: bool | None
    block_size: int
""",
    "vllm/utils/parser.py": 'class EnableDisableAction: ...\nlog("EngineCore encountered "\n    "a fatal error")',
}


@pytest.mark.parametrize(
    ("server", "release", "is_stock"),
    [
        ({"vllm": "0.29.0"}, "0.29.0", True),
        ({"vllm": "0.29.7"}, "0.29.0", False),
        ({"vllm": "0.99.0"}, NEWEST, False),
        ({"vllm": "nightly"}, NEWEST, False),
        ({"vllm": "1234567"}, NEWEST, False),
        ({"vllm": "0.29.0", "patch": "fix.diff"}, "0.29.0", False),
        ({"image": "vllm/vllm-openai:v0.20.1-cu129"}, "0.20.1", True),
        ({"image": "acme/vllm:v0.20.1"}, "0.20.1", False),
        ({"image": "nvcr.io/nvidia/vllm:26.01-py3"}, NEWEST, False),
        ({"venv": "env"}, "0.31.0", False),
        ({}, NEWEST, False),
    ],
)
def test_which_facts_a_build_gets(server, release, is_stock):
    Path("env/lib/python3.12/site-packages/vllm-0.31.1.dev4+g1234567.dist-info").mkdir(parents=True)
    build = build_of(Server(model="m", **server))
    assert (build.facts.release, build.is_stock) == (release, is_stock)


@pytest.mark.parametrize(
    ("behaviour", "first"),
    [
        (Behaviour.YARN_IS_UNSCALED, "0.30.0"),
        (Behaviour.PAIRS_SWITCHES, "0.33.0"),
        (Behaviour.DRAFTS_APART, "0.33.0"),
        (Behaviour.FITS_SHORT_DRAFT, "0.33.0"),
        (Behaviour.ONE_RUNNER, "0.34.0"),
        (Behaviour.ROPE_REACHES_DRAFT, "0.35.0"),
    ],
)
def test_a_behaviour_holds_from_one_release_on(behaviour, first):
    releases = list(facts.shipped())
    having = [name for name, each in facts.shipped().items() if each.does(behaviour)]
    assert having == releases[releases.index(first) :]


def test_a_new_release_is_saved_and_what_it_has_lost_is_listed(monkeypatch, tmp_path, capsys):
    for path, text in SOURCE.items():
        Path("source", path).parent.mkdir(parents=True, exist_ok=True)
        Path("source", path).write_text(text)
    before = dict(facts.shipped())
    monkeypatch.setattr(facts, "FILE", tmp_path / "facts.jsonl")
    assert make_facts.add(Source.at(Path("source"))) == 1
    *earlier, new = facts.shipped.__wrapped__().values()
    assert earlier == list(before.values())
    switches = {"enforce-eager", "no-enforce-eager", "enable-docs", "no-enable-docs", "disable-docs"}
    assert new.spellings == {"block-size", "headless", *switches}
    assert (new[Sort.SPECULATIVE_METHOD], new[Sort.SHORT_FLAG]) == ({"ngram", "eagle"}, {"bs=block-size"})
    listed = capsys.readouterr().out.splitlines()
    lost = ["flag max-model-len", "metric vllm:prefix_cache_hits", "route /tokenize", "function run_busy_loop"]
    lost += ["flag nnodes", "behaviour drafts-apart", "default cuda"]
    lost += ["log line WorkerProc hit an exception", "variable VLLM_ALLOW_LONG_MAX_MODEL_LEN"]
    assert {f"GONE: {each}" for each in lost} <= set(listed)
    assert "gone earlier: metric vllm:gpu_prefix_cache_hits" in listed
    assert [line for line in listed if line.endswith(("enforce-eager", "a fatal error"))] == []


def test_each_listed_log_line_and_function_is_one_that_the_code_names():
    ours = drift.own_text()
    assert [each for each in (*drift.LOG_LINES, *drift.FUNCTIONS) if max(each.split(), key=len)[:16] not in ours] == []


def test_a_hook_of_the_sanitizer_that_has_changed_is_named():
    operators = "def rotary_embedding(position_ids, cos_sin_cache): ...\n"
    lost = [each for each in drift.lost_hooks(Source("0.99.0", {"vllm/_custom_ops.py": operators})) if "_ops." in each]
    assert lost == ["vllm._custom_ops.rotary_embedding(positions)", "vllm._custom_ops.concat_and_cache_mla"]
