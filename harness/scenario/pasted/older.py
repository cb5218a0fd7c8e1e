"""Brings flags from other releases of vLLM into the form that a scenario has."""

import re
from typing import Any

from harness.scenario.pasted.found import Launch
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
_GONE = (
    "use-v2-block-manager",
    "disable-log-requests",
    "worker-use-ray",
    "engine-use-ray",
    "enable-reasoning",
    "num-scheduler-steps",
    "num-lookahead-slots",
    "max-seq-len-to-capture",
    "max-context-len-to-capture",
)
_FIRST_WITH_JSON = (0, 8, 2)  # the release that brought --speculative-config


def update(flags: dict[str, Any], launch: Launch) -> None:
    tag = re.search(r"vllm-openai[\w-]*:v(\d{1,3})\.(\d{1,3})\.(\d{1,3})", launch.image or "")
    early = tag is not None and tuple(map(int, tag.groups())) < _FIRST_WITH_JSON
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
        if early:
            launch.cautions.append("this image is older than --speculative-config; give a newer one with --set image=")
    elif separate:
        launch.left_out.append(f"the separate speculative flags for {', '.join(separate)}")
    if early and flags.get("enable-chunked-prefill") is False:
        flags["enable-chunked-prefill"] = ["False"]  # it has no --no-... form there
    # With an image, the flags are the ones that its vLLM took.
    for flag in () if launch.image else _GONE:
        if flags.pop(flag, None) is not None:
            launch.left_out.append(f"--{flag}: current vLLM no longer has it")
