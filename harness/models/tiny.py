"""Tiny models with random weights and a byte-level tokenizer. Nothing is downloaded."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import TensorSpec, serialize_file

_SPECIAL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|mask|>")
_VOCABULARY, _HIDDEN, _INTERMEDIATE, _HEAD = 256 + len(_SPECIAL), 128, 256, 64
_TARGET_LAYERS = 4
_TAPPED_LAYERS = [0, 2]  # of the target, whose hidden states a DFlash draft reads
_CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

Shapes = dict[str, tuple[int, ...]]


def missing(folder: Path) -> dict[str, Callable[[Path], None]]:
    """Return the name of each of the demo's models that `folder` lacks, with the function that writes it."""
    writers: dict[str, Callable[[Path], None]] = {
        "target": partial(write_qwen, layers=_TARGET_LAYERS, positions=8192),
        "draft-512": partial(write_qwen, layers=1, positions=512),
        "dflash-512": partial(write_dflash, positions=512),
        "medusa": _write_medusa,
        "prefix-lm": _write_prefix_lm,
    }
    return {name: write for name, write in writers.items() if not (folder / name / "config.json").exists()}


def write_qwen(folder: Path, layers: int, positions: int) -> None:
    """Write a Qwen3 model, which can be a target or a draft."""
    body = {"embed_tokens": (_VOCABULARY, _HIDDEN), "norm": (_HIDDEN,), **_layer_shapes(layers)}
    shapes = {f"model.{name}": shape for name, shape in body.items()} | {"lm_head": (_VOCABULARY, _HIDDEN)}
    _write_checkpoint(folder, _config("Qwen3ForCausalLM", layers, positions), shapes)


def write_dflash(folder: Path, positions: int) -> None:
    """Write a DFlash draft for the tiny target."""
    config = _config("DFlashDraftModel", 1, positions) | {
        "block_size": 16,
        "num_target_layers": _TARGET_LAYERS,
        "dflash_config": {"mask_token_id": _VOCABULARY - 1, "target_layer_ids": _TAPPED_LAYERS},
    }
    # A DFlash draft uses the target's embedding and head.
    own_shapes: Shapes = {"norm": (_HIDDEN,), "hidden_norm": (_HIDDEN,), "fc": (_HIDDEN, _HIDDEN * len(_TAPPED_LAYERS))}
    _write_checkpoint(folder, config, _layer_shapes(1) | own_shapes)


def _write_medusa(folder: Path) -> None:
    """Write three Medusa heads for the tiny target. They have no weights, so they need `--load-format dummy`."""
    kind = {"architectures": ["MedusaModel"], "model_type": "medusa", "dtype": "bfloat16"}
    sizes = {"vocab_size": _VOCABULARY, "hidden_size": _HIDDEN, "num_heads": 3, "num_hidden_layers": 1}
    _write_description(folder, kind | sizes)


def _write_prefix_lm(folder: Path) -> None:
    """Write an HRM-Text model, whose prompt vLLM cannot split into chunks. It needs `--load-format dummy`."""
    hrm_settings = {"model_type": "hrm_text", "H_cycles": 1, "L_cycles": 1}
    _write_description(folder, _config("HrmTextForCausalLM", layers=1, positions=4096) | hrm_settings)


def _config(architecture: str, layers: int, positions: int) -> dict[str, Any]:
    """Return the config.json of a tiny Qwen3 model with this architecture, depth and number of positions."""
    return {
        "architectures": [architecture],
        "model_type": "qwen3",
        "vocab_size": _VOCABULARY,
        "hidden_size": _HIDDEN,
        "intermediate_size": _INTERMEDIATE,
        "num_hidden_layers": layers,
        "num_attention_heads": _HIDDEN // _HEAD,
        "num_key_value_heads": _HIDDEN // _HEAD,
        "head_dim": _HEAD,
        "hidden_act": "silu",
        "max_position_embeddings": positions,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
        "bos_token_id": 256,  # <|endoftext|>, the first special token after the 256 bytes
        "eos_token_id": 258,  # <|im_end|>
    }


def _layer_shapes(count: int) -> Shapes:
    """Return the shape of each weight in `count` decoder layers."""
    layer: Shapes = {
        **{f"self_attn.{part}_proj": (_HIDDEN, _HIDDEN) for part in "qkvo"},
        **{f"self_attn.{part}_norm": (_HEAD,) for part in "qk"},
        **{f"mlp.{part}_proj": (_INTERMEDIATE, _HIDDEN) for part in ("gate", "up")},
        "mlp.down_proj": (_HIDDEN, _INTERMEDIATE),
        "input_layernorm": (_HIDDEN,),
        "post_attention_layernorm": (_HIDDEN,),
    }
    return {f"layers.{number}.{name}": shape for number in range(count) for name, shape in layer.items()}


def _write_checkpoint(folder: Path, config: dict[str, Any], shapes: Shapes) -> None:
    """Write the config, the tokenizer and seeded random weights of the given shapes."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    weights = {}
    for name, shape in shapes.items():
        is_norm = len(shape) == 1
        values = np.ones(shape) if is_norm else random.uniform(-0.05, 0.05, shape)
        # NumPy has no bfloat16, which is the upper half of a float32.
        weights[f"{name}.weight"] = (values.astype("<f4").view("<u4") >> 16).astype("<u2")
    specs = {
        name: TensorSpec(dtype="bfloat16", shape=array.shape, data_ptr=array.ctypes.data, data_len=array.nbytes)
        for name, array in weights.items()
    }
    serialize_file(specs, str(folder / "model.safetensors"), metadata={"format": "pt"})
    (folder / "model.safetensors").chmod(0o644)  # so that a server that runs as another user can read it
    _write_description(folder, config)


def _write_description(folder: Path, config: dict[str, Any]) -> None:
    """Write the tokenizer and the config. The config comes last, so a model that has one is complete."""
    folder.mkdir(parents=True, exist_ok=True)
    end_of_turn = _SPECIAL[2]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end_of_turn, "chat_template": _CHAT_TEMPLATE}
    for name, content in (("tokenizer", _tokenizer()), ("tokenizer_config", settings), ("config", config)):
        (folder / f"{name}.json").write_text(json.dumps(content, indent=1))


def _tokenizer() -> dict[str, Any]:
    """Return the tokenizer.json of a tokenizer with one token for each byte, followed by the special tokens.

    That format spells a printable byte as itself, and the unprintable ones as the letters from U+0100 on.
    """
    unprintable = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    spelling = {byte: chr(256 + number) for number, byte in enumerate(unprintable)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    options = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": 256 + n, "content": text, "special": True, **options} for n, text in enumerate(_SPECIAL)
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {spelling.get(b, chr(b)): b for b in range(256)}, "merges": []},
    }
