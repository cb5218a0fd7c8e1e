"""Python imports this as it starts. It attaches the sanitizer, and then runs any `sitecustomize` that it hides."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path

importlib.import_module("crashladder_sanitizer.attach").install()

_elsewhere = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
_hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", _elsewhere)
if _hidden and _hidden.loader:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
