"""The settings that vLLM chose for itself, as its start-up log reports them."""

import re
from pathlib import Path
from typing import Any

_START_UP_BYTES = 4 * 1024 * 1024
_ENGINE_CONFIG = "Initializing a V1 LLM engine"
# The last match of each pattern counts. If it has a list of numbers, the largest counts.
_NUMBERS = {
    "num_speculative_tokens": r"\bnum_spec_tokens=(\d+)",
    # Not every server logs its token budget by name. The last range that it compiles for always ends there.
    "max_num_batched_tokens": r"(?:enabled with max_num_batched_tokens=|"
    rf"{_ENGINE_CONFIG}.*\bcompile_ranges_(?:endpoints|split_points)': \[)(\d+(?:, \d+)*)",
    "max_cudagraph_capture_size": rf"{_ENGINE_CONFIG}.*\bcudagraph_capture_sizes['\"]: ?\[(\d+(?:, ?\d+)*)",
    "block_size": r"Setting (?:attention|kv cache) block size to (\d+)",
}


def resolved_settings(log: Path) -> dict[str, Any]:
    """Return the settings whose defaults differ by version, model or GPU, each only if the log shows it."""
    with log.open("rb") as file:
        text = file.read(_START_UP_BYTES).decode(errors="replace")
    found: dict[str, Any] = {}
    if caching := re.findall(r"\benable_prefix_caching=(True|False)", text):
        found["prefix_caching"] = caching[-1] == "True"
    for name, pattern in _NUMBERS.items():
        if numbers := re.findall(pattern, text):
            found[name] = max(map(int, numbers[-1].split(",")))
    if "<CUDAGraphMode.NONE" in text:
        found.pop("max_cudagraph_capture_size", None)
    if pools := re.findall(r"GPU KV cache size: (\d[\d,]*) tokens", text):
        found["kv_cache_tokens"] = min(int(tokens.replace(",", "")) for tokens in pools)
    if _ENGINE_CONFIG in text:
        found["model_runner"] = "V2" if "Using V2 Model Runner" in text else "V1"
    return found
