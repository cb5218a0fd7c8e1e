"""The limits that the models' configs set, and the warnings that follow from them."""

import json
from pathlib import Path

import pytest

import harness
from harness.models.configs import Configs
from harness.models.limits import model_limits
from harness.models.matches import crossings
from harness.releases import facts
from harness.scenario.schema import Point
from tests.forked import command

TARGET = {"max_position_embeddings": 8192, "num_attention_heads": 12, "num_key_value_heads": 4}
DRAFT = {"max_position_embeddings": 512, "num_attention_heads": 4, "block_size": 16}
YARN = {
    "max_position_embeddings": 40960,
    "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768},
}


@pytest.mark.parametrize(
    ("config", "version", "length", "default"),
    [
        ({"n_positions": 512, "seq_length": 1024}, None, 512, 512),
        ({"max_position_embeddings": 1, "text_config": {"max_position_embeddings": 64}}, None, 64, 64),
        ({"transformer_layer_config": {"max_position_embeddings": 64}}, None, 64, 64),
        ({"max_position_embeddings": 64, "model_max_length": 128}, None, 128, 128),
        ({"max_position_embeddings": 64, "sliding_window": 8}, None, 64, 64),
        ({"max_position_embeddings": 64, "rope_parameters": {"rope_type": "linear", "factor": 2}}, None, 128, 128),
        ({"max_position_embeddings": 64, "rope_scaling": {"rope_type": "llama3", "factor": 8}}, None, 64, 64),
        ({"max_position_embeddings": 64, "model_type": "gemma3_text", "rope_scaling": {"factor": 8}}, None, 64, 64),
        ({"max_position_embeddings": 64, "rope_parameters": {"full": {"factor": 2}, "sliding": {}}}, None, 128, 128),
        ({"max_seq_len": 64, "original_max_position_embeddings": 8, "rope_scaling": {"type": "longrope"}}, None, 64, 8),
        (YARN, "0.29.0", 131072, 131072),
        (YARN, "0.30.0", 40960, 40960),
        ({"max_position_embeddings": "many", "rope_scaling": 3, "text_config": []}, None, None, None),
    ],
)
def test_lengths_are_derived_as_vllm_derives_them(config, version, length, default):
    limits = model_limits(config, facts.of_version(version) or facts.newest())
    assert (limits.length, limits.default_length) == (length, default)


def test_the_sliding_window_counts_only_when_it_is_disabled():
    config = {"max_position_embeddings": 64, "sliding_window": 8}
    assert model_limits(config, facts.newest(), without_sliding_window=True).length == 8


def models(target=TARGET, draft=DRAFT, k=15):
    for name, config in (("target", target), ("draft", draft)):
        Path(name).mkdir(exist_ok=True)
        Path(name, "config.json").write_text(json.dumps(config))
    return {"model": "./target", "speculative": {"method": "dflash", "model": "./draft", "num_speculative_tokens": k}}


def check(rig, server, **settings):
    return harness.check(harness.load_scenario(rig.write(server=server, request={"max_tokens": 1}), settings))


def test_the_first_length_at_which_the_draft_overruns_is_named(rig):
    found = check(rig, models())
    (launch,), (warning,) = found.launches, found.warnings
    assert (launch.served_limit, launch.target_limit, launch.draft_limit) == (8192, 8192, 512)
    assert (warning.code, warning.first_length) == ("draft-overrun", 497)
    assert "set server.max_model_len to 512 or less" in warning.ways_out


@pytest.mark.parametrize(
    ("settings", "code", "said"),
    [
        (
            {"speculative.max_model_len": 513},
            "speculative-length",
            "513 speculative max_model_len > the target's limit of 400",
        ),
        ({"num_speculative_tokens": 16}, "k", "block_size of 16"),
        ({"args.max-num-batched-tokens": 16}, "k", "exceed k + 1"),
        ({"tensor_parallel_size": 3, "speculative.draft_tensor_parallel_size": 1}, "tensor-parallel", "1, 2, 4, 12"),
        ({"tensor_parallel_size": 12}, "tensor-parallel", "The draft's 4 attention heads"),
        ({"tensor_parallel_size": 4, "speculative.draft_tensor_parallel_size": 2}, "tensor-parallel", "must be 1 or"),
        ({"prompt_tokens": [100, 400]}, "beyond-served-limit", "keep prompt_tokens to 399"),
        (
            {"max_model_len": 9000, "speculative": None},
            "target-length",
            "9000 max_model_len > the target's limit of 8192",
        ),
        (
            {"max_model_len": 9000, "speculative": None, "env.VLLM_ALLOW_LONG_MAX_MODEL_LEN": 1},
            "target-overrun",
            "first overrun at 8193",
        ),
    ],
)
def test_each_thing_that_does_not_fit_gets_one_warning_with_ways_out(rig, settings, code, said):
    (warning,) = check(rig, models() | {"max_model_len": 400}, **settings).warnings
    assert (warning.code, bool(warning.ways_out)) == (code, True)
    assert said in str(warning)


def test_k_must_be_a_multiple_of_n_predict(rig):
    (warning,) = check(rig, models(draft=TARGET | {"n_predict": 4}, k=6)).warnings
    assert warning.ways_out == ("use k 4 or 8",)


def test_overrides_reach_the_target_but_never_an_mtp_draft(rig):
    server = models(target={"text_config": TARGET}) | {"speculative": {"method": "mtp", "num_speculative_tokens": 2}}
    (launch,) = check(rig, server, **{"args.hf-overrides.text_config.max_position_embeddings": 9000}).launches
    assert (launch.served_limit, launch.draft_limit) == (9000, 8192)


def test_a_model_in_a_volume_is_read_on_the_host(rig):
    models()
    server = {"image": "any", "model": "/models/a", "container": {"volumes": ["./target:/models/a"]}}
    assert check(rig, server).launches[0].target_limit == 8192


def test_warnings_change_the_status_only_with_strict(rig):
    rig.write(server=models())
    plain, strict = command("check", rig.file), command("check", rig.file, "--strict", "--json")
    assert (plain.returncode, strict.returncode) == (0, 1)
    assert "draft limit: 512 (max_position_embeddings)" in plain.stdout
    assert json.loads(strict.stdout)["warnings"][0]["first_length"] == 434


def test_offline_it_says_what_it_could_not_read(rig):
    server = models() | {"model": "org/target"}
    Path("draft/config.json").write_text("{")
    unread = check(rig, server).unread
    assert "offline" in unread["org/target"]
    assert "not valid JSON" in unread[str(Path("draft").absolute())]


@pytest.mark.parametrize("length", ["max-9000", {"min": "max-9000", "max": "max-1"}])
def test_a_length_that_leaves_no_prompt_gets_a_warning(rig, length):
    file = rig.write(server=models() | {"max_model_len": 400}, request={"prompt_tokens": length}, ladder=None)
    assert [each.code for each in harness.check(harness.load_scenario(file)).warnings] == ["below-one-token"]


def check_on(vllm, server, **blocks):
    Path("on.yaml").write_text(json.dumps({"server": server | {"vllm": vllm}, "request": {"max_tokens": 1}} | blocks))
    return harness.check(harness.load_scenario("on.yaml"))


@pytest.mark.parametrize(
    ("vllm", "limit"), [("0.29.0", 131072), ("0.30.0", 40960), ("nightly", 40960), ("abc1234", 40960)]
)
def test_nightly_and_a_commit_get_the_newest_rule_for_yarn(vllm, limit):
    assert check_on(vllm, {"model": models(YARN)["model"]}).launches[0].target_limit == limit


@pytest.mark.parametrize(("vllm", "codes"), [("0.32.0", ["draft-overrun"]), ("0.36.0", []), ("nightly", [])])
def test_a_short_draft_overruns_only_before_its_guard(vllm, codes):
    assert [each.code for each in check_on(vllm, models()).warnings] == codes


@pytest.mark.parametrize(("vllm", "limit"), [("0.34.0", 512), ("0.35.0", 1024)])
def test_only_the_rope_keys_of_the_overrides_reach_a_draft(vllm, limit):
    overrides = {"rope_parameters": {"rope_type": "linear", "factor": 2}, "max_position_embeddings": 9000}
    assert check_on(vllm, models() | {"args": {"hf-overrides": overrides}}).launches[0].draft_limit == limit


@pytest.mark.parametrize(("version", "last_that_fits"), [("0.32.0", 1009), ("0.36.0", 1024)])
def test_dflash_keeps_back_some_of_the_budget_only_in_older_releases(version, last_that_fits):
    server = models(draft=TARGET) | {"args": {"max-num-batched-tokens": 1024}}

    def at(length):
        return Point.model_validate({"server": server, "request": {"prompt_tokens": length}})

    assert list(crossings(Configs(), at, [900, 1100], {"vllm": version})) == [last_that_fits + 1]


def test_a_ladder_over_k_is_warned_of_the_first_k_that_overruns():
    blocks = {"request": {"prompt_tokens": 500, "max_tokens": 1}, "ladder": {"num_speculative_tokens": [5, 15]}}
    (warning,) = check_on("0.29.0", models(), **blocks).warnings
    assert "k 12, the draft would first overrun at 500 prompt tokens" in warning.message
