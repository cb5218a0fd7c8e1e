"""The settings that vLLM chose for itself, as its start-up log reports them."""

import re
from pathlib import Path
from typing import Any

_START_UP_BYTES = 4 * 1024 * 1024


def resolved_settings(log: Path) -> dict[str, Any]:
    """Return `prefix_caching`, `num_speculative_tokens` and `model_runner`, each only if the log shows it."""
    with log.open("rb") as file:
        text = file.read(_START_UP_BYTES).decode(errors="replace")
    found: dict[str, Any] = {}
    # The default differs by version and by model.
    if caching := re.findall(r"\benable_prefix_caching=(True|False)", text):
        found["prefix_caching"] = caching[-1] == "True"
    if k := re.findall(r"\bnum_spec_tokens=(\d+)", text):
        found["num_speculative_tokens"] = int(k[-1])
    if "Initializing a V1 LLM engine" in text:
        found["model_runner"] = "V2" if "Using V2 Model Runner" in text else "V1"
    return found
