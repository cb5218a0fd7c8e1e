"""Taking up a run again: the same scenario, no orphans, and an account of whatever was in flight."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from harness.base.errors import UntestableError, UsageError
from harness.base.terms import Kind, Symptom
from harness.probe.failure import Failure
from harness.probe.outcome import Outcome
from harness.records import events
from harness.records.state import RunState
from harness.runtime.node.host import Host
from harness.runtime.protocol import Runtime
from harness.scenario.load import as_data
from harness.scenario.schema import FailurePattern, Scenario


def require_same(state: RunState, now: events.Started) -> None:
    before, was, hardware = state.started, state.hardware, now.hardware
    if state.boots and was and hardware and (was.machine, was.gpus) != (hardware.machine, hardware.gpus):
        raise UsageError(f"this run began on {was.label}, and cannot go on with {hardware.label}; start a new run")
    # A run that was saved by an earlier release lacks the settings that have been added since.
    before = before.model_copy(update={"scenario": as_data(Scenario.model_validate(before.scenario))})
    now = now.model_copy(update={"scenario": as_data(Scenario.model_validate(now.scenario))})
    old, new = ({"runtime": start.runtime, "verifying": start.verifying, **start.scenario} for start in (before, now))
    edited = [f"{file} has been edited" for file, digest in before.files.items() if now.files.get(file) != digest]
    if changes := [*_changes(old, new, ""), *edited]:
        raise UsageError(
            "the scenario has changed since this run began, so its probes no longer count; "
            "start a new run, or undo:\n  " + "\n  ".join(changes)
        )
    if before.variants != now.variants:
        raise UsageError("the scenario has changed since this run began: its matrix is in another order")


def _changes(old: Any, new: Any, name: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _changes(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))
    elif old != new:
        yield f"{name}: {json.dumps(old)} is now {json.dumps(new)}"


def settle_accounts(
    state: RunState, runtime: Runtime, look_for: FailurePattern | None, record: Callable[[events.Event], None]
) -> None:
    host = Host.this()
    if host.rebooted_since(state.host) and state.ended is None:
        failure = Failure(symptom=Symptom.HOST_RESET, kind=Kind.UNKNOWN, message="the host rebooted meanwhile")
        wanted = look_for is None or look_for.matches(failure)
        outcome = Outcome.failed(failure).model_copy(update={"wanted": wanted})
    else:
        outcome = Outcome.untestable("the run was stopped meanwhile")
    if state.in_flight:
        record(events.ProbeEnded(probe=state.in_flight.probe, outcome=outcome))

    for boot in state.boots.values():
        if boot.pending:
            record(events.NotReady(boot=boot.number, step=boot.step, outcome=outcome))
        if boot.stopped or boot.host.machine != host.machine:
            continue
        try:
            # Process ids mean nothing after a reboot, but a container may have come back with the host.
            if runtime.clear(boot.mark, boot.handle if boot.host == host else {}):
                record(events.Noted(text=f"cleared away what was left of boot {boot.number}"))
            record(events.Stopped(boot=boot.number))
        except UntestableError as error:
            record(events.Noted(text=f"could not clear away boot {boot.number}: {error}"))


def has_reset_host(state: RunState, variant: int) -> bool:
    failures = (attempt.outcome.failure for attempt in state.attempts if attempt.step.variant == variant)
    return any(failure and failure.symptom == Symptom.HOST_RESET for failure in failures)
