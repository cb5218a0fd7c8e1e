"""Begins a journal, or takes one up again: the same scenario, no orphans, and an outcome for all that was in flight."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from harness.base import fingerprints
from harness.base.errors import UntestableError, UsageError
from harness.base.terms import Kind, Symptom
from harness.journal.journal import Journal
from harness.journal.state import Follower, RunState
from harness.probe.triage import Circumstances, triage
from harness.records import events
from harness.records.environment import Hardware, Host
from harness.records.failure import Failure
from harness.records.outcome import Outcome
from harness.runner.options import Job
from harness.runner.progress import Show
from harness.runner.recorder import Recorder
from harness.runner.slots import Slots
from harness.runtime.machine.host import this_host
from harness.scenario import axes, input_files
from harness.scenario.differences import differences
from harness.scenario.load import as_data, masks_a_request
from harness.scenario.schema import Scenario
from harness.scenario.versions import NIGHTLY


def begin_or_resume(
    job: Job, journal: Journal, slots: Slots, hardware: Hardware | None, show: Show | None, follower: Follower | None
) -> Recorder:
    """Begin a run in an empty journal, or resume the one that the journal has. Return the recorder for its events.

    Either way, servers that dead runs have left are removed. `slots` has the run's GPUs, `show` gets the progress, and
    `follower` hears how each probe ended. Raises UsageError if the journal is of another scenario or other hardware.
    """
    scenario, mask = job.scenario, journal.redactor.data
    started = events.Started(
        version=version("crashladder"),
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        host=this_host(),
        runtime=job.runtime.name,
        attached=not job.runtime.starts_server,
        in_image=job.runtime.takes_image,
        scenario=mask(as_data(scenario)),
        axis=scenario.axis,
        variants=mask(axes.variants(scenario)),
        hardware=hardware,
        files=input_files.hashes(input_files.files_of(scenario)),
        masked_request=masks_a_request(scenario, journal.redactor),
        inherited=tuple(job.inherited),
        doing=mask(job.doing.model_dump(mode="json")),
        private=fingerprints.of_this_host(*job.other_hosts),
    )
    if started.may_quote_others:
        journal.keep_to_its_owner()
    recorder = Recorder(journal, RunState(journal.earlier or [journal.append(started)], follower), show)
    removed_own_orphans = False
    if journal.earlier:
        _require_same_run(recorder.state, started)
        _keep_nightly(job, recorder.state)
        removed_own_orphans = _recover(job, recorder, started.host)
        recorder.record(events.Resumed(**started.model_dump(include={"time", "host", "private", "hardware"})))
    if _clear_other_runs(job, recorder) or removed_own_orphans:
        # The memory of the removed servers was counted as the idle level of their GPUs.
        for lease in slots.leases:
            lease.measure_again()
    return recorder


def _keep_nightly(job: Job, state: RunState) -> None:
    """Pin `vllm: nightly` to the build that this run's earlier boots had, since a newer one may be out by now."""
    for environment in (boot.environment for boot in state.boots.values()):
        if environment and environment.vllm == NIGHTLY:
            job.catalog.keep_nightly(job.scenario.server, environment)


def _clear_other_runs(job: Job, recorder: Recorder) -> bool:
    """Remove the servers that this user's dead runs have left, as after a host reset. Return True if there were any."""
    names: list[str] = []
    with suppress(UntestableError):  # the first boot reports an engine that does not answer
        names = [] if job.reason_to_skip else job.runtime.clear_orphans()
    for name in names:
        recorder.record(events.Noted(text=f"removed {name}, which an earlier run had left"))
    return bool(names)


def _require_same_run(state: RunState, now: events.Started) -> None:
    """Raise UsageError if a run is resumed with other hardware, another scenario or edited files.

    `state` is the run as its journal has it, and `now` is how it would start today.
    """
    before = state.started
    old, new = state.hardware, now.hardware
    if state.boots and old and new and (old.machine, old.gpus) != (new.machine, new.gpus):
        raise UsageError(f"this run began on {old.label}, and cannot go on with {new.label}", cure="start a new run")
    if changes := [*_changed_settings(before, now), *_changed_inputs(before, now)]:
        raise UsageError(
            "the scenario has changed since this run began, so its probes no longer count; "
            "start a new run, or undo:\n  " + "\n  ".join(changes)
        )
    if before.variants != now.variants:
        raise UsageError("the scenario has changed since this run began: its matrix is in another order")


def _changed_settings(before: events.Started, now: events.Started) -> Iterable[str]:
    """Name each setting that differs between the start of a run and its resumption."""
    old, new = _settings_of(before), _settings_of(now)
    if before.inherited is None:
        # An older crashladder passed on the shell's variables without saving them, so they are not compared.
        variables = new["server"].pop("env", {})
        if written_in_scenario := {
            name: value for name, value in variables.items() if name not in (now.inherited or ())
        }:
            new["server"]["env"] = written_in_scenario
    return differences(old, new)


def _settings_of(start: events.Started) -> dict[str, Any]:
    """Return all that must stay the same when a run is resumed: its runtime, its command's options and its scenario."""
    # Loading a scenario again fills in the settings that have been added since it was saved.
    scenario = as_data(Scenario.model_validate(start.scenario))
    return {"runtime": start.runtime, start.doing.kind: start.doing.model_dump(exclude={"kind"}) or None, **scenario}


def _changed_inputs(before: events.Started, now: events.Started) -> Iterator[str]:
    """Describe each input that differs between the start of a run (`before`) and its resumption (`now`).

    That is a file with another hash, or a request that had a secret and now has only the mask that was saved for it.
    """
    for file, digest in before.files.items():
        if now.files.get(file) != digest:
            yield f"{file} has been edited"
    if before.masked_request and not now.masked_request:
        yield "its request has a mask where it had a secret"


def _recover(job: Job, recorder: Recorder, host: Host) -> bool:
    """Clean up after a run that was cut off, before it is resumed. Return True if a server had to be removed.

    Each unfinished probe and boot gets an outcome: a host reset if the machine has rebooted meanwhile, and otherwise
    `untestable`. Then whatever the run's servers left on this machine (`host`) is removed.
    """
    state, record = recorder.state, recorder.record
    cleared = False
    if host.rebooted_since(state.host) and state.ended is None:
        failure = Failure(symptom=Symptom.HOST_RESET, kind=Kind.UNKNOWN, message="the host rebooted meanwhile")
        outcome = triage(Outcome.failed(failure), Circumstances(job.scenario.look_for))
    else:
        outcome = Outcome.untestable("the run was stopped meanwhile")
    for number in list(state.in_flight):
        record(events.ProbeEnded(number=number, outcome=outcome))
    for boot in (*state.boots.values(), *state.spares.values()):
        is_spare = boot.number not in state.boots  # no probe waits for a spare
        if boot.pending and not is_spare:
            record(events.NotReady(boot=boot.number, probe=boot.probe, outcome=outcome))
        if boot.ended is not None or boot.host.machine != host.machine:
            continue
        try:
            # Process ids mean nothing after a reboot, but a container may have come back with the host.
            if job.runtime.clear(boot.mark, boot.handle if boot.host == host else {}):
                cleared = True
                record(events.Noted(text=f"cleared away what was left of boot {boot.number}"))
            record(events.Stopped(boot=boot.number))
        except UntestableError as error:
            record(events.Noted(text=f"could not clear away boot {boot.number}: {error}"))
    return cleared
