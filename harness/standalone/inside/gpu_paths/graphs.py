"""Imitates full CUDA graphs. vLLM still chooses which to capture, and which one a batch gets.

A replay runs the kernels of the capture on the buffers of the capture, whatever the batch really is. So here it calls
the model again with the arguments and the metadata of the capture. Piecewise graphs run as eager code.
"""

from __future__ import annotations

import functools
import importlib
import sys
from types import SimpleNamespace
from typing import Any

from ..wrapping import around

# What is left of each mode once nothing is compiled. None is vLLM's default.
_WITHOUT_PIECES = {None: "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE": "FULL_DECODE_ONLY", "PIECEWISE": "NONE"}


def allow_graphs(module: Any) -> None:
    """Tell vLLM that the CPU's platform has graphs, and compile nothing."""

    def set_modes(config: Any) -> None:
        modes, settings = importlib.import_module("vllm.config.compilation"), config.compilation_config
        asked = getattr(settings.cudagraph_mode, "name", None)
        if asked is None and config.optimization_level < 2:  # these levels have no full graphs
            asked = "NONE"
        settings.mode = modes.CompilationMode.NONE
        settings.cudagraph_mode = modes.CUDAGraphMode[_WITHOUT_PIECES.get(asked, asked)]

    module.CpuPlatform.apply_config_platform_defaults = staticmethod(set_modes)
    module.CpuPlatform.support_static_graph_mode = staticmethod(lambda: True)
    module.CpuPlatform.get_global_graph_pool = lambda _: None


def refresh_captured_attention(module: Any) -> None:
    """Give each graph the CPU attention's newest metadata. FlashAttention's lies in buffers that each step fills."""
    builder = module.CPUAttentionMetadataBuilder
    builder._cudagraph_support = sys.modules["vllm.v1.attention.backend"].AttentionCGSupport.UNIFORM_BATCH
    builder.captured = ()

    @around(builder, "build_for_cudagraph_capture")
    def _(build: Any, self: Any, *arguments: Any, **keywords: Any) -> Any:
        metadata = build(self, *arguments, **keywords)
        self.captured += (metadata,)
        return metadata

    @around(builder, "build")
    def _(build: Any, self: Any, *arguments: Any, **keywords: Any) -> Any:
        newest = build(self, *arguments, **keywords)
        for metadata in self.captured:
            vars(metadata).update(vars(newest))
        return newest


def capture_for_v1(runner: Any) -> None:
    """Capture the graphs of the V1 runner, which has them for the target alone."""
    contexts = sys.modules["vllm.forward_context"]
    graphs: dict[Any, Any] = {}

    @around(runner.model, "forward")
    def _(forward: Any, *arguments: Any, **keywords: Any) -> Any:
        context = contexts.get_forward_context()
        if context.cudagraph_runtime_mode.name == "FULL":
            this_call = context.attn_metadata, context.slot_mapping, arguments, keywords
            captured = graphs.setdefault(context.batch_descriptor, this_call)
            context.attn_metadata, context.slot_mapping, arguments, keywords = captured
        return forward(*arguments, **keywords)

    for mode, batches in runner.cudagraph_dispatcher.get_capture_descs():
        runner._capture_cudagraphs(batches, mode)


def capture_as_functions(module: Any) -> None:
    """Make each graph of the V2 runner, and of its drafts, the function that it would record."""
    modes = module.CUDAGraphMode

    @module.torch.inference_mode()  # type: ignore[untyped-decorator]
    def capture(manager: Any, create_forward_fn: Any, progress_bar_desc: str = "") -> None:
        for batch in manager._capture_descs.get(modes.FULL, ()):
            replay = functools.partial(create_forward_fn(batch, warmup=False), modes.NONE)
            replay()
            manager.graphs[batch] = SimpleNamespace(replay=replay)
        manager._graphs_captured = True

    module.CudaGraphManager.capture = capture
