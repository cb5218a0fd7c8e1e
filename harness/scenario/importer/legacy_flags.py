"""Converts the flags of other vLLM releases into the form that a scenario uses."""

import re
from typing import Any

from harness.scenario.importer.launch import PastedLaunch
from harness.scenario.speculative import K

_SPECULATIVE = {
    "spec-method": "method",
    "spec-model": "model",
    "spec-tokens": K,
    "speculative-model": "model",
    "num-speculative-tokens": K,
    "speculative-max-model-len": "max_model_len",
    "speculative-draft-tensor-parallel-size": "draft_tensor_parallel_size",
    "spec-draft-tp": "draft_tensor_parallel_size",
    "speculative-model-quantization": "quantization",
    "speculative-disable-by-batch-size": "disable_by_batch_size",
    "speculative-disable-mqa-scorer": "disable_mqa_scorer",
    "ngram-prompt-lookup-max": "prompt_lookup_max",
    "ngram-prompt-lookup-min": "prompt_lookup_min",
    "spec-decoding-acceptance-method": "acceptance_method",
    "disable-logprobs-during-spec-decoding": "disable_logprobs",
}
# vLLM 0.29.0 has none of these.
_REMOVED = re.compile(
    r"use-v2-block-manager|disable-log-requests|worker-use-ray|engine-use-ray|enable-reasoning"
    r"|num-scheduler-steps|num-lookahead-slots|max-seq-len-to-capture|max-context-len-to-capture|swap-space"
    r"|preemption-mode|device|scheduler-delay-factor|multi-step-stream-outputs|disable-async-output-proc"
    r"|disable-frontend-multiprocessing|tokenizer-pool-size|tokenizer-pool-type|tokenizer-pool-extra-config"
    r"|lora-extra-vocab-size|enable-lora-bias|max-num-partial-prefills|max-long-partial-prefills"
    r"|calculate-kv-scales|disable-mm-preprocessor-cache|override-attention-dtype|use-gpu-for-pooling-score"
)
# These are kept, since they change how the releases that have them behave. Each has the first release without it.
_LATELY_REMOVED = {
    "enable-bf16x3-router-gemm": (0, 34),
    "mamba-cache-mode": (0, 35),
    "disable-cascade-attn": (0, 35),
}
_SUCCESSORS = {
    "rope-scaling": "hf-overrides",
    "rope-theta": "hf-overrides",
    "task": "runner",
    "guided-decoding-backend": "structured-outputs-config",
    "override-pooler-config": "pooler-config",
}
_FIRST_WITH_JSON = (0, 8, 2)  # the release that added --speculative-config
_FIRST_WITH_NO = (0, 8, 5)  # the release that added --no-enable-chunked-prefill


def update(flags: dict[str, Any], launch: PastedLaunch) -> None:
    """Merge the separate speculative flags into --speculative-config, and drop flags that vLLM has removed."""
    tag = re.search(r"vllm-openai[\w-]*:v(\d{1,3})\.(\d{1,3})\.(\d{1,3})", launch.image or "")
    release = tuple(map(int, tag.groups())) if tag else None
    separate = {key: flags.pop(flag) for flag, key in _SPECULATIVE.items() if flag in flags}
    if separate.get("model") in ("[ngram]", "ngram", ["ngram"]):
        del separate["model"]
        separate = {"method": "ngram"} | separate
    whole = flags.get("speculative-config") or {}
    if separate and isinstance(whole, dict):
        flags["speculative-config"] = separate | whole
        launch.left_out += [
            f"the separate flag for {key}: --speculative-config sets it too" for key in separate if key in whole
        ]
        if release and release < _FIRST_WITH_JSON:
            launch.cautions.append("this image is older than --speculative-config; give a newer one with --set image=")
    elif separate:
        launch.left_out.append(f"the separate speculative flags for {', '.join(separate)}")
    if release and release < _FIRST_WITH_NO and flags.get("enable-chunked-prefill") is False:
        flags["enable-chunked-prefill"] = ["False"]
    launch.cautions += [
        f"vLLM {major}.{minor} and later refuse --{flag}; remove it to run this on them"
        for flag, (major, minor) in _LATELY_REMOVED.items()
        if (flag in flags or f"no-{flag}" in flags) and not release
    ]
    if not launch.image:  # with one, the flags are those that its vLLM accepts
        _drop_removed(flags, launch)


def _drop_removed(flags: dict[str, Any], launch: PastedLaunch) -> None:
    """Drop the flags that vLLM has long since removed, and say what replaces them."""
    for flag in list(flags):
        if flag in _SUCCESSORS or _REMOVED.fullmatch(flag):
            del flags[flag]
            launch.left_out.append(f"--{flag}: current vLLM no longer has it")
        if flag in _SUCCESSORS:
            launch.cautions.append(f"--{flag} changes how the model runs; write it with --{_SUCCESSORS[flag]}")
