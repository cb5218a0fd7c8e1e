"""Configs in the shapes of the models in the two reports. They are written from what is public of each family."""

import json
from pathlib import Path

_DRAFT = {"model_type": "qwen3", "dtype": "bfloat16", "hidden_act": "silu", "num_hidden_layers": 5, "block_size": 16}
_DRAFT |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": False}

MUSE = {
    "architectures": ["MuseGlimmerForConditionalGeneration"],
    "model_type": "muse_glimmer",
    "dtype": "bfloat16",
    "image_token_id": 200092,
    "video_token_id": 200091,
    "quantization_config": {"quant_method": "compressed-tensors", "format": "float-quantized"},
    "text_config": {
        "model_type": "muse_glimmer_text",
        "vocab_size": 202048,
        "hidden_size": 6656,
        "intermediate_size": 19968,
        "num_hidden_layers": 52,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "sliding_window": 2048,
        "layer_types": (["sliding_attention"] * 3 + ["full_attention"]) * 13,
        "no_rope_layers": [1, 1, 1, 0] * 13,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
        "rms_norm_eps": 1e-05,
        "bos_token_id": 200000,
        "eos_token_id": 200001,
    },
    "vision_config": {"model_type": "muse_glimmer_vision", "hidden_size": 1536, "num_hidden_layers": 50},
}
MUSE_DRAFT = _DRAFT | {
    "architectures": ["DFlash2DraftModel"],
    "vocab_size": 202048,
    "hidden_size": 6656,
    "intermediate_size": 19968,
    "max_position_embeddings": 131072,
    "layer_types": ["sliding_attention"] * 5,
    "use_sliding_window": True,
    "sliding_window": 2048,
    "num_target_layers": 52,
    "dflash_config": {
        "mask_token_id": 201818,
        "target_layer_ids": [1, 13, 25, 37, 49],
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
    },
}
QWEN = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "image_token_id": 248056,
    "video_token_id": 248057,
    "vision_start_token_id": 248053,
    "vision_end_token_id": 248054,
    "tie_word_embeddings": False,
    "quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "text_config": {
        "model_type": "qwen3_5_text",
        "dtype": "bfloat16",
        "vocab_size": 248320,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "attn_output_gate": True,
        "full_attention_interval": 4,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 16,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "mamba_ssm_dtype": "float32",
        "mtp_num_hidden_layers": 1,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-06,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000000,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
        "pad_token_id": None,
        "eos_token_id": 248044,
    },
    "vision_config": {"depth": 27, "hidden_size": 1152, "num_heads": 16, "out_hidden_size": 5120},
}
QWEN_DRAFT = _DRAFT | {
    "architectures": ["DFlashDraftModel"],
    "auto_map": {"AutoModel": "dflash.DFlashDraftModel"},
    "vocab_size": 248320,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "max_position_embeddings": 262144,
    "layer_types": ["full_attention"] * 5,
    "num_target_layers": 64,
    "dflash_config": {"mask_token_id": 248070, "target_layer_ids": [1, 16, 31, 46, 61]},
}
_PAIRS = {"h200-short-draft": (MUSE, MUSE_DRAFT), "spark-gdn-gather": (QWEN, QWEN_DRAFT)}


def local_models(example):
    """Write an example's two configs, and nothing else. Return the options that make the example use them."""
    words = []
    for setting, config in zip(("model", "speculative.model"), _PAIRS[example], strict=True):
        folder = Path(f"{example}-{setting}").absolute()
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        words += ["--set", f"{setting}={folder}"]
    return words
