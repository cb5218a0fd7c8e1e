"""Runs many scenarios, so that nothing that goes wrong with one stops the rest or passes for green."""

import json
import os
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
from harness.records.result import Comparison, Finding, Result
from harness.records.suite import Entry, Suite, status_of, worst
from harness.records.summarize import load_result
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
from harness.workflows.suite.selection import SuiteFile, select
from harness.workflows.suite.slurm import on_cluster, require_slurm
from harness.workflows.suite.tasks import Ending, Task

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
    """Runs scenario files and folders of them. `options` are those of `run`, for each."""
    each = Options(**options)
    if not 1 <= shard[0] <= shard[1] or jobs < 1:
        raise UsageError("a shard is (I, N) with I from 1 to N, and jobs is at least 1")
    if each.attached:
        raise UsageError("a suite starts its own servers; probe a running one with one scenario at a time")
    if slurm:
        require_slurm()
    else:
        allocation.allowed(each.gpus)
    members = select([Path(path) for path in paths], settings or {}, tags, skip_tags, shard)
    if history and not Path(history).is_dir():
        raise UsageError(f"the history {history} is not a folder; make it, or correct its name")
    folder = folders.for_run("suite", out, resume, past_runs.SUITE_FILE, ("summary.md", "junit.xml"))
    night = _SuiteRun(members, folder, each, on_progress or (lambda progress: None), "image" in (settings or {}))
    with interruptible():
        try:
            night.remember(history)
            night.run(jobs, load_site().slurm if slurm else None)
        except KeyboardInterrupt:
            night.give_up(Ending(ExitStatus.INTERRUPTED, "the suite was interrupted"))
        except UntestableError as error:
            night.give_up(Ending(ExitStatus.UNTESTABLE, str(error)))
        with uninterrupted():
            suite = night.save()
    if page := os.environ.get("GITHUB_STEP_SUMMARY"):
        with suppress(OSError), Path(page).open("a", encoding="utf-8") as file:
            file.write("\n" + render_summary(suite, links=False))
    return suite


def earlier_findings(
    scenario: Scenario, past: Sequence[past_runs.PastFinding], options: Options
) -> tuple[Finding, ...]:
    gpus = (options.gpus_for(scenario) or [])[: gpu_count.demand(scenario).gpus]
    return tuple(past_runs.latest(past, scenario.name, Hardware.of(gpus).label))


class _SuiteRun:
    def __init__(self, members: list[SuiteFile], folder: Path, options: Options, show: Show, new: bool) -> None:
        self._members, self._folder, self._options, self._show = members, folder, options, show
        self._image_is_new = new  # it was named for tonight, so a copy from last night will not do
        self._past: list[past_runs.PastFinding] = []
        self._notes: list[str] = []
        self._entries: dict[str, Entry] = {}
        self._started = datetime.now(UTC).isoformat(timespec="seconds")
        self._pins: dict[str, str] = {}
        with suppress(OSError, ValueError, KeyError):
            before = json.loads((folder / past_runs.SUITE_FILE).read_text())
            self._started, self._pins = before["started"], before["pins"]

    def remember(self, history: PathLike | None) -> None:
        """Without a folder of history, that is the suites beside this one."""
        beside = (file.parent for file in self._folder.absolute().parent.glob(f"*/{past_runs.SUITE_FILE}"))
        found = past_runs.read_records([Path(history)] if history else beside, self._notes)
        own = self._folder.resolve()
        self._past = [record for record in found if not record.folder.resolve().is_relative_to(own)]

    def run(self, jobs: int, cluster: Slurm | None) -> None:
        todo = [task for member in self._members if (task := self._task(member, on_cluster=cluster is not None))]
        self.save()

        def done(task: Task, ending: Ending) -> None:
            self._done(next(member for member in self._members if member.folder == task.folder.name), ending)
            with uninterrupted():
                self.save()

        if cluster:
            on_cluster(todo, cluster, self._folder / ".slurm", self._show, done)
        elif jobs > 1:
            tasks.side_by_side(todo, jobs, self._show, done)
        else:
            tasks.one_by_one(todo, self._show, done)

    def give_up(self, ending: Ending) -> None:
        for member in self._members:
            if member.folder not in self._entries:
                self._done(member, ending)

    def save(self) -> Suite:
        """After each scenario, so that a night that ends in a power cut still has its page."""
        waiting = Ending(ExitStatus.UNTESTABLE, "it has not been run yet")
        entries = [self._entries.get(member.folder) or self._entry(member, waiting, None) for member in self._members]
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

    def _task(self, member: SuiteFile, *, on_cluster: bool) -> Task | None:
        scenario, options = member.scenario, self._options
        try:
            if scenario is None:
                raise UsageError(member.mistake)
            if on_cluster or not options.reason_to_skip(scenario):
                self._pin(scenario, by_engine=not on_cluster)
        except (UsageError, UntestableError) as error:
            status = ExitStatus.USAGE if isinstance(error, UsageError) else ExitStatus.UNTESTABLE
            self._done(member, Ending(status, str(error)))
            return None
        earlier = earlier_findings(scenario, self._past, Options() if on_cluster else options)
        return Task(
            scenario, self._folder.absolute() / member.folder, replace(options, pins=self._pins, earlier=earlier)
        )

    def _pin(self, scenario: Scenario, *, by_engine: bool) -> None:
        traits, image = self._options.runtime_for(scenario).traits, scenario.server.image
        varied = "image" in axes.varied(scenario)
        if not traits.runs_image or not image or varied or image in self._pins or digests.is_fixed(image):
            return
        if traits.uses_docker and by_engine:
            platform = scenario.server.container.platform
            self._pins[image] = digests.by_engine(image, platform, self._say, refresh=self._image_is_new)
        elif self._image_is_new:
            self._pins[image] = digests.by_registry(image)

    def _say(self, activity: str) -> None:
        self._show(Progress(activity=activity))

    def _done(self, member: SuiteFile, ending: Ending) -> None:
        result = None
        with suppress(UsageError):
            # After a mistake, whatever is in the folder is of another scenario.
            result = None if ending.status == ExitStatus.USAGE else load_result(self._folder / member.folder)
        self._entries[member.folder] = entry = self._entry(member, ending, result)
        for line in lines_of(entry):
            name = f"{member.folder} {line.variant}".strip()
            self._show(Progress(activity="between scenarios", line=f"{name}: {line.outcome.words}. {line.verdict}"))

    def _entry(self, member: SuiteFile, ending: Ending, result: Result | None) -> Entry:
        outcomes = [Comparison.NOT_TESTED]
        changes: list[Comparison | None] = [None]
        if result:
            before = past_runs.latest(self._past, result.scenario, result.hardware.label if result.hardware else "")
            outcomes = [finding.outcome or Comparison.NOT_TESTED for finding in result.findings]
            changes = [
                next((since(old, now) for old in before if (old.variant, old.axis) == (now.variant, now.axis)), None)
                for now in result.findings
            ]
        # An interrupt that was not the suite's own, such as a lost node's, only means that it is not finished.
        own = result.exit_status if result else ExitStatus.OK
        if own == ExitStatus.INTERRUPTED or (own == ExitStatus.OK and Comparison.NOT_TESTED in outcomes):
            own = ExitStatus.UNTESTABLE
        return Entry(
            scenario=member.name,
            folder=member.folder if result else None,
            exit_status=worst([ending.status, own]),
            outcomes=outcomes,
            changes=changes,
            trouble=ending.trouble,
            note=ending.note,
            result=result,
        )
