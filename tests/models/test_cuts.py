import copy

import pytest

from harness.models.cuts import Cut, expert_cuts, layer_cuts, position_cut, shape_of
from harness.models.limits import model_limits, overridden
from harness.releases import facts
from tests.models import families
from tests.models.families import SERVERS


def labels(cuts):
    return [cut.label for cut in cuts]


def counts(cuts):
    return [int(label.split()[0]) for label in labels(cuts)]


@pytest.mark.parametrize(
    ("name", "layers", "in_two_stages", "experts"),
    [
        ("gdn-dflash", [4, 12], [8, 16], [8, 64]),
        ("qwen3-moe-draft", [2, 12], [2, 12], [8, 32]),
        ("deepseek", [4, 15], [8, 16], [16, 64]),
        ("gemma3", [6, 18], [12, 24], []),
        ("gemma3n", [20], [30], []),
        ("nemotron-h", [6, 13], [14], [6, 32]),
        ("llama4", [4, 12], [8, 16], [2, 32]),
        ("gpt-oss-eagle3", [4, 8], [4, 8], [4, 8]),
        ("gpt2", [2, 4], [2, 4], []),
    ],
)
def test_each_family_keeps_every_kind_of_layer_and_enough_experts(name, layers, in_two_stages, experts):
    target, draft, method = SERVERS[name]
    by_layers, by_experts = layer_cuts(target, draft, method), expert_cuts(target, draft)
    assert (counts(by_layers), counts(by_experts)) == (layers, experts)
    assert counts(layer_cuts(target, draft, method, stages=2)) == in_two_stages
    assert [shape_of(overridden(target, cut.target))[0] for cut in by_layers] == layers
    assert [shape_of(overridden(target, cut.target))[1] for cut in by_experts] == experts


def test_a_dflash_draft_taps_layers_that_exist_and_gets_its_settings_whole():
    assert layer_cuts(*SERVERS["gdn-dflash"])[0] == Cut(
        {"text_config": {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}},
        {"num_target_layers": 4, "dflash_config": {"mask_token_id": 248070, "target_layer_ids": [0, 1, 2, 3]}},
        "4 layers",
    )


def test_both_ways_to_name_a_dflash_drafts_taps_stay_in_step():
    draft = {"eagle_aux_hidden_state_layer_ids": [2, 9, 20], "dflash_config": {"target_layer_ids": [1, 8, 19]}}
    changes = layer_cuts(families.QWEN3, draft, "dflash")[0].draft
    assert changes == {"eagle_aux_hidden_state_layer_ids": [1, 2], "dflash_config": {"target_layer_ids": [0, 1]}}


def test_an_eagle3_draft_keeps_three_taps():
    cut = layer_cuts(families.QWEN3, families.EAGLE3, "eagle3")[0]
    assert (cut.label, cut.draft) == ("3 layers", {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]})


def test_an_independent_draft_is_cut_with_its_target_or_alone():
    assert layer_cuts(*SERVERS["qwen3-moe-draft"])[0].draft["num_hidden_layers"] == 2
    assert labels(layer_cuts({"n_layer": 2}, families.GPT2, "draft_model"))[0] == "2 layers in the draft"
    assert layer_cuts(families.QWEN3, families.QWEN3, "eagle")[0].draft == {}


def test_lists_of_indexes_lose_the_layers_that_are_gone():
    linear = {"head_dim": 128, "kda_layers": [1, 2, 3, 5, 6, 7], "full_attn_layers": [4, 8]}
    target = {"num_hidden_layers": 8, "linear_attn_config": linear, "eos_token_id": list(range(8))}
    assert layer_cuts(target, None, None)[0].target == {
        "num_hidden_layers": 4,
        "linear_attn_config": {"head_dim": 128, "kda_layers": [1, 2, 3], "full_attn_layers": [4]},
    }
    assert layer_cuts(families.LLAMA4, None, None)[0].target["text_config"]["moe_layers"] == [1, 3]


def test_a_model_that_is_already_small_has_no_cuts():
    assert layer_cuts({"num_hidden_layers": 4, "full_attention_interval": 4}, None, None) == []
    assert layer_cuts({"num_hidden_layers": 2}, None, None) == []
    assert expert_cuts({"num_experts": 8, "num_experts_per_tok": 8}, None) == []


def test_experts_divide_by_the_ranks():
    assert counts(expert_cuts(families.NEMOTRON_H, None, ranks=4)) == [8, 32]
    assert counts(expert_cuts(families.DEEPSEEK, None, ranks=32)) == [32, 64]


LINEAR = {"max_position_embeddings": 4096, "rope_scaling": {"type": "linear", "factor": 4.0}}
TWO_KEYS = {"seq_length": 8192, "max_position_embeddings": 32768, "model_max_length": 16384}


@pytest.mark.parametrize("config", [*(server[0] for server in SERVERS.values()), families.DFLASH, LINEAR, TWO_KEYS])
@pytest.mark.parametrize("positions", [512, 501])
@pytest.mark.parametrize("version", ["0.29.0", "0.36.0"])
def test_the_limit_becomes_the_one_asked_for(config, positions, version):
    cut = overridden(config, position_cut(config, positions))
    assert model_limits(cut, facts.shipped()[version]).length == positions


def test_a_config_without_a_limit_cannot_be_given_one():
    assert position_cut({"num_hidden_layers": 4}, 512) is None


@pytest.mark.parametrize("odd", [None, True, -1, 0, 10**400, 2.5, float("nan"), "x", [], [[]], {"factor": 1e999}])
def test_odd_values_raise_nothing_and_no_config_is_changed(odd):
    for target, draft, method in SERVERS.values():
        text = target.get("text_config", target)
        pairs = [(text | {key: odd}, draft) for key in [*text, "text_config", "linear_attn_config", "rope_scaling"]]
        for pair in pairs + [(target, draft | {key: odd}) for key in draft or ()]:
            before = copy.deepcopy(pair)
            assert len(layer_cuts(*pair, method, stages=2)) <= 2
            assert len(expert_cuts(*pair)) <= 2
            position_cut(pair[0], 512)
            assert pair == before
