"""Lets a multimodal model be served for text where torchvision is missing, as it is beside PyTorch's CPU build.

Such a model imports torchvision, and calls it only for an image.
"""

from __future__ import annotations

import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import CANNOT


class _Absent(ModuleType):
    """Any module, class or constant of torchvision. It can be named, and not called."""

    __path__: list[str] = []  # noqa: RUF012

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Absent(f"{self.__name__}.{name}")

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        raise RuntimeError(f"{CANNOT}: {self.__name__} is not installed; serve with --language-model-only")


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name.partition(".")[0] == "torchvision" else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Absent(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def allow_imports(transformers: Any) -> None:
    """Make torchvision importable, once the package `transformers` has noted that it is missing."""
    if not transformers.utils.is_torchvision_available():
        sys.meta_path.append(_Finder())
