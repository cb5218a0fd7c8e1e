"""Loads a table of APIs, checks or kinds of content from the files that define them."""

from importlib import import_module
from typing import Any


def registered(package: str, variable: str, files: list[str]) -> dict[str, Any]:
    """Return what each of a package's files has under the name `variable`, by its `name` and in the order given."""
    found = (getattr(import_module(f"{package}.{file}"), variable) for file in files)
    return {each.name: each for each in found}
