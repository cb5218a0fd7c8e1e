"""Puts the checks into vLLM and Triton, each as soon as its module has been imported."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.util
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from . import TRITON, route
from .operators import HOOKS, Hook
from .seen import SEEN

Patch = Callable[[Any], None]  # it takes a module


def install() -> None:
    """Patch each module that the sanitizer needs, when this process imports it."""
    patches: dict[str, list[Patch]] = defaultdict(list)
    for hook in HOOKS:
        patches[hook.module].append(functools.partial(attach_check, hook))
    patches["starlette.applications"].append(route.add_to_server)
    patches[route.WORKERS] += [route.add_to_workers, _require_modules]
    patches["triton.runtime.interpreter"].append(_attach_to_interpreter)
    sys.meta_path.insert(0, _AfterImport(dict(patches)))
    _run_hidden_sitecustomize()


def _run_hidden_sitecustomize() -> None:
    """Run the `sitecustomize` that Python would have run if the sanitizer's were not first on its path."""
    elsewhere = [folder for folder in sys.path if Path(folder) != Path(__file__).parent.parent]
    if (hidden := PathFinder.find_spec("sitecustomize", elsewhere)) and hidden.loader:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls functions with a module once it has run, and before its importer gets it."""

    def __init__(self, patches: dict[str, list[Patch]]) -> None:
        self._patches = patches

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        """Return the spec that the other finders have for a module, with a loader that also patches it."""
        if name not in self._patches:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader.exec_module = functools.partial(self._run, spec.loader.exec_module)  # type: ignore[method-assign]
        return spec

    def _run(self, exec_module: Patch, module: ModuleType) -> None:
        """Run a module and patch it. A patch that fails is a trouble, and never an error of vLLM."""
        exec_module(module)
        for patch in self._patches[module.__name__]:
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
    root = Path(sys.modules["vllm"].__path__[0]).parent
    for module in {hook.module for hook in HOOKS}:
        if not (root / f"{module.replace('.', '/')}.py").exists():
            SEEN.troubles.add(f"this vLLM has no module {module}")


def _attach_to_interpreter(interpreter: ModuleType) -> None:
    """Fill the gaps of Triton's interpreter, and check its accesses, if it is what runs the kernels."""
    triton = sys.modules["triton"]
    if not importlib.import_module("triton.knobs").runtime.interpret:
        return
    if triton.__version__ != TRITON:
        raise ImportError(f"it needs Triton {TRITON}, and this is {triton.__version__}")
    from . import accesses, gaps, traces  # they need NumPy, which most processes never load

    gaps.fill(interpreter)
    traces.follow(interpreter)
    accesses.check(interpreter)
