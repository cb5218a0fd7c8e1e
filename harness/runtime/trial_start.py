"""Asks a server's own Python whether its vLLM can be imported, and starts CUDA in it, without loading a model."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from harness.base.errors import UntestableError
from harness.scenario.schema import Server

RunPython = Callable[[Server, Sequence[str], tuple[str, ...] | None], str]  # a runtime's `python` method

# Its argument is the number of GPUs to try. Only running a kernel shows a build that lacks the GPU's architecture.
# vLLM is imported in another process, since a library for another processor ends that with a signal.
_SCRIPT = """
import importlib.util, json, os, subprocess, sys
spec = importlib.util.find_spec("vllm")
found = {"python": sys.executable, "has_vllm": spec is not None}
try:
    for index in range(int(sys.argv[1]) if spec else 0):
        import torch
        torch.ones(1, device="cuda:%d" % index).add(1).item()
except Exception as error:
    found["cuda_error"] = "%s: %s" % (type(error).__name__, str(error).strip().partition("\\n")[0])
if spec and spec.origin:
    inner = ("_custom_ops", "entrypoints.cli.serve")
    has = lambda name: os.path.exists(os.path.join(os.path.dirname(spec.origin), name.replace(".", "/") + ".py"))
    code = "import " + ", ".join(["vllm"] + ["vllm." + name for name in inner if has(name)])
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, errors="replace")
    if done.returncode < 0:
        found["import_error"] = "it was ended by signal %d" % -done.returncode
    elif done.returncode:
        found["import_error"] = done.stderr.strip().rpartition("\\n")[2][:300] or "status %d" % done.returncode
print("\\n" + json.dumps(found))
"""


@dataclass(frozen=True)
class TrialStart:
    """What a server's Python found."""

    python: str
    has_vllm: bool
    cuda_error: str | None = None
    import_error: str | None = None

    @property
    def defect(self) -> str | None:
        """What is wrong with the install or the host, if anything is."""
        if self.cuda_error:
            return f"CUDA does not start: {self.cuda_error}"
        return self.import_error and f"vLLM cannot be imported: {self.import_error}"


def try_start(python: RunPython, server: Server, gpus: tuple[str, ...] | None) -> TrialStart:
    """With the server's own Python, import vLLM and run a small CUDA kernel on each of these GPUs. Return the result.

    Raises UntestableError if that Python cannot be run.
    """
    printed = python(server, ["-c", _SCRIPT, str(len(gpus or ()))], gpus)
    try:
        return TrialStart(**json.loads(printed.splitlines()[-1]))
    except (ValueError, IndexError, TypeError):
        raise UntestableError("its Python gave no answer") from None
