"""Runs many scenarios. An error in one is reported, never counts as a pass, and does not stop the rest."""

import json
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from harness.base import folders
from harness.base.errors import ExitStatus, UntestableError, UsageError
from harness.base.files import write_file
from harness.base.signals import interruptible, uninterrupted
from harness.records import past_runs
from harness.records.comparisons import since
from harness.records.hunt import Hunt
from harness.records.past_runs import PastFinding
from harness.records.result import Comparison, Finding, Result
from harness.records.suite import Entry, Suite, status_of, worst
from harness.report.suite import lines_of, render_junit, render_summary
from harness.runner.options import Options
from harness.runner.progress import Progress, Show
from harness.runner.site import Slurm, load_site
from harness.runtime.docker import digests
from harness.runtime.environment import Hardware
from harness.runtime.node import allocation
from harness.scenario import axes, gpu_count
from harness.scenario.schema import Scenario
from harness.workflows.suite import tasks
from harness.workflows.suite.ending import Ending
from harness.workflows.suite.selection import SuiteFile, select
from harness.workflows.suite.slurm import on_cluster, require_slurm
from harness.workflows.suite.tasks import Task

PathLike = str | os.PathLike[str]


def run_suite(
    paths: Sequence[PathLike],
    *,
    out: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    tags: Sequence[str] = (),
    skip_tags: Sequence[str] = (),
    shard: tuple[int, int] = (1, 1),
    jobs: int = 1,
    slurm: bool = False,
    history: PathLike | None = None,
    resume: bool = False,
    on_progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> Suite:
    """Run scenario files and folders of them. `options` are those of `run`, and apply to each scenario."""
    shared = Options(**options)
    if not 1 <= shard[0] <= shard[1] or jobs < 1:
        raise UsageError("a shard is (I, N) with I from 1 to N, and jobs is at least 1")
    if shared.attached:
        raise UsageError("a suite starts its own servers; probe a running one with one scenario at a time")
    if slurm:
        require_slurm()
    else:
        allocation.allowed(shared.gpus)
    files = select([Path(path) for path in paths], settings or {}, tags, skip_tags, shard)
    if history and not Path(history).is_dir():
        raise UsageError(f"the history {history} is not a folder; make it, or correct its name")
    folder = folders.for_run("suite", out, resume, past_runs.SUITE_FILE, ("summary.md", "junit.xml"))
    suite_run = _SuiteRun(files, folder, shared, on_progress or (lambda progress: None), "image" in (settings or {}))
    with interruptible(), folders.locked(folder):
        try:
            suite_run.load_history(history)
            suite_run.run(jobs, load_site().slurm if slurm else None)
        except KeyboardInterrupt:
            suite_run.end_unfinished(Ending(ExitStatus.INTERRUPTED, "the suite was interrupted"))
        except UntestableError as error:
            suite_run.end_unfinished(Ending.of(error))
        with uninterrupted():
            suite = suite_run.save()
    if page := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(page).open("a", encoding="utf-8") as file:
                file.write("\n" + render_summary(suite, links=False))
        except OSError as error:
            warnings.warn(f"cannot write {page}: {error.strerror}", stacklevel=2)
    return suite


def earlier_findings(scenario: Scenario, past: Sequence[PastFinding], options: Options) -> tuple[Finding, ...]:
    """Return the scenario's latest findings, preferring those from the hardware that it will get here."""
    gpus = (options.gpus_for(scenario) or [])[: gpu_count.demand(scenario).gpus]
    if options.git_bisect:  # a good commit says nothing of the failure, and a whole search says the most
        past = sorted((each for each in past if each.finding.failure), key=lambda each: each.finding.confirmed)
    return tuple(past_runs.latest(past, scenario.name, Hardware.of(gpus).label))


class _SuiteRun:
    """One run of a suite: its pinned images, its history, and the entries of the scenarios that have ended."""

    def __init__(self, files: list[SuiteFile], folder: Path, options: Options, show: Show, pull: bool) -> None:
        self._files = {file.folder: file for file in files}
        self._folder, self._options, self._show = folder, options, show
        self._pull = pull  # the image was named for this run, so an older local copy of its tag must not be used
        self._past: list[PastFinding] = []
        self._hunts: list[Hunt] = []
        self._notes: list[str] = []
        self._entries: dict[str, Entry] = {}
        self._started = datetime.now(UTC).isoformat(timespec="seconds")
        self._pins: dict[str, str] = {}
        with suppress(OSError, ValueError, KeyError, TypeError):
            before = json.loads((folder / past_runs.SUITE_FILE).read_text())
            self._started, self._pins = str(before["started"]), dict(before["pins"])

    def load_history(self, history: PathLike | None) -> None:
        """Read earlier findings and hunts from `history`, or else from the suites in the same parent folder."""
        beside = (file.parent for file in self._folder.absolute().parent.glob(f"*/{past_runs.SUITE_FILE}"))
        roots = [Path(history)] if history else list(beside)
        found = past_runs.read_records(roots, self._notes)
        self._past = [record for record in found if not record.folder.resolve().is_relative_to(self._folder.resolve())]
        if any(file.hunts for file in self._files.values()):
            # When an old suite is resumed, the nights after it must not make its bugs known.
            self._hunts = [hunt for hunt in past_runs.read_hunts(roots, self._notes) if hunt.started <= self._started]

    def run(self, jobs: int, cluster: Slurm | None) -> None:
        """Run every scenario that can run, and save the summary after each."""
        todo = []
        for file in self._files.values():
            try:
                todo.append(self._task(file, on_cluster=cluster is not None))
            except Exception as error:
                self._record(file, Ending.of(error))
        self.save()

        def done(task: Task, ending: Ending) -> None:
            self._record(self._files[task.folder.name], ending)
            with uninterrupted():
                self.save()

        if cluster:
            on_cluster(todo, cluster, self._folder / ".slurm", self._show, done)
        elif jobs > 1:
            tasks.run_in_parallel(todo, jobs, self._show, done)
        else:
            tasks.run_in_series(todo, self._show, done)

    def end_unfinished(self, ending: Ending) -> None:
        """Record `ending` for every scenario that has not ended yet."""
        for file in self._files.values():
            if file.folder not in self._entries:
                self._record(file, ending)

    def save(self) -> Suite:
        """Write suite.json, summary.md and junit.xml as they stand, so that they survive a power cut."""
        waiting = Ending(ExitStatus.UNTESTABLE, "it has not been run yet")
        entries = [self._entries.get(name) or self._entry(file, waiting, None) for name, file in self._files.items()]
        suite = Suite(
            started=self._started,
            pins=self._pins,
            entries=entries,
            exit_status=status_of(entries),
            notes=self._notes,
            folder=self._folder,
        )
        write_file(self._folder / past_runs.SUITE_FILE, suite.model_dump_json(indent=2) + "\n")
        write_file(self._folder / "summary.md", render_summary(suite))
        write_file(self._folder / "junit.xml", render_junit(suite))
        return suite

    def _task(self, file: SuiteFile, *, on_cluster: bool) -> Task:
        """Return the task for a file, with its image pinned. Raises UsageError or UntestableError."""
        scenario, options = file.scenario, self._options
        if scenario is None:
            raise UsageError(file.error)
        if on_cluster or not options.reason_to_skip(scenario):
            self._pin_image(scenario, by_engine=not on_cluster)
        earlier = earlier_findings(scenario, self._past, Options() if on_cluster else options)
        folder = self._folder.absolute() / file.folder
        known = past_runs.known_finds(self._hunts, scenario.name, folder)
        return Task(scenario, folder, replace(options, pins=self._pins, earlier=earlier), known)

    def _pin_image(self, scenario: Scenario, *, by_engine: bool) -> None:
        """Resolve the image's tag once, so that all scenarios use the same image even if the tag moves."""

        def say(activity: str) -> None:
            self._show(Progress(activity=activity))

        traits, image = self._options.runtime_for(scenario).traits, scenario.server.image
        varied = "image" in axes.varied(scenario)
        if not traits.runs_image or not image or varied or image in self._pins or digests.is_fixed(image):
            return
        if traits.uses_docker and by_engine:
            self._pins[image] = digests.by_engine(image, scenario.server.container.platform, say, refresh=self._pull)
        elif self._pull:
            self._pins[image] = digests.by_registry(image)

    def _record(self, file: SuiteFile, ending: Ending) -> None:
        """Store the entry of a scenario that has ended, and show its verdicts."""
        saved = None
        # After a usage error, a run in the folder belongs to another scenario.
        if file.scenario and ending.status != ExitStatus.USAGE:
            with suppress(UsageError):
                saved = tasks.saved_by(file.scenario, self._folder / file.folder)
        entry = _hunt_entry(file, ending, saved) if isinstance(saved, Hunt) else self._entry(file, ending, saved)
        self._entries[file.folder] = entry
        for line in lines_of(entry):
            name = f"{file.folder} {line.variant}".strip()
            self._show(Progress(activity="between scenarios", line=f"{name}: {line.outcome.words}. {line.verdict}"))

    def _entry(self, file: SuiteFile, ending: Ending, result: Result | None) -> Entry:
        """Return a scenario's entry, with its findings compared to `expect` and to the last run."""
        outcomes = [Comparison.NOT_TESTED]
        changes: list[Comparison | None] = [None]
        if result:
            before = past_runs.latest(self._past, result.scenario, result.hardware.label if result.hardware else "")
            outcomes = [finding.outcome or Comparison.NOT_TESTED for finding in result.findings]
            changes = [
                next((since(old, now) for old in before if (old.variant, old.axis) == (now.variant, now.axis)), None)
                for now in result.findings
            ]
        # A run that something else interrupted, such as a lost node, is unfinished. The suite was not interrupted.
        own = result.exit_status if result else ExitStatus.OK
        if own == ExitStatus.INTERRUPTED or (own == ExitStatus.OK and Comparison.NOT_TESTED in outcomes):
            own = ExitStatus.UNTESTABLE
        return Entry(
            scenario=file.name,
            folder=file.folder if result else None,
            exit_status=worst([ending.status, own]),
            outcomes=outcomes,
            changes=changes,
            trouble=ending.trouble,
            note=ending.note,
            hunts=file.hunts,
            result=result,
        )


def _hunt_entry(file: SuiteFile, ending: Ending, hunt: Hunt) -> Entry:
    """Return the entry of a scenario that hunted. It has regressed if it met a failure that is not known."""
    own = ExitStatus.UNTESTABLE if hunt.exit_status == ExitStatus.INTERRUPTED else hunt.exit_status
    # An interrupt hides a new failure from the hunt's own status.
    is_new = any(not find.known for find in (*hunt.bugs, *hunt.strays))
    status, trouble = worst([ending.status, ExitStatus.FAILED if is_new else own]), ending.trouble
    if is_new:
        outcome = Comparison.REGRESSED
    elif hunt.skipped:
        outcome = Comparison.SKIPPED
    elif status:
        outcome, trouble = Comparison.NOT_TESTED, trouble or hunt.stopped_because or ""
    else:
        outcome = Comparison.AS_EXPECTED
    return Entry(
        scenario=file.name,
        folder=file.folder,
        exit_status=status,
        outcomes=[outcome],
        changes=[None],
        trouble=trouble,
        note=ending.note,
        hunts=True,
        hunt=hunt,
    )
