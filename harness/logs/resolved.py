"""The settings that vLLM chose for itself, as its start-up log reports them."""

import re
from pathlib import Path
from typing import Any

from harness.releases import builds, facts
from harness.releases.facts import Behaviour

_START_UP_BYTES = 4 * 1024 * 1024
_NUMBER = r"\d{1,12}\b"  # a longer one is no size
_ENGINE_CONFIG = re.compile(r"Initializing a V1 LLM engine (?:\(v([^)\s]{1,100})\))?.*")
# The last match of each pattern counts. If it has a list of numbers, the largest counts.
_IN_ENGINE_CONFIG = {
    # Not every server logs its token budget by name. The last range that it compiles for always ends there.
    "max_num_batched_tokens": rf"\bcompile_ranges_(?:endpoints|split_points)': \[({_NUMBER}(?:, {_NUMBER})*)",
    "max_cudagraph_capture_size": rf"\bcudagraph_capture_sizes['\"]: ?\[({_NUMBER}(?:, ?{_NUMBER})*)",
}
_ANYWHERE = {
    "num_speculative_tokens": rf"\bnum_spec_tokens=({_NUMBER})",
    "max_num_batched_tokens": rf"enabled with max_num_batched_tokens=({_NUMBER})",
    "block_size": rf"Setting (?:attention|kv cache) block size to ({_NUMBER})",
}
_POOL = r"[A-Z]PU KV cache size: (\d[\d,]{0,15}) tokens"
# What a server does otherwise than its image would by default, and the words with which it says so.
_UNUSUAL = {
    ("flashinfer", "off"): "FlashInfer kernels are disabled",
    ("frontend", "Rust"): "Launching Rust frontend",
}


def resolved_settings(log: Path) -> dict[str, Any]:
    """Return the settings whose defaults differ by version, model or GPU, each only if the log shows it."""
    with log.open("rb") as file:
        text = file.read(_START_UP_BYTES).decode(errors="replace")
    found: dict[str, Any] = {}
    if caching := re.findall(r"\benable_prefix_caching=(True|False)", text):
        found["prefix_caching"] = caching[-1] == "True"
    engines = list(_ENGINE_CONFIG.finditer(text))
    found |= _numbers(_ANYWHERE, text) | _numbers(_IN_ENGINE_CONFIG, engines[-1][0] if engines else "")
    if "<CUDAGraphMode.NONE" in text:
        found.pop("max_cudagraph_capture_size", None)
    if pools := re.findall(_POOL, text):
        found["kv_cache_tokens"] = min(int(tokens.replace(",", "")) for tokens in pools)
    if engines and (runner := _model_runner(engines[-1][1] or "", text)):
        found["model_runner"] = runner
    return found | dict(setting for setting, words in _UNUSUAL.items() if words in text)


def _numbers(patterns: dict[str, str], text: str) -> dict[str, int]:
    """Return the number of each pattern that the text has."""
    found = {name: re.findall(pattern, text) for name, pattern in patterns.items()}
    return {name: max(map(int, numbers[-1].split(","))) for name, numbers in found.items() if numbers}


def _model_runner(version: str, log: str) -> str | None:
    """Return the model runner, or None if the log does not tell. vLLM names V2 only while it also has V1."""
    build = builds.of_version(version)
    if "Using V2 Model Runner" in log or build.surely_does(Behaviour.ONE_RUNNER):
        return "V2"
    # A build between two releases may already be like the second.
    following = facts.after(build.facts) if "dev" in version else build.facts
    return "V1" if build.is_identified and following and not following.does(Behaviour.ONE_RUNNER) else None
