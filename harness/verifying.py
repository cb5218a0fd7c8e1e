"""`crashladder verify`: a run's failures, before and after a change, in a folder of their own."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness import events, folders, journal
from harness.answers import Proof, Ruling, Verification
from harness.checking import examine
from harness.errors import UsageError
from harness.exits import ExitStatus
from harness.findings.summary import summarize
from harness.followups.bench import Bench
from harness.followups.verify import Verifier
from harness.ledger import Ledger
from harness.options import Options
from harness.progress import Progress
from harness.report.folder import write_file
from harness.report.proofs import render_verification
from harness.result import Finding, Result
from harness.scenario import axes, demand, inputs
from harness.scenario.load import load_scenario
from harness.scenario.schema import Point, Scenario
from harness.signals import uninterrupted
from harness.sitting import Job, Sitting, sitting_in

_STILL_FAILS = {Ruling.STILL_FAILS, Ruling.MOVED, Ruling.DIFFERENT_FAILURE}


def verify(
    run: str | os.PathLike[str],
    settings: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    launcher: str | None = None,
    gpus: str | None = None,
    resume: bool = False,
    max_time: float | None = None,
    risk_host_reset: bool = False,
    on_progress: Callable[[Progress], None] | None = None,
) -> Verification:
    """Whether `settings` fix the failures in a run folder. Without any, vLLM is taken to have changed in place."""
    source = Path(run)
    ledger = Ledger(journal.read_events(source))
    result = summarize(ledger, source)
    scenario, changed, changes = _scenarios(source, settings or {})
    options = Options(runtime=_runtime(result, launcher), launcher=launcher, gpus=gpus, max_time=max_time)
    _require_provable(result, risk_host_reset)
    if gpus_after := demand.demand(changed).gpus * (demand.demand(changed).gpus > demand.demand(scenario).gpus):
        scenario = scenario.model_copy(update={"needs": scenario.needs.model_copy(update={"gpus": gpus_after})})
    job = Job.of(scenario, options)
    if ignored := [name for name in changes if job.runtime.ignores(axes.path_of(name))]:
        raise UsageError(f"the run used the {job.runtime.name} runtime, which ignores {ignored[0]}")
    hashes = inputs.hashes(inputs.files_of(changed))
    job = replace(job, verifying={"run": result.started, "changes": changes, "files": hashes})

    folder = folders.for_run(f"verify-{scenario.name}", out, resume, journal.NAME, ("verify.md", "verify.json", "logs"))
    proofs: list[Proof] = []
    with sitting_in(folder, job, on_progress) as sitting:

        def prove_all() -> None:
            if not changes and (result.hardware and result.hardware.label) != (here := _hardware(sitting)):
                raise UsageError(f"this is {here}, not the run's machine, so name the change with --set")
            for finding, case in zip(result.findings, result.cases, strict=True):
                if case:
                    original = _as_it_ran(finding, result)
                    proofs.append(Verifier(Bench(sitting, case), ledger, finding, original, changes).prove())

        sitting.carry_out(prove_all)
        with uninterrupted():
            warnings = examine(changed, job.runtime, job.configs, sitting.redactor, []).warnings
            found = _summed_up(sitting, result, proofs, [str(w) for w in warnings if w.code == "config-override"])
            write_file(folder / "verify.json", found.model_dump_json(indent=2) + "\n")
            write_file(folder / "verify.md", render_verification(found, result, sitting.ledger.private))
    return found


def _scenarios(source: Path, settings: Mapping[str, Any]) -> tuple[Scenario, Scenario, dict[str, Any]]:
    """As it ran, as it is after the change, and the change itself. A timeout is no change, and holds for both."""
    file = source / "scenario.yaml"
    both = {
        name: value for name, value in settings.items() if name.partition(".")[0] in {"timeouts", "needs", "repeats"}
    }
    changed = load_scenario(file, settings)
    changes = {}
    for typed in settings.keys() - both.keys():
        if typed.partition(".")[0] in Scenario.model_fields.keys() - Point.model_fields or not axes.needs_boot(typed):
            raise UsageError(f"--set {typed}: verify repeats the run's own requests, so only the server can change")
        if (name := axes.short_name(typed)) in axes.varied(changed):
            raise UsageError(f"--set {typed}: give one value to verify")
        changes[name] = axes.lookup(changed, name)
    return load_scenario(file, both), changed, dict(sorted(changes.items()))


def _runtime(result: Result, launcher: str | None) -> str | None:
    if result.runtime == "attached":
        raise UsageError("that run probed a server that crashladder did not start, so it cannot start one to verify")
    if result.runtime == "launcher" and not launcher:
        raise UsageError("that run used a launcher; give it with --launcher")
    return "process" if result.runtime == "process" else None


def _require_provable(result: Result, risk_host_reset: bool) -> None:
    failures = [finding.failure for finding in result.findings if finding.failure]
    if not failures:
        raise UsageError(f"the run in {result.folder} has no failure to verify a fix for")
    if not risk_host_reset and any(failure.symptom == "host-reset" for failure in failures):
        raise UsageError("that failure reset the host, and verify repeats it; add --yes to go ahead")


def _as_it_ran(finding: Finding, result: Result) -> dict[str, Any]:
    """A tag such as `nightly` may have moved since."""
    facts = finding.environment
    return (
        {"image": facts.digest}
        if facts and facts.digest and finding.axis != "image" and result.runtime == "docker"
        else {}
    )


def _hardware(sitting: Sitting) -> str | None:
    return sitting.ledger.hardware.label if sitting.ledger.hardware else None


def _summed_up(sitting: Sitting, result: Result, proofs: list[Proof], warnings: list[str]) -> Verification:
    ledger = sitting.ledger
    ended, asked = ledger.ended or events.Ended(), ledger.started.verifying or {}
    for finding in [finding for finding in result.findings if finding.failure][len(proofs) :]:
        reason = ended.reason or "it was not reached"
        proofs.append(
            Proof(variant=finding.variant, axis=finding.axis, ruling=Ruling.NOT_TESTED, reason=reason, rows=[])
        )
    rulings = {proof.ruling for proof in proofs}
    status = ExitStatus.OK if rulings == {Ruling.FIXED} else ExitStatus.UNTESTABLE
    status = ExitStatus.FAILED if rulings & _STILL_FAILS else status
    return Verification(
        scenario=result.scenario,
        changes=asked["changes"],
        files=asked["files"],
        proofs=[Proof.model_validate(sitting.redactor.data(proof.model_dump(mode="json"))) for proof in proofs],
        warnings=warnings,
        boots=len(ledger.boots),
        wall_seconds=round(ledger.elapsed, 1),
        exit_status=ExitStatus.INTERRUPTED if ended.interrupted else status,
        folder=sitting.folder,
    )
