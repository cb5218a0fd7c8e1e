"""Run by vLLM's Python: loads each cut config in both ways, and writes the shapes that result."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModel
from vllm.config import ModelConfig
from vllm.transformers_utils.config import get_config

EXPERTS = ("num_experts", "n_routed_experts", "num_local_experts")


def shape(config):
    text = config.get_text_config()
    return [text.num_hidden_layers, next((getattr(text, key) for key in EXPERTS if hasattr(text, key)), None)]


def from_file(folder):
    config = AutoConfig.from_pretrained(folder / "cut")
    with torch.device("meta"):
        AutoModel.from_config(config.get_text_config())
    return shape(config)


def from_flag(folder):
    """Apply the overrides in the two steps that ModelConfig takes, without its slow look at the model's class."""
    overrides = json.loads((folder / "overrides.json").read_text())
    mappings = {key: value for key, value in overrides.items() if isinstance(value, dict)}
    flat = {key: value for key, value in overrides.items() if key not in mappings}
    config = get_config(folder / "whole", trust_remote_code=False, hf_overrides_kw=flat)
    object.__new__(ModelConfig)._apply_dict_overrides(config, mappings)
    return shape(config)


root = Path(sys.argv[1])
folders = sorted(root.iterdir())
# vLLM registers config classes of its own with transformers, so the files come first.
shapes = {folder.name: [from_file(folder)] for folder in folders}
for folder in folders:
    if (folder / "overrides.json").exists():
        shapes[folder.name].append(from_flag(folder))
(root / "shapes.json").write_text(json.dumps(shapes))
