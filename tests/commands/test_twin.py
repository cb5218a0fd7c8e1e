"""`crashladder twin`. tests/real/ runs the twins."""

import json
from pathlib import Path

import pytest

import harness
from harness.models import widths
from harness.scenario import axes
from tests.forked import command
from tests.reported_shapes import QWEN, local_models


def twin(*words):
    done = command("twin", *words)
    assert done.returncode == 0, done.stderr
    Path("twin.yaml").write_text(done.stdout)
    return harness.load_scenario("twin.yaml"), done.stdout


def scenario_for(config=QWEN, **blocks):
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(config))
    server = {"vllm": "0.29.0", "model": "./model"} | blocks.pop("server", {})
    Path("original.yaml").write_text(json.dumps({"server": server} | blocks))
    return "original.yaml"


def test_the_twin_keeps_the_order_of_limits_and_rungs():
    made, text = twin("h200-short-draft", *local_models("h200-short-draft"))
    server, text_config = made.server, made.server.target_config["text_config"]
    assert (server.vllm, server.gpu_paths, server.sanitize, server.k) == ("0.29.0", True, True, 15)
    assert (server.draft_config["max_position_embeddings"], server.max_model_len) == (1152, 2176)
    assert [rung > 1152 for rung in made.ladder["prompt_tokens"]] == [False, False, True, True, True]
    assert (text_config["num_hidden_layers"], set(text_config["layer_types"])) == (
        4,
        {"sliding_attention", "full_attention"},
    )
    assert server.draft_config["hidden_size"] == text_config["hidden_size"] == 256
    assert "# - tensor_parallel_size" in text
    assert "# - the target's quantization" in text
    assert "quantization_config" not in text
    assert str(Path.cwd()) not in text, "it needs none of the original's files"


def test_a_twin_is_no_stand_in_for_its_original():
    made, _ = twin("spark-gdn-gather", *local_models("spark-gdn-gather"))
    assert (made.name, made.known, made.look_for, made.expect) == ("spark-gdn-gather-twin", False, None, ())
    assert "the original may still fail" in made.description


def test_an_unknown_build_gets_each_release_and_a_known_one_the_nearest():
    words = ["spark-gdn-gather", *local_models("spark-gdn-gather")]
    made, _ = twin(*words)
    assert made.matrix["vllm"] == ["0.20.0", "0.29.0"]
    assert axes.point_at(made, axes.variants(made)[0] | {"num_speculative_tokens": 5}).request.length == 6
    made, text = twin(*words, "--set", "vllm=0.21.0")
    assert (made.server.vllm, "vllm" in made.matrix, "may lack the bug" in text) == ("0.20.0", False, True)


def test_what_is_left_out_is_named_and_its_value_is_not():
    server = {"args": {"api-key": "sk-private", "block-size": 64}, "env": {"OUR_HOST": "private.example"}}
    made, text = twin(scenario_for(server=server, matrix={"tensor_parallel_size": [1, 2], "args.block-size": [32, 64]}))
    assert "private" not in text
    assert all(name in text for name in ("api-key", "OUR_HOST", "the other values of tensor_parallel_size"))
    assert made.matrix == {"server.args.block-size": [32, 64]}


def test_every_token_of_a_config_is_moved_into_the_vocabulary():
    small = widths.with_small_vocabulary(QWEN)
    tokens = [
        value for each in (small, small["text_config"]) for key, value in each.items() if "token_id" in key and value
    ]
    assert len(set(tokens)) == len(tokens) == 6
    assert max(tokens) < small["text_config"]["vocab_size"]


@pytest.mark.parametrize(
    ("blocks", "status", "cause"),
    [
        ({"server": {"model": "./missing"}}, 125, "cannot read the config"),
        ({"config": {}}, 2, "no model_type"),
        ({"matrix": {"variant": {"a": {}, "b": {"speculative": {"method": "ngram"}}}}}, 2, "the variant b has other"),
        ({"workload": {"script": "true"}}, 2, "cannot scale"),
        ({"server": {"speculative": {"model": "./model", "num_speculative_tokens": 3}}}, 2, "speculative.method"),
    ],
)
def test_what_can_have_no_twin_is_refused(blocks, status, cause):
    done = command("twin", scenario_for(**blocks))
    assert (done.returncode, done.stdout, cause in done.stderr) == (status, "", True), done.stderr


def test_lengths_keep_their_order_and_their_small_distances():
    server = {"args": {"max-num-batched-tokens": 8192}}
    made, _ = twin(scenario_for(server=server, ladder={"prompt_tokens": [100, 4000, 4096, 4097, 8192, 8193, 64000]}))
    assert made.ladder["prompt_tokens"] == [100, 384, 480, 481, 737, 738, 994]
    assert (made.server.args["max-num-batched-tokens"], made.server.max_model_len) == (737, 1250)


def test_a_reply_that_reached_the_limit_still_does():
    blocks = {"request": {"prompt_tokens": 8000}, "ladder": {"max_tokens": [100, 192]}}
    made, _ = twin(scenario_for(server={"max_model_len": 8192}, **blocks))
    assert made.request.length + made.ladder["max_tokens"][-1] == made.server.max_model_len < 8192


def test_no_variant_gets_the_settings_of_another():
    variants = {"graphs": {"temperature": 1}, "eager": {"args.enforce-eager": True, "prefix_caching": False}}
    made, _ = twin(scenario_for(matrix={"variant": variants}))
    servers = axes.servers(made)
    assert [(each.is_eager, each.prefix_caching) for each in servers] == [(False, None), (True, False)]
