"""The first code that runs on another node. It takes in the supervisor's files, and calls one of their functions.

Standard input has one line of JSON, with `sources`, `module`, `function` and `arguments`. The answer is a line on
standard error: `ANSWER`, and then JSON with the function's `result` or its `error`. Standard output is the function's.
"""

from __future__ import annotations

import importlib
import json
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

ANSWER = "crashladder answers: "  # a login script may print something first


class _SentModules:
    """Lets `import` find and load the modules that were sent, which are in no file here."""

    def __init__(self, sources: dict[str, str]) -> None:
        self._sources = sources

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package="." not in name) if name in self._sources else None

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave it to Python to make the empty module."""

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(self._sources[module.__name__], module.__name__, "exec"), vars(module))


def main() -> None:
    """Read a call as one line of JSON, import the modules that came with it, and call the function that it names.

    The result, or the error, is printed as JSON on standard error, after a marker.
    """
    call = json.loads(sys.stdin.buffer.readline())
    sys.meta_path.insert(0, _SentModules(call["sources"]))
    function = getattr(importlib.import_module(call["module"]), call["function"])
    try:
        answer = {"result": function(*call["arguments"])}
    except Exception as error:
        answer = {"error": str(error) or repr(error)}
    print(f"\n{ANSWER}{json.dumps(answer)}", file=sys.stderr)


if __name__ == "__main__":
    main()
