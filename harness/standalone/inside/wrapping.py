"""Replaces a function of another package by one that is given the original."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def around(owner: Any, *names: str) -> Callable[[Callable[..., Any]], None]:
    """Return a decorator that puts a function in place of these. Its first argument is the one that it replaces."""

    def replace(name: str, new: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, lambda *arguments, **keywords: new(original, *arguments, **keywords))

    def decorate(new: Callable[..., Any]) -> None:
        for name in names:
            replace(name, new)

    return decorate
