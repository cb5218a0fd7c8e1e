"""Merges the passing and the failing side of a test into one, with a parameter for each value in which they differ."""

import keyword
import re
from collections.abc import Iterator
from typing import Any

from harness.report.regression.source import Code, Slot, Spread, code

# The names that the test's own code has.
_TAKEN = {"args", "boot", "config", "draft", "env", "model", "n", "options", "partial", "post", "request", "server"}
_TAKEN |= {"json", "os", "random", "range", "requests", "shutil", "str", "time", "together"}


class TooDifferentError(Exception):
    """The sides differ in code, and not only in values."""


class Parameters:
    """The parameters of a test, each with its passing and its failing value."""

    def __init__(self) -> None:
        self.values: dict[str, tuple[Any, Any]] = {}

    def merged(self, passing: Any, failing: Any, name: str) -> Any:
        """Return what two values share, with parameters for the rest. `name` is for a parameter that is all of it."""
        if repr(passing) == repr(failing):  # 1 equals True, and is another value to vLLM
            return failing
        match passing, failing:
            case Code(), Code():
                return self._code(passing, failing)
            case dict(), dict():
                return self._dict(passing, failing, name)
            case list(), list():
                return self._list(passing, failing, name)
        return code(self._add(passing, failing, name))

    def _code(self, passing: Code, failing: Code) -> Code:
        if _outline(passing) != _outline(failing):
            raise TooDifferentError
        parts = (
            Slot(b.name, self.merged(a.value, b.value, b.name)) if isinstance(a, Slot) and isinstance(b, Slot) else b
            for a, b in zip(passing.parts, failing.parts, strict=True)
        )
        return Code(tuple(parts))

    def _dict(self, passing: dict[Any, Any], failing: dict[Any, Any], name: str) -> dict[Any, Any]:
        both = {key: self.merged(passing[key], value, key) for key, value in failing.items() if key in passing}
        own = [{key: value for key, value in side.items() if key not in both} for side in (passing, failing)]
        return both | ({Spread(self._add(own[0], own[1], f"extra_{name}")): None} if any(own) else {})

    def _list(self, passing: list[Any], failing: list[Any], name: str) -> list[Any]:
        if len(passing) == len(failing):
            flags = (each if str(each).startswith("--") else name for each in ["", *failing])
            return [self.merged(*each) for each in zip(passing, failing, flags, strict=False)]
        start = _shared_start(passing, failing)
        end = _shared_start(passing[start:][::-1], failing[start:][::-1])
        own = self._add(passing[start : len(passing) - end], failing[start : len(failing) - end], f"extra_{name}")
        return [*failing[:start], Spread(own), *failing[len(failing) - end :]]

    def _add(self, passing: Any, failing: Any, name: str) -> str:
        """Make a parameter of two values, and return its name."""
        if any(_has_code([passing, failing])):
            raise TooDifferentError
        name = re.sub(r"[^a-z0-9]+", "_", str(name).lower()).strip("_")[:30]
        if not name.isidentifier() or keyword.iskeyword(name) or name in _TAKEN:
            name = f"the_{name}"
        while repr(self.values.setdefault(name, (passing, failing))) != repr((passing, failing)):
            name += "_2"
        return name


def _outline(expression: Code) -> list[str | None]:
    return [part if isinstance(part, str) else None for part in expression.parts]


def _shared_start(first: list[Any], second: list[Any]) -> int:
    """Count the items at the start of two lists that are the same."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _has_code(value: Any) -> Iterator[bool]:
    """Yield True for each piece of code in a value that may need the test's local names."""
    if isinstance(value, Code):
        yield not str(value.parts[0]).startswith(("json.", "os."))
        yield from _has_code([part.value for part in value.parts if isinstance(part, Slot)])
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _has_code(each)
