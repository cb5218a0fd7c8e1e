"""The settings that vLLM chose for itself, as its start-up log reports them."""

import re
from pathlib import Path
from typing import Any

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
_ONE_RUNNER_FROM = (0, 34)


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
    return found


def has_one_runner(version: str) -> bool:
    """Return True if this version of vLLM is known to have only the V2 model runner."""
    release = re.match(r"(\d{1,4})\.(\d{1,4})", version)
    return release is not None and (int(release[1]), int(release[2])) >= _ONE_RUNNER_FROM


def _numbers(patterns: dict[str, str], text: str) -> dict[str, int]:
    """Return the number of each pattern that the text has."""
    found = {name: re.findall(pattern, text) for name, pattern in patterns.items()}
    return {name: max(map(int, numbers[-1].split(","))) for name, numbers in found.items() if numbers}


def _model_runner(version: str, log: str) -> str | None:
    """Return the model runner, or None if the log does not tell. vLLM names V2 only while it also has V1."""
    if "Using V2 Model Runner" in log or has_one_runner(version):
        return "V2"
    # V1 was removed at some commit after 0.33. A build from a checkout without tags calls itself 0.1.
    return None if re.fullmatch(r"0\.(?:33|1)\..*dev.*|", version) else "V1"
