"""crashladder: reproduce a vLLM crash, and bisect it to where it starts.

The names here are the public API; see docs/api.md. Everything in the submodules may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.api import check, run
    from harness.base.errors import CrashladderError, ScenarioError, UsageError
    from harness.probe.failure import Cause, Failure
    from harness.probe.logs.reader import explain
    from harness.records.followups import Verification
    from harness.records.result import Finding, Result
    from harness.records.suite import Suite
    from harness.records.summarize import load_result
    from harness.report.folder import render
    from harness.report.history import compare, history
    from harness.runner.progress import Progress
    from harness.runtime.attached import Attach
    from harness.scenario.importer.convert import Imported, import_launch
    from harness.scenario.load import load_scenario
    from harness.scenario.schema import Scenario
    from harness.workflows.check import Check
    from harness.workflows.suite.run import run_suite
    from harness.workflows.verify.run import verify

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
    "api": ("check", "run"),
    "base.errors": ("CrashladderError", "ScenarioError", "UsageError"),
    "probe.failure": ("Cause", "Failure"),
    "probe.logs.reader": ("explain",),
    "records.followups": ("Verification",),
    "records.result": ("Finding", "Result"),
    "records.suite": ("Suite",),
    "records.summarize": ("load_result",),
    "report.folder": ("render",),
    "report.history": ("compare", "history"),
    "runner.progress": ("Progress",),
    "runtime.attached": ("Attach",),
    "scenario.importer.convert": ("Imported", "import_launch"),
    "scenario.load": ("load_scenario",),
    "scenario.schema": ("Scenario",),
    "workflows.check": ("Check",),
    "workflows.suite.run": ("run_suite",),
    "workflows.verify.run": ("verify",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"harness.{module}"), name)
    raise AttributeError(f"module 'harness' has no attribute {name!r}")
