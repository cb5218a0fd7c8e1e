"""Lists what is changed in each module. A change that cannot be made stops the server."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from ..imports import INTERPRETER, Patch
from ..wrapping import around
from . import CANNOT, RELEASES, build, device, graphs, vision

_VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",  # with this, vLLM takes a Triton that has no driver
    "TRITON_INTERPRET": "1",
    "TORCHDYNAMO_DISABLE": "1",
}


def patches() -> Iterator[tuple[str, Patch]]:
    """Set the variables that the imitation needs, and yield each patch after the name of its module."""
    os.environ.update(_VARIABLES)
    for module, patch in (
        ("vllm.version", _require_known_release),
        (INTERPRETER, _attach_to_interpreter),
        ("transformers", vision.allow_imports),
        ("vllm.platforms.cpu", build.restore_platform),
        ("vllm.platforms.cpu", graphs.allow_graphs),
        ("vllm.model_executor.layers.utils", build.use_plain_products),
        ("vllm.v1.attention.backends.cpu_attn", build.stand_in_for_flash_attention),
        ("vllm.v1.attention.backends.cpu_attn", graphs.refresh_captured_attention),
        ("vllm.v1.worker.cpu_model_runner", build.restore_runner),
        ("vllm.v1.worker.gpu.cudagraph_utils", graphs.capture_as_functions),
        ("vllm.v1.worker.cpu_worker", _start_as_on_a_gpu),
    ):
        yield module, functools.partial(_apply, patch)


def _apply(patch: Patch, module: Any) -> None:
    try:
        patch(module)
    except Exception as error:
        raise RuntimeError(f"{CANNOT}: {module.__name__}: {error}") from None


def _require_known_release(version: Any) -> None:
    if version.__version__.partition("+")[0] not in RELEASES:
        raise ValueError(f"it knows vLLM {' and '.join(RELEASES)}, and this is {version.__version__}")


def _attach_to_interpreter(interpreter: Any) -> None:
    from .. import gaps  # these need NumPy, which most processes never load
    from . import argmax

    gaps.fill(interpreter)
    argmax.compare_in_pairs(interpreter)


def _start_as_on_a_gpu(workers: Any) -> None:
    """Make a worker end its start as a GPU's does: it captures its graphs, and the V2 runner then warms up."""
    device.add_streams(sys.modules["torch"])

    @around(workers.CPUWorker, "compile_or_warm_up_model")
    def _(warm_up: Any, worker: Any) -> Any:
        if worker.use_v2_model_runner:
            _start_v2(worker)
        else:
            graphs.capture_for_v1(worker.model_runner)
        device.fill_new_memory_with_nan(sys.modules["torch"])
        return warm_up(worker)


def _start_v2(worker: Any) -> None:
    """Capture the V2 runner's graphs, and run its made-up requests. On a GPU too, those come before the first one."""
    if not worker.model_config.enforce_eager:
        worker.model_runner.capture_model()
    warmup = importlib.import_module("vllm.v1.worker.gpu.warmup")
    # They use every option of the sampler so that its kernels compile. Interpreted, that takes minutes.
    warmup.SamplingParams.for_sampler_warmup = warmup.SamplingParams
    warmup.warmup_kernels(worker.model_runner, worker.execute_model, worker.sample_tokens)
