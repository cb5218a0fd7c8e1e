"""Configs with the layout of well-known models. Settings that no cut reads are left to their defaults."""


def config(model_type, architecture, **settings):
    return {"model_type": model_type, "architectures": [architecture], **settings}


GDN_HYBRID = config(
    "qwen3_5_moe",
    "Qwen3_5MoeForConditionalGeneration",
    text_config={
        "model_type": "qwen3_5_moe_text",
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "full_attention_interval": 4,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 10,
        "mlp_only_layers": [],
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "mtp_num_hidden_layers": 1,
        "max_position_embeddings": 262144,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    },
)
DFLASH = config(
    "qwen3",
    "DFlashDraftModel",
    hidden_size=2048,
    num_hidden_layers=8,
    layer_types=["full_attention"] * 8,
    block_size=16,
    num_target_layers=40,
    dflash_config={"mask_token_id": 248070, "target_layer_ids": [1, 10, 19, 28, 37]},
    max_position_embeddings=262144,
    rope_theta=1e7,
    rope_scaling={"type": "yarn", "factor": 64.0, "original_max_position_embeddings": 4096},
)
EAGLE3 = config("llama", "LlamaForCausalLMEagle3", num_hidden_layers=1, max_position_embeddings=2048)
QWEN3 = config("qwen3", "Qwen3ForCausalLM", num_hidden_layers=28, max_window_layers=28, max_position_embeddings=40960)
QWEN3_MOE = config(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    num_hidden_layers=48,
    max_window_layers=48,
    decoder_sparse_step=1,
    mlp_only_layers=[],
    num_experts=128,
    num_experts_per_tok=8,
    max_position_embeddings=40960,
)
DEEPSEEK = config(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    num_hidden_layers=61,
    first_k_dense_replace=3,
    moe_layer_freq=1,
    n_routed_experts=256,
    num_experts_per_tok=8,
    n_group=8,
    topk_group=4,
    max_position_embeddings=163840,
    rope_theta=10000,
    rope_scaling={"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale_all_dim": 1.0},
)
GEMMA3 = config(
    "gemma3",
    "Gemma3ForConditionalGeneration",
    text_config={
        "model_type": "gemma3_text",
        "num_hidden_layers": 62,
        "sliding_window": 1024,
        "max_position_embeddings": 131072,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
)
GEMMA3N = config(
    "gemma3n_text",
    "Gemma3nForCausalLM",
    num_hidden_layers=35,
    num_kv_shared_layers=15,
    layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 7,
    activation_sparsity_pattern=[0.95] * 10 + [0.0] * 25,
    intermediate_size=[16384] * 35,
    max_position_embeddings=32768,
)
NEMOTRON_H = config(
    "nemotron_h",
    "NemotronHForCausalLM",
    num_hidden_layers=52,
    hybrid_override_pattern="MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME",
    n_routed_experts=128,
    num_experts_per_tok=6,
    n_group=1,
    topk_group=1,
    max_position_embeddings=262144,
)
LLAMA4 = config(
    "llama4",
    "Llama4ForConditionalGeneration",
    text_config={
        "model_type": "llama4_text",
        "num_hidden_layers": 48,
        "interleave_moe_layer_step": 2,
        "moe_layers": list(range(1, 48, 2)),
        "no_rope_layers": [1, 1, 1, 0] * 12,
        "num_local_experts": 128,
        "num_experts_per_tok": 1,
        "max_position_embeddings": 1048576,
    },
)
GPT_OSS = config(
    "gpt_oss",
    "GptOssForCausalLM",
    num_hidden_layers=24,
    layer_types=["sliding_attention", "full_attention"] * 12,
    num_local_experts=32,
    num_experts_per_tok=4,
    max_position_embeddings=131072,
    rope_theta=150000,
    rope_scaling={"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False},
)
GPT2 = config("gpt2", "GPT2LMHeadModel", n_layer=12, n_positions=1024)

# A target, its draft and the speculative method.
SERVERS = {
    "gdn-dflash": (GDN_HYBRID, DFLASH, "dflash"),
    "qwen3-moe-draft": (QWEN3_MOE, QWEN3, "draft_model"),
    "deepseek": (DEEPSEEK, None, "mtp"),
    "gemma3": (GEMMA3, None, None),
    "gemma3n": (GEMMA3N, None, None),
    "nemotron-h": (NEMOTRON_H, None, None),
    "llama4": (LLAMA4, None, None),
    "gpt-oss-eagle3": (GPT_OSS, EAGLE3, "eagle3"),
    "gpt2": (GPT2, None, None),
}
