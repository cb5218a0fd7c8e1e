"""crashladder: reproduce a vLLM crash, and bisect it to where it starts.

The names here are the public API; see docs/api.md. Everything in the submodules may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.api import check as check, hunt as hunt, run as run
    from harness.base.errors import (
        CrashladderError as CrashladderError,
        ScenarioError as ScenarioError,
        UsageError as UsageError,
    )
    from harness.commands.check import Check as Check
    from harness.commands.importing import import_launch as import_launch
    from harness.commands.reduce.command import reduce as reduce
    from harness.commands.suite.command import run_suite as run_suite
    from harness.commands.verify.command import verify as verify
    from harness.importer.convert import Imported as Imported
    from harness.logs.reader import explain as explain
    from harness.public.files import render as render
    from harness.public.history import compare as compare, history as history
    from harness.records.failure import Cause as Cause, Failure as Failure
    from harness.records.followups import Verification as Verification
    from harness.records.hunt import Hunt as Hunt
    from harness.records.result import Finding as Finding, Result as Result
    from harness.records.suite import Suite as Suite
    from harness.runner.progress import Progress as Progress
    from harness.runs.summarize import load_result as load_result
    from harness.runtime.attached import Attach as Attach
    from harness.scenario.load import load_scenario as load_scenario
    from harness.scenario.schema import Scenario as Scenario

# Loaded on first use, so that `crashladder --help` does not wait for the HTTP and Docker clients.
_HOMES = {
    "api": ("check", "hunt", "run"),
    "base.errors": ("CrashladderError", "ScenarioError", "UsageError"),
    "records.failure": ("Cause", "Failure"),
    "logs.reader": ("explain",),
    "records.followups": ("Verification",),
    "records.hunt": ("Hunt",),
    "records.result": ("Finding", "Result"),
    "records.suite": ("Suite",),
    "runs.summarize": ("load_result",),
    "public.files": ("render",),
    "public.history": ("compare", "history"),
    "runner.progress": ("Progress",),
    "runtime.attached": ("Attach",),
    "importer.convert": ("Imported",),
    "scenario.load": ("load_scenario",),
    "scenario.schema": ("Scenario",),
    "commands.check": ("Check",),
    "commands.importing": ("import_launch",),
    "commands.reduce.command": ("reduce",),
    "commands.suite.command": ("run_suite",),
    "commands.verify.command": ("verify",),
}
__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"harness.{module}"), name)
    raise AttributeError(f"module 'harness' has no attribute {name!r}")
