"""Changes modules of vLLM and Triton, each as soon as it has been imported."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

Patch = Callable[[Any], None]  # it takes a module
INTERPRETER = "triton.runtime.interpreter"


def install(parts: Sequence[str]) -> None:
    """Apply the patches of some parts, in their order, when this process imports their modules.

    Each part has a module `attach`, whose `patches` yields each patch after the name of its module.
    """
    by_module: dict[str, list[Patch]] = defaultdict(list)
    for part in parts:
        for module, patch in importlib.import_module(f"{__package__}.{part}.attach").patches():
            by_module[module].append(patch)
    sys.meta_path.insert(0, _AfterImport(dict(by_module)))
    _run_hidden_sitecustomize()


def _run_hidden_sitecustomize() -> None:
    """Run the `sitecustomize` that Python would have run if this one were not first on its path."""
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
        exec_module(module)
        for patch in self._patches[module.__name__]:
            patch(module)
