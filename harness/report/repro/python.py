"""Writes data as Python, with the source of each function that the data names."""

import inspect
import pprint
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from harness.standalone.replayer import replay

Function = Callable[..., Any]

_IMPORT = re.compile(r"(?m)^(?:import|from) \w.*\n")
_FUTURE = "from __future__ import annotations\n"


@dataclass(frozen=True)
class Code:
    """An expression that stands in data in place of a value, with the functions of ours that it calls."""

    text: str
    calls: tuple[Function, ...] = ()

    def __repr__(self) -> str:
        return self.text


def named(function: Function) -> Code:
    """Return the name of a function, whose source then goes with the data."""
    return Code(function.__name__, (function,))


def literal(data: Any, width: int = 116) -> str:
    """Return data as a Python expression."""
    return pprint.pformat(data, width=width, compact=True, sort_dicts=False)


def functions_in(data: Any) -> Iterator[Function]:
    """Yield the functions that the code inside some data calls."""
    if isinstance(data, Code):
        yield from data.calls
    elif isinstance(data, dict | list | tuple):
        for inner in data.values() if isinstance(data, dict) else data:
            yield from functions_in(inner)


def with_replayer(functions: Iterable[Function]) -> tuple[str, str]:
    """Return the imports and the definitions of the replayer and of these functions.

    A function of the replayer's own folder brings its whole file. Any other comes alone.
    """
    sources = [inspect.getsource(replay)]
    for function in functions:
        is_of_replayer = function.__module__.startswith(f"{replay.__package__}.")
        sources.append(inspect.getsource(inspect.getmodule(function) or function if is_of_replayer else function))
    text = "\n\n".join(dict.fromkeys(sources))
    others = {line for line in _IMPORT.findall(text) if line != _FUTURE and not line.startswith("from harness")}
    imports = [_FUTURE, *sorted(others, key=lambda line: (line.startswith("from"), line))]
    return "".join(imports), re.sub(r"\n{4,}", "\n\n", _IMPORT.sub("", text))
