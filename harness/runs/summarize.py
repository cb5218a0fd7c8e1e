"""The result of a run, finished or not, from its state alone."""

import json
import os
from pathlib import Path

from harness.base.errors import UsageError
from harness.journal import journal
from harness.journal.cases import case_of
from harness.journal.findings import unfinished_result
from harness.journal.state import EndedProbe, FindingParts, RunState
from harness.logs.bug import Bug
from harness.probe.measuring import measures
from harness.records.doing import Doing, Hunting, Running
from harness.records.events import Probe
from harness.records.followups import Reduction
from harness.records.result import BootRow, Comparison, Finding, ProbeRow, Result
from harness.rulings import status
from harness.rulings.comparisons import against
from harness.rulings.known import are_named
from harness.scenario.schema import Scenario


def summarize(state: RunState, folder: Path) -> Result:
    """Return the result of a run from its state. A variant whose search has not ended gets what is known so far."""
    started, ended = state.started, state.ended
    _require_a_run(started.doing, folder)
    reason = ended.reason if ended else "the run has not finished"
    scenario = Scenario.model_validate(started.scenario)
    parts = (_parts_so_far(state, variant, reason or "") for variant in range(len(started.variants)))
    findings = [_finding(state, scenario, each) for each in parts]
    return Result(
        scenario=started.scenario["name"],
        # A server that crashladder did not start counts only if it came up.
        boots=sum(not started.attached or bool(boot.seconds) for boot in state.boots.values()),
        unused_spares=len(state.spares),
        probes=state.probes,
        wall_seconds=round(state.elapsed, 1),
        findings=findings,
        exit_status=status.exit_status(status.of_findings(findings), interrupted=bool(ended and ended.interrupted)),
        finished=len(state.findings) == len(findings),
        skipped=bool(ended and ended.skipped),
        stopped_because=reason,
        started=started.time,
        runtime=started.runtime,
        attached=started.attached,
        in_image=started.in_image,
        version=started.version,
        notes=state.notes,
        warnings=state.warnings,
        folder=folder,
        settings=started.scenario,
        probe_log=[_probe_row(state, each) for each in state.ended_probes if each.number],
        boot_log=_boot_rows(state),
        cases=[case_of(state, variant, finding) for variant, finding in enumerate(findings)],
        private=frozenset(state.private),
        hardware=state.hardware,
        reduction=_with_boot_time(state),
        shows_reduced_bug=_shows_reduced_bug(state.reduction, findings[0]),
        quotes_others=state.quotes_others,
    )


def _require_a_run(doing: Doing, folder: Path) -> None:
    """Raise UsageError if a folder's journal is that of a hunt, a verification or a reduction's trials."""
    if isinstance(doing, Hunting):
        raise UsageError(f"{folder} holds a hunt, and no run", cure=f"each of its bugs has a run in {folder / 'bugs'}")
    if not isinstance(doing, Running):
        raise UsageError(f"{folder} holds a verification or the trials of a reduction, and no run")


def _with_boot_time(state: RunState) -> Reduction | None:
    """Return the run's reduction, with the time that its own servers took to boot."""
    if not (found := state.reduction):
        return None
    return found.model_copy(update={"after": found.after.model_copy(update={"boot_seconds": state.boot_seconds})})


def _shows_reduced_bug(reduction: Reduction | None, finding: Finding) -> bool:
    return bool(reduction and finding.failure and Bug(reduction.failure).may_be(finding.failure))


def _parts_so_far(state: RunState, variant: int, reason: str) -> FindingParts:
    """Return the parts of a variant's finding. `reason` says why the run has ended, in case its search has not."""
    return state.findings.get(variant) or FindingParts(unfinished_result(state, variant, reason))


def _finding(state: RunState, scenario: Scenario, parts: FindingParts) -> Finding:
    """Put a finding together from its parts, and set its `outcome` by comparing it with what the scenario expects.

    It is `known` if the scenario's known bugs name its failures, and `expect` has not judged it. It is skipped if the
    run was skipped, and it has no boot to show.
    """
    result, boot = parts.result, state.boots.get(parts.result.boot or 0)
    failures = [result.failure, *result.other_failures] if result.failure else []
    finding = Finding(
        **dict(result),
        **dict(parts.checks),
        **dict(parts.follow_ups),
        dropped=parts.dropped,
        environment=boot.environment if boot else None,
        known=bool(failures) and parts.checks.as_expected is None and are_named(failures, scenario.known_bugs),
    )
    is_skipped = state.ended and state.ended.skipped and not boot
    outcome = Comparison.SKIPPED if is_skipped else against(finding, scenario.expect)
    return finding.model_copy(update={"outcome": outcome})


def _probe_row(state: RunState, ended: EndedProbe) -> ProbeRow:
    """Return a probe's row for `probes.csv`.

    `aside` marks a probe that is no evidence for the search: a follow-up, a sweep over many values (`span`), one with
    the plain prompt that was not counted, or one from before the search began anew to check the output.
    """
    outcome, failure, probe = ended.outcome, ended.outcome.failure, ended.probe
    variant = state.started.variants[probe.variant]
    is_outdated = (ended.number or 0) <= state.begun_after.get(probe.variant, 0)
    is_uncounted = is_outdated or (ended.is_plain and ended not in state.evidence[probe.variant])
    return ProbeRow(
        probe=ended.number or 0,
        boot=ended.boot or 0,
        variant=json.dumps(variant) if variant else "",
        value=probe.value,
        purpose="plain prompt" if ended.is_plain else _purpose(probe),
        fresh=ended.fresh,
        outcome=outcome.status,
        seconds=outcome.seconds,
        first_token_seconds=outcome.first_token_seconds,
        prompt_tokens=outcome.prompt_tokens,
        generated_tokens=outcome.generated_tokens,
        symptom=failure.symptom if failure else None,
        kind=failure.kind if failure else None,
        exception=failure.exception if failure else None,
        detail=failure.message if failure else outcome.detail,
        restarts=int(outcome.ended_server),
        measures=measures(outcome.counted),
        signature=failure.signature if failure else "",
        variant_index=probe.variant,
        aside=bool(probe.followup or probe.span or is_uncounted),
    )


def _purpose(probe: Probe) -> str:
    if probe.recovers:
        return f"{probe.followup}, on a server changed to recover"
    return probe.followup or ("replay" if probe.replay is not None else probe.purpose)


def _boot_rows(state: RunState) -> list[BootRow]:
    """Return a row of the run's timeline for each boot. How it ended is taken from its last probe."""
    last_outcomes = {ended.boot: ended.outcome for ended in state.ended_probes}
    rows = []
    for boot in state.boots.values():
        outcome = last_outcomes.get(boot.number)
        failure = outcome.failure if outcome and not outcome.recovered else None
        why_lost = outcome.detail if outcome and not outcome.server_survives else ""
        rows.append(
            BootRow(
                boot=boot.number,
                purpose=_purpose(boot.probe),
                began=boot.began,
                ready=boot.began + boot.seconds if boot.seconds else None,
                ended=state.elapsed if boot.ended is None else boot.ended,
                outcome=f"{failure.symptom}: {failure.kind}" if failure else why_lost or "served to the end",
                failed=bool(failure),
                deployment=boot.deployment,
                environment=boot.environment,
                version=boot.resolved.get("vllm"),
            )
        )
    return rows


def load_result(folder: str | os.PathLike[str]) -> Result:
    """Return the result of the run in a folder, finished or not, from its journal."""
    return load_run(Path(folder))[1]


def load_run(folder: Path) -> tuple[RunState, Result]:
    """Return the state and the result of a saved run. Raises UsageError if its journal is damaged."""
    state = RunState(journal.read_events(folder))
    return state, summarize(state, folder)


def read_log(folder: Path, boot: int | None, room: int) -> str:
    """Return about `room` bytes of a boot's log, from its start and its end. Return "" if it cannot be read."""
    file = folder / "logs" / f"boot-{boot}" / "server.log"
    try:
        # In a folder from somebody else, a link could lead to any file of ours.
        if not file.resolve().is_relative_to(folder.resolve()):
            return ""
        with file.open("rb") as opened:
            size = file.stat().st_size
            if size <= room:
                return opened.read(room).decode(errors="replace")
            head = opened.read(room // 4).rpartition(b"\n")[0]
            opened.seek(size - room * 3 // 4)
            tail = opened.read(room).partition(b"\n")[2]
    except OSError:
        return ""
    gap = b"\n[... %d bytes left out ...]\n" % (size - len(head) - len(tail))
    return (head + gap + tail).decode(errors="replace")
