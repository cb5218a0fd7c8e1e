"""Takes back what vLLM's CPU build turns off or replaces. 0.20.0 also lacks some parts that 0.29.0 has."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

from ..wrapping import around

# They choose Triton's kernels unless they are told that this is the CPU.
_WITH_TRITON_KERNELS = (".qwen_gdn_linear_attn", ".ops.causal_conv1d")
# The CPU's platform overwrites these.
_KEPT_SETTINGS = (
    ("scheduler_config", "async_scheduling"),
    ("compilation_config", "cudagraph_capture_sizes"),
    ("cache_config", "mamba_ssm_cache_dtype"),
    ("parallel_config", "distributed_executor_backend"),
)
# The V1 runner's own methods, which the CPU's runner overrides.
_OVERRIDDEN_METHODS = (
    "_zero_block_ids",  # in a hybrid, a block that held a GDN state would be read as NaN
    "_copy_draft_token_ids_to_cpu",
    "_get_draft_token_ids_cpu",
    "_copy_valid_sampled_token_count",
    "_get_valid_sampled_token_count",
)


def restore_platform(module: Any) -> None:
    """Keep the settings that a GPU would have, and its choice of kernels."""
    platform = module.CpuPlatform
    update = platform.check_and_update_config

    def update_and_restore(config: Any) -> None:
        kept = [(getattr(config, section), name) for section, name in _KEPT_SETTINGS]
        values = [getattr(section, name) for section, name in kept]
        update(config)
        for (section, name), value in zip(kept, values):
            setattr(section, name, value)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # as on a GPU, and it halves the time of a boot

    platform.check_and_update_config = staticmethod(update_and_restore)
    platform.is_cpu = lambda _: not sys._getframe(1).f_globals["__name__"].endswith(_WITH_TRITON_KERNELS)
    platform.num_compute_units = staticmethod(lambda device_id=0: 1)
    del platform.update_block_size_for_backend  # every platform's own fits the blocks to a hybrid model


def use_plain_products(module: Any) -> None:
    """Multiply by the weights as they are. The CPU's packing removes them, and GDN and DFlash read them."""

    def product(inputs: Any, weight: Any, bias: Any) -> Any:
        # In float16, Qwen3.5 hands its draft float32.
        return module.torch.nn.functional.linear(inputs.to(weight.dtype), weight, bias)

    module.dispatch_cpu_unquantized_gemm = lambda layer, remove_weight: setattr(layer, "cpu_linear", product)


def stand_in_for_flash_attention(module: Any) -> None:
    """Let the CPU's attention serve a DFlash draft, and write the KV cache in a step of its own."""
    backend, attention = module.CPUAttentionBackend, module.CPUAttentionBackendImpl
    if hasattr(attention, "do_kv_cache_update"):
        return

    def write(self: Any, layer: Any, key: Any, value: Any, kv_cache: Any, slot_mapping: Any) -> None:
        keys, values = kv_cache.unbind(0)
        instructions = module._get_attn_isa(key.dtype, keys.shape[-2], self.head_size)
        module.ops.cpu_attn_reshape_and_cache(key, value, keys, values, slot_mapping, instructions)

    attention.do_kv_cache_update = write
    backend.forward_includes_kv_cache_update = False
    backend.supports_non_causal = staticmethod(lambda: True)


def restore_runner(module: Any) -> None:
    """Give the CPU's V1 runner the GPU's Triton kernels, its separate buffers on the device, and its async copies."""
    runner = module.CPUModelRunner
    module._torch_cuda_wrapper = contextlib.nullcontext
    runner._postprocess_tensors = runner._postprocess_triton = lambda _: None
    for name in set(_OVERRIDDEN_METHODS) & set(vars(runner)):
        delattr(runner, name)
    if not hasattr(runner, "_setup_eagle3_aux_hidden_state_outputs"):
        around(runner, "load_model")(_load_with_tapped_layers)


def _load_with_tapped_layers(load: Any, runner: Any, **keywords: Any) -> None:
    """Load a model, and tell it which layers its draft reads."""
    load(runner, **keywords)
    if runner.use_aux_hidden_state_outputs:
        layers = runner._get_eagle3_aux_layers_from_config()
        runner.model.set_aux_hidden_state_layers(layers or runner.model.get_eagle3_default_aux_hidden_state_layers())
