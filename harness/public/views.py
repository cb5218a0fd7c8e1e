"""Makes the public view of a run, a verification, a hunt, a suite, or a finding in a history."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from harness.base.errors import UsageError
from harness.probe import lookalike
from harness.public import captured
from harness.public.door import Door
from harness.records.events import Started
from harness.records.failure import Failure
from harness.records.followups import TRIALS, Verification
from harness.records.hunt import BUGS, Hunt
from harness.records.result import Case, Finding, Result
from harness.records.suite import Entry, Suite, Trend
from harness.report.view import (
    WITHHELD,
    PublicEntry,
    PublicHunt,
    PublicResult,
    PublicSuite,
    PublicVerification,
)
from harness.runs.past_runs import PastFinding, start_of
from harness.runs.summarize import load_result, read_log
from harness.scenario.differences import differences
from harness.scenario.input_files import sends_unknown_text
from harness.scenario.load import map_request_texts

_View = TypeVar("_View", bound=BaseModel)
_UNUSED_FINDING_FIELDS = ("launch", "minimized", "shrunk", "diagnosis", "stock", "moved")
_BLANK_ENVIRONMENT_FIELDS: dict[str, Any] = {"collect_env": None, "models": [], "container": None}
_LOG_BYTES = 4_000_000  # that are read of a log that shows an answer, and of all the other logs together
_LOG_BYTES_PER_BOOT = 400_000


def public_result(result: Result, *, with_logs: bool = False) -> PublicResult:
    """Return the public view of a run."""
    door = _door_of(result)
    # The logs go first: a server may print settings that the scenario does not have, which are then hidden elsewhere.
    logs = {boot: door.log(text) for boot, text in _logs(result)} if with_logs else {}
    return _view_of(result, door).model_copy(update={"logs": logs})


def public_verification(verification: Verification, run: Result, private: Iterable[str]) -> PublicVerification:
    """Return the public view of the verification of `run`.

    `private` has the hashes of the host names, home folders and shell values that the verification itself recorded.
    """
    door = _door_of(run, private)
    door.captured |= sends_unknown_text(verification.changes)
    door.settings.named(verification.changes)  # what is hidden in these is then hidden in all other text
    retests = (retest for proof in verification.proofs for row in proof.rows for retest in (row.before, row.after))
    door.expect_quotes(retest.failure for retest in retests if retest)
    return _view(PublicVerification, door.copy(verification), run=_view_of(run, door))


def public_hunt(hunt: Hunt) -> PublicHunt:
    """Return the public view of a hunt, with those of its bugs' runs."""
    return _hunt_view(hunt, _door_at(hunt.folder))


def public_suite(suite: Suite, entries: Iterable[PublicEntry] | None = None) -> PublicSuite:
    """Return the public view of a suite.

    A `Door` hides what is private in a record. Each entry gets its own, which knows its scenario. A caller that
    has the views of the suite's entries already gives them as `entries`.
    """
    door = Door({})
    # The pins are done apart, since both their keys and their values name images, and `copy` leaves keys alone.
    pins = {door.settings.image(tag): door.settings.image(pin) for tag, pin in suite.pins.items()}
    bare_suite = door.copy(suite.model_copy(update={"entries": [], "pins": {}}))
    return _view(PublicSuite, bare_suite, entries=list(entries or map(public_entry, suite.entries)), pins=pins)


def public_records(records: Iterable[PastFinding]) -> Iterator[PastFinding]:
    """Yield each finding of a history with its private values hidden, and without the fields that no table shows.

    Its folder stays as it is. Runs that began alike share one `Door`, which does the hiding. If a run's journal is
    gone, its door is made from its launch.
    """
    doors: dict[str, Door] = {}  # a year of nights has few scenarios
    for record in records:
        started = start_of(record.folder)
        finding = record.finding
        launch = re.sub(r"--port \d+", "", finding.launch or "")  # so that runs on different ports share a door
        key = started.model_dump_json(include={"scenario", "private", "runtime"}) if started else launch
        if key not in doors:
            doors[key] = _door_from(started) if started else _door_of_a_launch(launch)
        environment = finding.environment and finding.environment.model_copy(update=_BLANK_ENVIRONMENT_FIELDS)
        trimmed = finding.model_copy(update=dict.fromkeys(_UNUSED_FINDING_FIELDS) | {"environment": environment})
        yield replace(record, scenario=doors[key].settings.path(record.scenario), finding=doors[key].copy(trimmed))


def _view(kind: type[_View], copied: BaseModel, **fields: Any) -> _View:
    """Return a public view of this `kind`, with the fields of `copied`, which are public already, and `fields`."""
    return kind.model_construct(**dict(copied) | fields)


def _door_of(result: Result, private: Iterable[str] = ()) -> Door:
    """Return the `Door` that makes the public form of a run's records.

    First let it see the run's launches, variants and failures, so that what it hides in those is hidden in all other
    text too.
    """
    door = Door(result.settings, {*result.private, *private}, attached=result.attached, in_image=result.in_image)
    # The public forms are dropped in both loops. Making them is what teaches the door which values to hide.
    for boot in result.boot_log:
        if launch := boot.deployment or (boot.environment and boot.environment.container):
            door.copy(launch)
    for finding in result.findings:
        door.settings.named(finding.variant)
    if result.reduction and (first := start_of(result.folder / TRIALS)):
        door.reduced_from(first)
    door.expect_quotes(failure for finding in result.findings for failure in _failures_of(finding))
    return door


def _door_at(folder: Path) -> Door:
    """Return the door for the run or the hunt in a folder, from the start of its journal."""
    started = start_of(folder)
    return _door_from(started) if started else _door_of_a_launch("")


def _door_from(started: Started) -> Door:
    """Return the `Door` that makes the public form of a run's records, from the first event of its journal."""
    return Door(started.scenario, started.private, attached=started.attached, in_image=started.in_image)


def _door_of_a_launch(launch: str) -> Door:
    """Return the `Door` that hides what is private in a run whose journal is gone, knowing only its launch command.

    The run may have replayed captured requests, so the door assumes that it did.
    """
    door = Door({})
    door.settings.shell_text(launch)  # the result is dropped; this teaches the door which values to hide
    door.captured = True
    return door


def _failures_of(finding: Finding) -> list[Failure | None]:
    return [finding.failure, *finding.other_failures]


def _logs(result: Result) -> Iterator[tuple[int, str]]:
    """Yield the number of each boot of a run, with as much of its log as a report has room for.

    The boot that shows the first failing finding gets the most.
    """
    room = min(_LOG_BYTES // max(result.boots, 1), _LOG_BYTES_PER_BOOT)
    failing_boot = next((finding.boot for finding in result.findings if finding.failure), None)
    for boot in result.boot_log:
        yield boot.boot, read_log(result.folder, boot.boot, _LOG_BYTES if boot.boot == failing_boot else room)


def _view_of(result: Result, door: Door) -> PublicResult:
    """Return the public view of a run, without its logs. `door` hides what is private in each record."""
    deployments = {boot.boot: boot.deployment for boot in result.boot_log}
    # Where a boot's deployment was saved, drop the text of its launch, and write it again from the public deployment.
    # A finding without a boot looks up 0, which is the number of no boot.
    findings = [
        each.model_copy(update={"launch": None}) if deployments.get(each.boot or 0) else each
        for each in result.findings
    ]
    copied = door.copy(result.model_copy(update={"findings": findings, "settings": {}, "private": frozenset()}))
    deployments = {boot.boot: boot.deployment for boot in copied.boot_log}
    findings = []
    cases = []
    for finding, case in zip(copied.findings, copied.cases, strict=True):
        if deployment := deployments.get(finding.boot or 0):
            finding = finding.model_copy(update={"launch": str(deployment)})
        finding, case = _as_generated(finding, case)
        findings.append(finding)
        cases.append(case)
    settings = door.scenario
    if result.quotes_others:  # captured requests were written into the scenario, so blank their texts
        settings = map_request_texts(settings, lambda text: lookalike.blanked(text, WITHHELD))
        was_blanked = settings != door.scenario  # then a case is no longer the request that failed
        cases = [case and case.model_copy(update={"masked": was_blanked}) for case in cases]
    return _view(PublicResult, copied, findings=findings, cases=cases, settings=settings, references=door.references)


def _as_generated(finding: Finding, case: Case | None) -> tuple[Finding, Case | None]:
    """Give a replay's finding and case the error that generated text caused, if that failed in the same way.

    Unlike the original error, it cannot quote a captured request, and so can be posted in full.
    """
    generated = finding.shrunk and finding.shrunk.generated
    if not (generated and generated.fails_alike and generated.failure and finding.failure and case):
        return finding, case
    error_fields = {name: getattr(generated.failure, name) for name in ("message", "excerpt", "signals", "stacks")}
    failure = finding.failure.model_copy(update=error_fields)
    return finding.model_copy(update={"failure": failure}), case.model_copy(update={"failure": failure})


def _hunt_view(hunt: Hunt, door: Door) -> PublicHunt:
    """Return the public view of a hunt, with the run of each bug whose folder is still there."""
    runs = {}
    for find in hunt.bugs:
        with suppress(UsageError):  # its folder has been removed
            runs[door.text(str(find.bug))] = public_result(load_result(hunt.folder / BUGS / str(find.bug)))
    door.expect_quotes(find.failure for find in hunt.finds)
    return _view(PublicHunt, door.copy(hunt), runs=runs)


def public_entry(entry: Entry) -> PublicEntry:
    """Return the public view of one scenario of a suite.

    A `Door` hides what is private in a record. The entry, its trends, and its run or hunt all go through the same one.
    """
    result, hunt = entry.result, entry.hunt
    if result:
        door = _door_of(result)
    elif hunt:
        door = _door_at(hunt.folder)
    else:  # no door knows the values of a scenario that could not be read
        door = Door({})
        entry = entry.model_copy(update={"trouble": captured.without_quotations(entry.trouble)})
    trends = [_trend_view(trend, door) for trend in entry.trends]
    bare_entry = door.copy(entry.model_copy(update={"result": None, "hunt": None, "trends": []}))
    public_run = result and _view_of(result, door)
    hunt_view = hunt and _hunt_view(hunt, door)
    return _view(PublicEntry, bare_entry, result=public_run, hunt=hunt_view, trends=trends)


def _trend_view(trend: Trend, door: Door) -> Trend:
    """Return the public form of a trend, which is how a finding compares with earlier runs.

    Its `edits` say how the scenario has changed, and may quote private values. So they are worked out again from the
    public forms of the two scenarios. Edits that do not come from comparing those are kept.
    """
    edits: list[Any] = trend.edits
    cut = door.captured
    if trend.scenarios:
        before, now = trend.scenarios
        other_edits = [edit for edit in trend.edits if edit not in set(differences(before, now))]
        edits = [*differences(door.public_scenario(before), door.public_scenario(now)), *other_edits]
        cut = cut or sends_unknown_text(before)
    bare = trend.model_copy(update={"edits": [], "scenarios": None})
    return door.copy(bare, cut=cut).model_copy(update={"edits": edits})
