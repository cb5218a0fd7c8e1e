"""crashladder: reproduce a vLLM crash, and bisect it to where it starts.

The names here are the public API; see docs/api.md. Everything in the submodules may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.answers import Verification
    from harness.api import check, load_result, run
    from harness.checking import Check
    from harness.diagnosis.failure import Cause, Failure
    from harness.diagnosis.logs import explain
    from harness.errors import CrashladderError, ScenarioError, UsageError
    from harness.nightly.history import compare, history
    from harness.nightly.suite import run_suite
    from harness.nightly.tally import Suite
    from harness.progress import Progress
    from harness.report.folder import render
    from harness.result import Finding, Result
    from harness.runtime.attached import Attach
    from harness.scenario.load import load_scenario
    from harness.scenario.pasted.importer import Imported, import_launch
    from harness.scenario.schema import Scenario
    from harness.verifying import verify

__all__ = [
    "Attach",
    "Cause",
    "Check",
    "CrashladderError",
    "Failure",
    "Finding",
    "Imported",
    "Progress",
    "Result",
    "Scenario",
    "ScenarioError",
    "Suite",
    "UsageError",
    "Verification",
    "check",
    "compare",
    "explain",
    "history",
    "import_launch",
    "load_result",
    "load_scenario",
    "render",
    "run",
    "run_suite",
    "verify",
]

# Loaded on first use, so that `crashladder --help` does not wait for the HTTP and Docker clients.
_HOMES = {
    "answers": ("Verification",),
    "api": ("check", "load_result", "run"),
    "checking": ("Check",),
    "diagnosis.failure": ("Cause", "Failure"),
    "diagnosis.logs": ("explain",),
    "errors": ("CrashladderError", "ScenarioError", "UsageError"),
    "nightly.history": ("compare", "history"),
    "nightly.suite": ("run_suite",),
    "nightly.tally": ("Suite",),
    "progress": ("Progress",),
    "report.folder": ("render",),
    "result": ("Finding", "Result"),
    "runtime.attached": ("Attach",),
    "scenario.load": ("load_scenario",),
    "scenario.pasted.importer": ("Imported", "import_launch"),
    "scenario.schema": ("Scenario",),
    "verifying": ("verify",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"harness.{module}"), name)
    raise AttributeError(f"module 'harness' has no attribute {name!r}")
