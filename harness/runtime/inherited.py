"""The variables of the shell that change what vLLM does. They are part of a launch, and so are saved with it.

A run copies them into its scenario's `server.env` when it begins, and a server gets them from there alone. So a saved
scenario means the same in every shell, and a variable that `reduce` drops is really gone.
"""

import os
import re
from collections.abc import Mapping

from harness.base.credentials import is_secret
from harness.scenario.serve import NO_USAGE_STATS

_CHANGES_VLLM = re.compile(r"(?:VLLM|CUDA|CUBLAS|CUDNN|NCCL|(?:PY)?TORCH[A-Z]*|TRITON|FLASHINFER)_\w+")
# These say where this host keeps things, or which of its GPUs may be used. They would be wrong on any other.
_HOST_SPECIFIC = re.compile(r"\w+_(?:DIR|ROOT|HOME|PATH)|CUDA_VISIBLE_DEVICES")


def saved(shell: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return the variables of a shell that belong in a server's launch."""
    return {name: value for name, value in sorted(shell.items()) if is_saved(name, value)}


def passed_on(shell: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return the other variables of a shell, which a server inherits as they are."""
    return {name: value for name, value in shell.items() if not is_saved(name, value)}


def is_saved(name: str, value: str) -> bool:
    """Return True if a variable of the shell belongs in a server's launch."""
    is_left_out = _HOST_SPECIFIC.fullmatch(name) or name in NO_USAGE_STATS or is_secret(name, value)
    return bool(_CHANGES_VLLM.fullmatch(name)) and not is_left_out
