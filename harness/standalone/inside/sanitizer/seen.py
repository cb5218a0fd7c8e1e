"""What the checks in this process have seen since they were last asked."""

from __future__ import annotations

import json
import sys
import traceback
from collections import Counter
from typing import Any

from . import LOGGED

# These only pass an operator's arguments on, so the place of a fault is their caller.
_GO_BETWEENS = ("/_custom_ops.py", "/custom_op.py", "/layers/rotary_embedding/", "/layers/attention/")
_MOST_FRAMES = 30


class Seen:
    def __init__(self) -> None:
        self.is_on = False  # not while vLLM warms up, which it does with made-up inputs
        self.looked = Counter[str]()  # how many values each check has looked at. Every attached check has an entry
        self.kernels: set[str] = set()  # those of Triton that ran
        self.troubles: set[str] = set()  # why a check does not work here
        self._fault: dict[str, Any] | None = None

    def out_of_bounds(self, check: str, kernel: str, access: str, tensor: str, index: int, size: int) -> None:
        """Note a bad access. `access` is a verb with the unit of the index, such as "reads row"."""
        message = f"{kernel} {access} {index} of {tensor}, which has {size} {access.split()[-1]}s"
        self.fault("out-of-bounds", message, check=check, kernel=kernel, tensor=tensor, index=index, size=size)

    def fault(self, kind: str, message: str, **details: Any) -> None:
        """Note and log a fault, with the stack. Only the first is kept, since the later ones may follow from it."""
        if self._fault:
            return
        stack = [frame for frame in traceback.extract_stack() if _is_worth_showing(frame.filename)][-_MOST_FRAMES:]
        excerpt = "".join(traceback.format_list(stack)) + f"{kind}: {message}"
        self._fault = {"kind": kind, "message": message, "excerpt": excerpt, **_place_in_vllm(stack), **details}
        # The log has it too, in case the server dies before it is asked.
        print(f"{kind}: {message}\n{LOGGED}{json.dumps(self._fault)}\n", end="", file=sys.stderr, flush=True)

    def take(self) -> dict[str, Any]:
        """Return all that was seen, and begin anew. The troubles last."""
        fault, self._fault = self._fault, None
        looked, self.looked = self.looked, Counter(dict.fromkeys(self.looked, 0))
        kernels, self.kernels = self.kernels, set()
        return {"fault": fault, "looked": dict(looked), "kernels": list(kernels), "troubles": list(self.troubles)}


SEEN = Seen()


def _is_worth_showing(file: str) -> bool:
    """Return False for a frame of the sanitizer, and for one in which PyTorch or Triton only calls on."""
    packages = (sys.modules.get(name) for name in (__package__, "torch", "triton"))
    return not any(file.startswith(f"{package.__path__[0]}/") for package in packages if package)


def _place_in_vllm(stack: list[traceback.FrameSummary]) -> dict[str, Any]:
    """Return the function, the file and the line of vLLM's innermost telling frame, or nothing if there is none."""
    for frame in reversed(stack):
        if "/vllm/" in frame.filename and not any(each in frame.filename for each in _GO_BETWEENS):
            file = "vllm/" + frame.filename.rpartition("/vllm/")[2]
            return {"function": frame.name, "file": file, "line": frame.lineno}
    return {}
