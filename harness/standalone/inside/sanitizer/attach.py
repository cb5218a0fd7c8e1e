"""Lists the checks that go into vLLM and Triton. One that cannot be attached is a trouble, and no error of vLLM."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from ..imports import INTERPRETER, Patch
from . import route
from .operators import ABSENT, HOOKS, Hook
from .seen import SEEN


def patches() -> Iterator[tuple[str, Patch]]:
    """Yield each patch after the name of its module."""
    listed: list[tuple[str, Patch]] = [
        *((hook.module, functools.partial(attach_check, hook)) for hook in HOOKS),
        ("starlette.applications", route.add_to_server),
        (route.WORKERS, route.add_to_workers),
        (route.WORKERS, _require_modules),
        (INTERPRETER, _attach_to_interpreter),
    ]
    return ((module, functools.partial(_apply, patch)) for module, patch in listed)


def _apply(patch: Patch, module: ModuleType) -> None:
    try:
        patch(module)
    except Exception as error:
        SEEN.troubles.add(f"it cannot attach to {module.__name__}: {error}")


def attach_check(hook: Hook, module: ModuleType) -> None:
    """Replace a function of a module by one that checks its arguments or its result. Raises if it has changed."""
    class_name, _, name = hook.function.rpartition(".")
    owner = getattr(module, class_name) if class_name else module
    original = getattr(owner, name)
    names = list(inspect.signature(original).parameters)
    wanted = list(inspect.signature(hook.check).parameters)
    if missing := set(wanted) - {*names, "result"}:
        raise TypeError(f"{hook.function} has no argument {min(missing)}")

    def check(values: dict[str, Any]) -> dict[str, Any] | None:
        try:
            return hook.check(*[values[each] for each in wanted])
        except Exception as error:
            SEEN.troubles.add(f"it cannot check {hook.function}: {error}")
            return None

    def check_before(*arguments: Any, **keywords: Any) -> Any:
        if SEEN.is_on:
            values = dict(zip(names, arguments), **keywords)
            if replacements := check(values):
                return original(**values | replacements)
        return original(*arguments, **keywords)

    def check_after(*arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        if SEEN.is_on:
            check({"result": result})
        return result

    checked = functools.wraps(original)(check_after if wanted == ["result"] else check_before)
    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(checked) if is_static else checked)
    SEEN.looked[hook.name] += 0


def _require_modules(_: ModuleType) -> None:
    """Note each module to check that this vLLM lacks. It would never be imported, and so never be missed."""
    vllm = sys.modules["vllm"]
    root, release = Path(vllm.__path__[0]).parent, vllm.__version__.partition("+")[0]
    for module in {hook.module for hook in HOOKS} - ABSENT.get(release, set()):
        if not (root / f"{module.replace('.', '/')}.py").exists():
            SEEN.troubles.add(f"this vLLM has no module {module}")


def _attach_to_interpreter(interpreter: ModuleType) -> None:
    """Fill the gaps of Triton's interpreter, and check its accesses, if it is what runs the kernels."""
    if not importlib.import_module("triton.knobs").runtime.interpret:
        return
    from .. import gaps  # these need NumPy, which most processes never load
    from . import accesses, traces

    gaps.fill(interpreter)
    traces.follow(interpreter)
    accesses.check(interpreter)
