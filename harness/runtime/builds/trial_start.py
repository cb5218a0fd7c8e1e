"""Asks a server's own Python whether it has vLLM, and starts CUDA in it, without loading a model."""

import json
from dataclasses import dataclass

from harness.base.errors import UntestableError
from harness.runtime.protocol import Runtime
from harness.scenario.schema import Server

# Its argument is the number of GPUs to try. Only running a kernel shows a build that lacks the GPU's architecture.
_SCRIPT = """
import importlib.util, json, sys
found = {"python": sys.executable, "has_vllm": importlib.util.find_spec("vllm") is not None}
try:
    for index in range(int(sys.argv[1]) if found["has_vllm"] else 0):
        import torch
        torch.ones(1, device="cuda:%d" % index).add(1).item()
except Exception as error:
    found["cuda_error"] = "%s: %s" % (type(error).__name__, str(error).strip().partition("\\n")[0])
print("\\n" + json.dumps(found))
"""


@dataclass(frozen=True)
class TrialStart:
    """What a server's Python found."""

    python: str
    has_vllm: bool
    cuda_error: str | None = None


def try_start(runtime: Runtime, server: Server, gpus: tuple[str, ...]) -> TrialStart:
    """Look for vLLM, and run a kernel on each of these GPUs. Raises UntestableError if the Python cannot be run."""
    printed = runtime.python(server, ["-c", _SCRIPT, str(len(gpus))], gpus)
    try:
        return TrialStart(**json.loads(printed.splitlines()[-1]))
    except (ValueError, IndexError, TypeError):
        raise UntestableError("its Python gave no answer") from None
