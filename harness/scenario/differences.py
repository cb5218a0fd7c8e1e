"""Says how two scenarios differ."""

import json
from collections.abc import Iterator
from typing import Any


def differences(old: Any, new: Any, name: str = "") -> Iterator[str]:
    """Describe each setting that differs between two scenarios, given as data.

    It calls itself for nested mappings, where `name` is the dotted path of the keys that lead to `old` and `new`.
    """
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))
    elif old is not None and new is None:
        yield f"{name} was removed"
    elif old is None and new is not None:
        yield f"{name} was added, as {json.dumps(new)}"
    elif old != new:
        yield f"{name}: {json.dumps(old)} is now {json.dumps(new)}"
