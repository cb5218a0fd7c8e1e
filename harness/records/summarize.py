"""The result of a run, finished or not, from its ledger alone."""

import json
import os
from pathlib import Path

from harness.base.errors import ExitStatus, UsageError
from harness.base.terms import Conclusion
from harness.probe.measures import measures
from harness.records import journal
from harness.records.cases import case_of
from harness.records.comparisons import against
from harness.records.events import Step
from harness.records.findings import unfinished
from harness.records.result import BootSummary, Finding, Outcome, Probe, Result
from harness.records.state import Attempt, Ledger
from harness.scenario.schema import Expectation


def summarize(ledger: Ledger, folder: Path) -> Result:
    started, ended = ledger.started, ledger.ended
    if started.verifying:
        raise UsageError(f"{folder} holds a verification, and no run; read its verify.md")
    reason = ended.reason if ended else "the run has not finished"
    findings = [
        Finding.model_validate(ledger.findings[variant])
        if variant in ledger.findings
        else unfinished(ledger, variant, reason or "")
        for variant in range(len(started.variants))
    ]
    findings = [_completed(ledger, finding) for finding in findings]
    return Result(
        scenario=started.scenario["name"],
        boots=len(ledger.boots),
        probes=ledger.probes,
        wall_seconds=round(ledger.elapsed, 1),
        findings=findings,
        exit_status=ExitStatus.INTERRUPTED if ended and ended.interrupted else _status(findings),
        finished=len(ledger.findings) == len(findings),
        skipped=bool(ended and ended.skipped),
        stopped_because=reason,
        started=started.time,
        runtime=started.runtime,
        version=started.version,
        notes=ledger.notes,
        warnings=ledger.warnings,
        folder=folder,
        settings=started.scenario,
        probe_log=[_probe(ledger, attempt) for attempt in ledger.attempts if attempt.probe],
        boot_log=_boots(ledger),
        cases=[case_of(ledger, variant, finding) for variant, finding in enumerate(findings)],
        private=frozenset(ledger.private),
        hardware=ledger.hardware,
    )


def _completed(ledger: Ledger, finding: Finding) -> Finding:
    boot = ledger.boots.get(finding.boot or 0)
    expected = [Expectation.model_validate(item) for item in ledger.started.scenario.get("expect", ())]
    outcome = Outcome.SKIPPED if ledger.ended and ledger.ended.skipped and not boot else against(finding, expected)
    return finding.model_copy(update={"environment": boot and boot.environment, "outcome": outcome})


def _status(findings: list[Finding]) -> ExitStatus:
    # A failure counts unless an expectation has accounted for it.
    if any(finding.saw_failure if finding.as_expected is None else not finding.as_expected for finding in findings):
        return ExitStatus.FAILED
    untested = any(f.conclusion == Conclusion.INCONCLUSIVE and not f.as_expected for f in findings)
    untested |= any(
        finding.as_expected and finding.outcome == Outcome.NOT_TESTED and finding.untested for finding in findings
    )
    return ExitStatus.UNTESTABLE if untested else ExitStatus.OK


def _probe(ledger: Ledger, attempt: Attempt) -> Probe:
    outcome, failure, step = attempt.outcome, attempt.outcome.failure, attempt.step
    variant = ledger.started.variants[step.variant]
    return Probe(
        probe=attempt.probe or 0,
        boot=attempt.boot or 0,
        variant=json.dumps(variant) if variant else "",
        value=step.value,
        purpose=_purpose(step),
        fresh=attempt.fresh,
        outcome=outcome.status,
        seconds=outcome.seconds,
        first_token_seconds=outcome.first_token_seconds,
        prompt_tokens=outcome.prompt_tokens,
        generated_tokens=outcome.generated_tokens,
        symptom=failure.symptom if failure else None,
        kind=failure.kind if failure else None,
        exception=failure.exception if failure else None,
        detail=failure.message if failure else outcome.detail,
        restarts=int(bool(failure and failure.fatal)),
        measures=measures(outcome.counted),
        signature=failure.signature if failure else "",
        variant_index=step.variant,
        aside=bool(step.aside or step.span),
    )


def _purpose(step: Step) -> str:
    return step.aside or ("replay" if step.replay is not None else step.purpose)


def _boots(ledger: Ledger) -> list[BootSummary]:
    last = {attempt.boot: attempt.outcome for attempt in ledger.attempts}
    found = []
    for boot in ledger.boots.values():
        outcome = last.get(boot.number)
        failure = outcome and outcome.failure
        lost = outcome.detail if outcome and not outcome.server_survives else ""
        found.append(
            BootSummary(
                boot=boot.number,
                purpose=_purpose(boot.step),
                began=boot.began,
                ready=boot.began + boot.seconds if boot.seconds else None,
                ended=ledger.elapsed if boot.ended is None else boot.ended,
                outcome=f"{failure.symptom}: {failure.kind}" if failure else lost or "served to the end",
                failed=bool(failure),
            )
        )
    return found


def load_result(folder: str | os.PathLike[str]) -> Result:
    """The result of a run, finished or not, from its journal."""
    return summarize(Ledger(journal.read_events(Path(folder))), Path(folder))
