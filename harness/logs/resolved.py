"""The settings that vLLM chose for itself, as its start-up log reports them."""

import re
from pathlib import Path
from typing import Any

from harness.releases import builds, facts
from harness.releases.facts import Behaviour

_START_UP_BYTES = 4 * 1024 * 1024
_NUMBER = r"\d{1,12}\b"  # a longer one is no size
_ENGINE_CONFIG = re.compile(r"Initializing a V1 LLM engine (?:\(v(?P<version>[^)\s]{1,100})\))?.*")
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
_KV_CACHE_SIZE = r"[A-Z]PU KV cache size: (\d[\d,]{0,15}) tokens"
# What a server does otherwise than its image would by default, and the words with which it says so.
_UNUSUAL = {
    ("flashinfer", "off"): "FlashInfer kernels are disabled",
    ("frontend", "Rust"): "Launching Rust frontend",
}


def resolved_settings(log: Path) -> dict[str, Any]:
    """Return the settings that vLLM chose for itself, by name, as the start of its log reports them.

    Their defaults differ by version, model or GPU. A setting that the log does not show is left out.
    """
    with log.open("rb") as file:
        text = file.read(_START_UP_BYTES).decode(errors="replace")
    settings: dict[str, Any] = {}
    if caching := re.findall(r"\benable_prefix_caching=(True|False)", text):
        settings["prefix_caching"] = caching[-1] == "True"
    engine_configs = list(_ENGINE_CONFIG.finditer(text))
    # Some numbers are looked for in all the text, and others only in the last line that prints the engine's config.
    settings |= _numbers(_ANYWHERE, text) | _numbers(
        _IN_ENGINE_CONFIG, engine_configs[-1].group() if engine_configs else ""
    )
    if "<CUDAGraphMode.NONE" in text:  # CUDA graphs are off, so the capture sizes that are logged have no effect
        settings.pop("max_cudagraph_capture_size", None)
    if cache_sizes := re.findall(_KV_CACHE_SIZE, text):  # if several are logged, the smallest counts
        settings["kv_cache_tokens"] = min(int(tokens.replace(",", "")) for tokens in cache_sizes)
    if engine_configs and (runner := _model_runner(engine_configs[-1]["version"] or "", text)):
        settings["model_runner"] = runner
    # `_UNUSUAL` maps a name and value, such as ("frontend", "Rust"), to the words with which the log shows them.
    return settings | dict(setting for setting, words in _UNUSUAL.items() if words in text)


def _numbers(patterns: dict[str, str], text: str) -> dict[str, int]:
    """Return, for each name whose pattern matches, the largest number in its last match."""
    matches = {name: re.findall(pattern, text) for name, pattern in patterns.items()}
    return {name: max(map(int, numbers[-1].split(","))) for name, numbers in matches.items() if numbers}


def _model_runner(version: str, log: str) -> str | None:
    """Return "V1" or "V2", the model runner that a server uses, or None if its log and `version` do not tell.

    A vLLM that has both runners logs a line when it uses V2. One with `ONE_RUNNER` has only V2, and logs nothing. So a
    log without that line means V1 only if the release is known to have both.
    """
    build = builds.of_version(version)
    if "Using V2 Model Runner" in log or build.surely_does(Behaviour.ONE_RUNNER):
        return "V2"
    # A development build lies between two releases, and may already behave like the later one.
    latest_possible = facts.after(build.facts) if "dev" in version else build.facts
    has_both_runners = build.is_identified and latest_possible and not latest_possible.does(Behaviour.ONE_RUNNER)
    return "V1" if has_both_runners else None
