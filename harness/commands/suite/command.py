"""Runs many scenarios. An error in one is reported, never counts as a pass, and does not stop the rest."""

import json
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from harness.base import folders
from harness.base.errors import ExitStatus, UntestableError, UsageError
from harness.base.signals import interruptible, uninterrupted
from harness.base.text import show_duration
from harness.commands.suite import tasks
from harness.commands.suite.culprits import Inquiry, inquiry_for
from harness.commands.suite.ending import Ending
from harness.commands.suite.entries import hunt_entry, run_entry, verdict_of
from harness.commands.suite.selection import SuiteFile, select
from harness.commands.suite.slurm import on_cluster, require_slurm
from harness.commands.suite.tasks import Task
from harness.public.files import save_suite, summary_without_links
from harness.public.views import public_entry
from harness.records.hunt import Hunt
from harness.records.result import Comparison, Result
from harness.records.suite import Entry, Suite
from harness.report.suite import lines_of
from harness.report.view import PublicEntry
from harness.rulings.status import exit_status
from harness.runner.budget import Budget
from harness.runner.options import Options
from harness.runner.progress import Progress, Show
from harness.runner.site import Slurm, load_site
from harness.runs import past_runs
from harness.runs.past_runs import PastFinding
from harness.runtime import digests
from harness.runtime.machine import allocation
from harness.runtime.machine.host import hardware_with
from harness.scenario import axes, gpu_count, versions
from harness.scenario.schema import Scenario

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
    bisect_time: float | None = None,
    resume: bool = False,
    on_progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> Suite:
    """Run scenario files and folders of them. `options` are those of `run`, and apply to each scenario.

    `shard` is (I, N), for the I-th of N parts of the files. `history` is a folder of earlier runs to compare with.
    Afterwards, for up to `bisect_time` seconds, it looks for the commit behind each failure that once passed.
    """
    shared_options = Options(**options)
    _require_usable(shared_options, shard, jobs, slurm=slurm)
    files = select([Path(path) for path in paths], settings or {}, tags, skip_tags, shard)
    if history and not Path(history).is_dir():
        raise UsageError(f"the history {history} is not a folder", cure="make it, or correct its name")
    folder = folders.for_run("suite", out, resume, past_runs.SUITE_FILE, ("summary.md", "junit.xml"))
    show = on_progress or (lambda progress: None)
    suite_run = _SuiteRun(files, folder, shared_options, show, pull="image" in (settings or {}))
    with interruptible(), folders.locked(folder):
        try:
            suite_run.load_history(history)
            cluster = load_site().slurm if slurm else None
            suite_run.run(jobs, cluster)
            suite_run.bisect(bisect_time or 0, cluster)
        except KeyboardInterrupt:
            suite_run.interrupted = True
            suite_run.end_unfinished(Ending(ExitStatus.INTERRUPTED, "the suite was interrupted"))
        except UntestableError as error:
            suite_run.end_unfinished(Ending.of(error))
        with uninterrupted():
            suite = suite_run.save()
    _add_to_github_summary(suite)
    return suite


def _require_usable(options: Options, shard: tuple[int, int], jobs: int, *, slurm: bool) -> None:
    """Raise UsageError if a suite cannot be run with these options on this machine."""
    number, shards = shard
    if not 1 <= number <= shards or jobs < 1:
        raise UsageError("a shard is (I, N) with I from 1 to N, and jobs is at least 1")
    if options.attached:
        raise UsageError("a suite starts its own servers", cure="probe a running one with one scenario at a time")
    if slurm:
        require_slurm()
    else:
        allocation.allowed(options.gpus)  # raises if --gpus cannot be used


def _add_to_github_summary(suite: Suite) -> None:
    """In a job of GitHub Actions, add the suite's summary to the job's page."""
    if page := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(page).open("a", encoding="utf-8") as file:
                file.write("\n" + summary_without_links(suite))
        except OSError as error:
            warnings.warn(f"cannot write {page}: {error.strerror}", stacklevel=3)


def with_history(
    options: Options, scenario: Scenario, past: Sequence[PastFinding], *, on_cluster: bool = False
) -> Options:
    """Return the options with the scenario's latest `past` findings, which guide the search and say what must be fixed.

    Findings from the hardware that the scenario will get here are preferred. If one has a failure, the options also get
    that run's scenario and hardware, to tell later what has changed.
    """
    local_options = Options() if on_cluster else options  # --gpus says nothing of a cluster's nodes
    gpus = (local_options.gpus_for(scenario) or [])[: gpu_count.demand(scenario).gpus]
    if options.git_bisect:  # only failures help here. Confirmed ones are sorted last, so that they are chosen
        failures = [record for record in past if record.finding.failure]
        past = sorted(failures, key=lambda record: record.finding.confirmed)
    latest = past_runs.latest(past, scenario.name, hardware_with(gpus).label)
    # With `nightly`, as in any suite, a failure that is known or expected passes. git bisect must see it.
    options = replace(options, earlier=tuple(record.finding for record in latest), nightly=not options.git_bisect)
    failed = next((record for record in latest if record.finding.saw_failure), None)
    return replace(options, earlier_scenario=failed.settings, earlier_hardware=failed.hardware) if failed else options


class _SuiteRun:
    """One run of a suite: its pinned images, its history, and the entries of the scenarios that have ended."""

    def __init__(self, files: list[SuiteFile], folder: Path, options: Options, show: Show, pull: bool) -> None:
        """Prepare a suite in `folder`. If one was begun there, keep its start time and the builds that it pinned."""
        self._files = {file.folder: file for file in files}
        self._folder, self._options, self._show = folder, options, show
        self._pull = pull  # the image was named for this run, so an older local copy of its tag must not be used
        self._past_findings: list[PastFinding] = []
        self._past_hunts: list[Hunt] = []
        self._notes: list[str] = []
        self._entries: dict[str, Entry] = {}
        self._commit_searches: dict[tuple[str, int], Inquiry] = {}  # by the scenario's folder and the variant
        self._started = datetime.now(UTC).isoformat(timespec="seconds")
        self._public: dict[str, PublicEntry] = {}  # the view of each of `_entries`, since every save needs them all
        self._pins: dict[str, str] = {}  # the exact build for each name that can move, such as an image's tag
        self.interrupted = self._on_cluster = False
        with suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads((folder / past_runs.SUITE_FILE).read_text())
            self._started, self._pins = str(saved["started"]), dict(saved["pins"])

    def load_history(self, history: PathLike | None) -> None:
        """Read earlier findings and hunts from `history`, or else from the suites in the same parent folder.

        This suite's own findings, which are there if it is resumed, are left out.
        """
        sibling_suites = (file.parent for file in self._folder.absolute().parent.glob(f"*/{past_runs.SUITE_FILE}"))
        roots = [Path(history)] if history else list(sibling_suites)
        records = past_runs.read_records(roots, self._notes)
        self._past_findings = [
            record for record in records if not record.folder.resolve().is_relative_to(self._folder.resolve())
        ]
        if any(file.hunts for file in self._files.values()):
            # When an old suite is resumed, the nights after it must not make its bugs known.
            self._past_hunts = [
                hunt for hunt in past_runs.read_hunts(roots, self._notes) if hunt.started <= self._started
            ]

    def run(self, jobs: int, cluster: Slurm | None) -> None:
        """Run every scenario, up to `jobs` at once or on the `cluster`, and save the summary after each.

        A scenario that cannot be prepared is recorded with its error, and the others still run.
        """
        todo, self._on_cluster = [], cluster is not None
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

        self._perform(todo, jobs, cluster, done)

    def bisect(self, seconds: float, cluster: Slurm | None) -> None:
        """For up to `seconds`, bisect vLLM's builds to find the commit behind each failure. New failures go first.

        A search that has finished is not run again. The summary is saved after each one.
        """

        def done(name: str, index: int, inquiry: Inquiry, task: Task, ending: Ending) -> None:
            with uninterrupted():
                entry = self._entries[name]
                entry.bisections[index] = inquiry.bisection(ending.trouble)
                self._keep(name, entry)
                self.save()

        def failed_before(key: tuple[str, int]) -> bool:
            name, index = key
            return self._entries[name].changes[index] == Comparison.UNCHANGED

        budget = Budget(seconds=seconds)
        for name, index in sorted(self._commit_searches, key=failed_before):
            entry, inquiry = self._entries[name], self._commit_searches[name, index]
            if entry.bisections[index].finished or not (seconds_left := budget.seconds_left):
                continue
            self._show(Progress(line=f"{name}: looking for the commit, for up to {show_duration(seconds_left)}"))
            max_time = round(seconds_left, 1) or seconds_left  # rounded for messages, unless that gives 0
            limited = replace(inquiry.task.options, max_time=max_time)
            task = replace(inquiry.task, options=limited)
            self._perform([task], 1, cluster, partial(done, name, index, inquiry))

    def _perform(self, todo: list[Task], jobs: int, cluster: Slurm | None, done: tasks.Done) -> None:
        """Run tasks on the cluster, in worker processes or in this one, and call `done` as each ends."""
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
        entries = [self._entries.get(name) or run_entry(file, waiting, None, ()) for name, file in self._files.items()]
        suite = Suite(
            started=self._started,
            pins=self._pins,
            entries=entries,
            exit_status=exit_status(map(verdict_of, entries), interrupted=self.interrupted),
            notes=self._notes,
            folder=self._folder,
        )
        named = zip(self._files, entries, strict=True)
        save_suite(suite, [self._public.get(name) or public_entry(entry) for name, entry in named])
        return suite

    def _task(self, file: SuiteFile, *, on_cluster: bool) -> Task:
        """Return the task that runs one scenario file, with its history and with its build of vLLM pinned.

        Raises UsageError if the file could not be loaded, and UntestableError if its build cannot be found.
        """
        scenario, options = file.scenario, self._options
        if scenario is None:
            raise UsageError(file.error)
        if on_cluster or not options.reason_to_skip(scenario):  # one that this machine will skip needs no build
            self._pin_builds(scenario, by_engine=not on_cluster)
        options = with_history(replace(options, pins=self._pins), scenario, self._past_findings, on_cluster=on_cluster)
        folder = self._folder.absolute() / file.folder
        return Task(scenario, folder, options, past_runs.hunts_of(self._past_hunts, scenario.name, folder))

    def _pin_builds(self, scenario: Scenario, *, by_engine: bool) -> None:
        """Resolve a scenario's image tag or `nightly` to an exact build, and keep that in `_pins`.

        Later scenarios then use the same build, even if the name moves during the suite. `by_engine` says that this
        machine's container engine may be asked, which is not so when the scenarios run on a cluster.
        """

        def say(activity: str) -> None:
            self._show(Progress(activity=activity))

        options = replace(self._options, pins=self._pins)  # the same dict, so `pin_nightly` below adds to `_pins`
        runtime = options.runtime_for(scenario)
        if not versions.is_by_commits(scenario.ladder.get(versions.AXIS, ())):
            for server in axes.servers(scenario):
                if server.vllm == versions.NIGHTLY:
                    options.catalog_for(runtime).pin_nightly(server, say, by_engine=by_engine)
        image, platform = scenario.server.image, scenario.server.container.platform
        varies_build = not {"image", "vllm"}.isdisjoint(axes.varied(scenario))
        if not runtime.takes_image or not image or varies_build or image in self._pins or digests.is_fixed(image):
            return
        if exact := runtime.pin_image(image, platform, say, refresh=self._pull, here=by_engine):
            self._pins[image] = exact

    def _record(self, file: SuiteFile, ending: Ending) -> None:
        """Make the suite's entry for a scenario that has ended, from its run folder, and print its verdicts."""
        saved = None
        # After a usage error, a run in the folder belongs to another scenario.
        if file.scenario and ending.status != ExitStatus.USAGE:
            with suppress(UsageError):
                saved = tasks.saved_by(file.scenario, self._folder / file.folder)
        if isinstance(saved, Hunt):
            entry = hunt_entry(file, ending, saved, past_runs.hunts_of(self._past_hunts, saved.scenario, saved.folder))
        else:
            entry = run_entry(file, ending, saved, self._past_findings, on_cluster=self._on_cluster)
        if entry.result and file.scenario:
            entry = self._with_commit_searches(entry, file.scenario, entry.result)
        self._keep(file.folder, entry)
        for line in lines_of(self._public[file.folder]):
            name = f"{file.folder} {line.variant}".strip()
            self._show(Progress(activity="between scenarios", line=f"{name}: {line.outcome.words}. {line.verdict}"))

    def _keep(self, name: str, entry: Entry) -> None:
        """Keep a new or changed entry, with its public view. `name` is that of its scenario's folder."""
        self._entries[name] = entry
        self._public[name] = public_entry(entry)

    def _with_commit_searches(self, entry: Entry, scenario: Scenario, result: Result) -> Entry:
        """Prepare a search for the commit behind each of an entry's failures, for `bisect` to run later.

        Return the entry with the command for each search, and whatever an earlier night's search has found. A failure
        gets one only if the history has a good and a bad build for it.
        """
        bisections = {}
        for index, (finding, case, trend) in enumerate(zip(result.findings, result.cases, entry.trends, strict=True)):
            if not (case and trend.streak):
                continue
            with suppress(UntestableError):  # a full disk must not cost the summary
                if inquiry := inquiry_for(scenario, finding, case, trend.streak, self._options, self._folder):
                    bisections[index] = inquiry.bisection()
                    self._commit_searches[result.folder.name, index] = inquiry
        return entry.model_copy(update={"bisections": bisections})
