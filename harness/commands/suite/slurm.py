"""Runs each task as a Slurm job. Slurm does the scheduling; this module submits, watches and reports."""

import math
import os
import re
import shutil
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from harness.base.errors import ExitStatus, UntestableError, UsageError
from harness.base.signals import uninterrupted
from harness.commands.suite.ending import Ending
from harness.commands.suite.tasks import Done, Task, saved_by
from harness.runner.progress import Progress, Show
from harness.runner.site import Slurm
from harness.scenario import gpu_count
from harness.scenario.needs import Machine, architecture_name

_POLL_SECONDS = 3.0
_DOWN = re.compile(r"down|drain|fail|maint|unk|inval|\*")
_ACTIVE = {"PENDING", "CONFIGURING", "RUNNING", "COMPLETING", "SUSPENDED", "REQUEUED", "RESIZING", "SIGNALING"}
_SHARED_DISK_LAG = 10.0  # seconds for a finished job's files to show on this host
_BLOCKED = re.compile(
    r"^Partition|^Invalid|NotAllowed|BadConstraints|NeverSatisfied|(?i:held)|PerJob|PerNode|^QOSMin|MaxMemPerLimit"
)
# For each GPU. vLLM keeps a processor busy for each worker, the engine and the API server, and compiles on the others.
_CPUS = 8
_MEMORY = 64 * 2**30  # building FlashInfer's kernels has taken about this much
_USABLE = 0.9  # of a node's memory; Slurm may keep some for the system


@dataclass(frozen=True)
class SlurmNode:
    """A node of the cluster: its hardware, and whether it is down."""

    has: Machine
    down: bool
    cpus: int
    longest: float = math.inf  # seconds that its partition allows a job

    def share_for(self, gpus: int) -> float:
        """Return the part of this node that goes with so many of its GPUs."""
        return gpus / max(self.has.gpus or 0, gpus)


class _Listed(NamedTuple):
    """What squeue says about a job."""

    state: str = ""
    node: str = ""
    reason: str = ""  # why it is pending

    @property
    def is_blocked(self) -> bool:
        """Return True if the job is pending for a reason that no other job's end will remove."""
        return self.state == "PENDING" and bool(_BLOCKED.search(self.reason))


@dataclass
class _Job:
    """A submitted task, and what Slurm last said about it."""

    task: Task
    handle: Any
    fits: list[str]  # the nodes that can run it
    state: str = ""
    nodes: list[str] = field(default_factory=list)  # the nodes that it has been started on
    waiting_since: float | None = None  # for a node that is down, for a block to be lifted, or for its own result

    @property
    def name(self) -> str:
        return f"job {self.handle.job_id}"

    def lost_nodes(self, nodes: dict[str, SlurmNode]) -> str:
        """Name the nodes that the job has been started on, and that are down now."""
        return ", ".join(dict.fromkeys(name for name in self.nodes if name in nodes and nodes[name].down))


@dataclass(frozen=True)
class _Work:
    """The callable that runs on the node. After a requeue it is called again, and resumes from the journal."""

    task: Task

    def __call__(self) -> Ending:
        """Do the task, and note in its Ending if it was requeued. The suite's looks at the queue can miss that."""
        ending = self.task.perform(lambda progress: print(progress.line, flush=True) if progress.line else None)
        was_requeued = int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0
        return Ending(ending.status, ending.trouble, "was requeued, and went on") if was_requeued else ending

    def checkpoint(self) -> Any:
        """Tell submitit to requeue this same work when the job runs out of time."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def require_slurm() -> None:
    """Raise UsageError unless submitit and sbatch are installed."""
    try:
        import submitit  # noqa: F401
    except ImportError:
        raise UsageError("--slurm needs the slurm extra: pip install '.[slurm]' in crashladder's clone") from None
    if not shutil.which("sbatch"):
        raise UsageError("--slurm needs sbatch, which is not on the PATH")


def on_cluster(tasks: Sequence[Task], site: Slurm, folder: Path, show: Show, done: Done) -> None:
    """Submit each task as a Slurm job and wait for them all, calling `done` as each ends.

    If Slurm does not answer for `site.node_wait` seconds, or on any other error, the remaining jobs are cancelled.
    """
    folder.mkdir(mode=0o700, exist_ok=True)  # a submitted scenario may hold secrets
    jobs: list[_Job] = []
    try:
        nodes = _nodes(site)
        for task in tasks:
            with uninterrupted():
                submitted = _submit(task, site, nodes, folder)
                if isinstance(submitted, _Job):
                    jobs.append(submitted)
            if isinstance(submitted, Ending):
                done(task, submitted)
        answered_at = time.monotonic()
        while jobs:
            time.sleep(_POLL_SECONDS)
            try:
                queue, nodes = _queue(), _nodes(site)
                answered_at = time.monotonic()
            except UntestableError:
                if time.monotonic() - answered_at > site.node_wait:
                    raise
                continue  # the controller may be restarting
            for job in list(jobs):
                if ending := _check_job(job, queue.get(job.handle.job_id, _Listed()), nodes, site, show):
                    _clean_up(job)
                    jobs.remove(job)
                    done(job.task, ending)
    finally:
        with uninterrupted():
            for job in jobs:
                _clean_up(job)


def _submit(task: Task, site: Slurm, nodes: dict[str, SlurmNode], folder: Path) -> _Job | Ending:
    """Submit a task as a job that may run only on the nodes that fit its needs, and return the job.

    Return an Ending instead if Slurm refuses the job, or if too few nodes fit. In that case the task is run here as
    skipped, so that its run folder says why.
    """
    import submitit

    needs, node_count = gpu_count.needs_of(task.scenario), gpu_count.nodes(task.scenario)
    fitting = [name for name, node in nodes.items() if not list(needs.lacking(node.has))]
    if len(fitting) < node_count:
        why = f"it needs {node_count} nodes, and {len(fitting)} fit" if fitting else _why_none_fits(needs, nodes)
        return replace(task, options=replace(task.options, skip=why)).perform(None)
    fitting = _best_matching_nodes(fitting, node_count, needs, nodes)
    chosen = [nodes[name] for name in fitting]
    if node_count == 1:
        needs = _with_spares(needs, task.options.servers, chosen)

    # A job that runs out of time is requeued, and `max_num_timeout` limits how often.
    executor = submitit.SlurmExecutor(folder, max_num_timeout=3)
    parameters = {
        "partition": site.partition,
        "gres": needs.gpus and f"gpu:{needs.gpus}",
        "exclude": ",".join(name for name in nodes if name not in fitting),
        "setup": list(site.setup),
        "nodes": node_count,
        "srun_args": ["--nodes=1", "--ntasks=1", "--overlap"]
        if node_count > 1
        else None,  # one task, which starts the other nodes itself
    }
    executor.update_parameters(
        job_name=f"crashladder-{task.folder.name}",
        stderr_to_stdout=True,
        additional_parameters={"requeue": True} | site.options,
        **{name: value for name, value in parameters.items() if value},
        **resources(needs, site, chosen),
    )
    try:
        return _Job(task, executor.submit(_Work(task)), fitting)
    except submitit.core.utils.FailedJobError as error:
        return Ending(ExitStatus.UNTESTABLE, f"Slurm refused the job: {' '.join(str(error).split())}")


def _why_none_fits(needs: Machine, nodes: dict[str, SlurmNode]) -> str:
    """Say what the node that comes nearest to the needs still lacks."""
    lacking = [list(needs.lacking(node.has)) for node in nodes.values()]
    nearest = min(lacking, key=len, default=["a node"])
    return f"no node fits: it needs {'; '.join(nearest)}"


def _best_matching_nodes(fits: list[str], count: int, needs: Machine, nodes: dict[str, SlurmNode]) -> list[str]:
    """Return the best of the nodes in `fits`: at least `count` of them, and any that are as good as the last.

    A node counts as fitting if nothing says otherwise. One whose description shows that it fits is better.
    """
    scores = {name: _known_matches(needs, nodes[name].has) for name in fits}
    lowest_score = sorted(scores.values())[-count]
    return [name for name in fits if scores[name] >= lowest_score]


def _with_spares(needs: Machine, servers: int, nodes: Sequence[SlurmNode]) -> Machine:
    """Return the needs with enough GPUs for up to `servers` servers at once, as many as fit on each of the nodes."""
    if not needs.gpus:
        return needs
    servers_that_fit = min((node.has.gpus or 0) // needs.gpus for node in nodes)
    return needs.model_copy(update={"gpus": needs.gpus * max(min(servers, servers_that_fit), 1)})


def resources(needs: Machine, site: Slurm, nodes: Sequence[SlurmNode]) -> dict[str, Any]:
    """Return the time, processors and memory to ask Slurm for, such that each of these nodes can give them.

    What the site file sets is used as it is. Otherwise the job gets its share of a node, up to what vLLM needs, since
    Slurm's default of one processor is too little.
    """
    gpus, site_options = needs.gpus or 1, {name.replace("_", "-") for name in site.options}
    seconds = site.time if "time" in site.model_fields_set else min(site.time, *(node.longest for node in nodes))
    asked: dict[str, Any] = {"time": math.ceil(seconds / 60)}
    if site_options.isdisjoint({"cpus-per-task", "cpus-per-gpu"}):
        asked["cpus_per_task"] = site.cpus or _processors(gpus, nodes)
    if site_options.isdisjoint({"mem", "mem-per-cpu", "mem-per-gpu"}) and (memory := _memory(needs, nodes)):
        asked["mem"] = f"{memory // 2**20}M"
    return asked


def _processors(gpus: int, nodes: Sequence[SlurmNode]) -> int:
    """Return the processors for a job with so many GPUs: its share of the smallest node, up to what vLLM can use."""
    least = gpus + 2  # for the workers, the engine and the API server
    shares = [min(max(int(node.cpus * node.share_for(gpus)), least), node.cpus) for node in nodes]
    return min(_CPUS * gpus, *shares)


def _memory(needs: Machine, nodes: Sequence[SlurmNode]) -> int | None:
    """Return the bytes of host memory to ask for, or None if Slurm tracks the memory of none of the nodes.

    That is what the scenario needs or, if it does not say, the job's share of a node by its GPUs, up to what vLLM can
    use. It is never more than the smallest node has.
    """
    gpus = needs.gpus or 1
    sizes = [(node.has.host_memory, node.share_for(gpus)) for node in nodes if node.has.host_memory]
    if not sizes:
        return None
    enough = max(_MEMORY, needs.gpu_memory or 0) * gpus  # a GPU may share the host's memory
    wanted = needs.host_memory or min(enough, *(size * share * _USABLE for size, share in sizes))
    return int(min(wanted, *(size for size, _ in sizes)))


def _known_matches(needs: Machine, has: Machine) -> int:
    """Count the needs for which a node's description states a value."""
    stated = sum(bool(getattr(needs, name) and getattr(has, name)) for name in ("gpu", "gpu_memory"))
    return stated + len(set(needs.architecture) & set(has.architecture))


def _check_job(job: _Job, listed: _Listed, nodes: dict[str, SlurmNode], site: Slurm, show: Show) -> Ending | None:
    """Look at a submitted job once. Return its Ending if it is over, or None to go on waiting.

    `listed` is what squeue says of it now. The job is given up if, for `site.node_wait` seconds, it is blocked or all
    the nodes that fit it are down. It is also given up if it has ended, and no result appears soon on the shared disk.
    """
    if listed.state != job.state:
        _note_new_state(job, listed, show)
    is_active = job.state in _ACTIVE
    all_down = all(nodes[node].down for node in job.fits if node in nodes)
    if is_active and not (all_down or listed.is_blocked):
        job.waiting_since = None
        return None
    if not is_active and job.handle.paths.result_pickle.exists():
        return _read_ending(job, job.lost_nodes(nodes))
    job.waiting_since = job.waiting_since or time.monotonic()
    patience = site.node_wait if is_active else _SHARED_DISK_LAG
    # A running job is never given up: a draining node counts as down, but still finishes its jobs.
    if job.state == "RUNNING" or time.monotonic() - job.waiting_since < patience:
        return None
    return Ending(ExitStatus.UNTESTABLE, _why_given_up(job, listed, job.lost_nodes(nodes), all_down=all_down))


def _note_new_state(job: _Job, listed: _Listed, show: Show) -> None:
    """Keep and show the state that a job has just come to, and the node if it has been started on one."""
    state = listed.state
    # A short start may be over between two looks, and is then seen only as it ends.
    if state == "RUNNING" or (state == "COMPLETING" and job.state != "RUNNING"):
        job.nodes.append(listed.node)
    job.state, job.waiting_since = state, None
    doing = f"running on {listed.node}" if state == "RUNNING" else state.lower()
    line = f"{job.task.folder.name}: {job.name} is {doing}" if state else None
    show(Progress(activity="waiting for Slurm", line=line))


def _why_given_up(job: _Job, listed: _Listed, lost_nodes: str, *, all_down: bool) -> str:
    """Say why a job has no result.

    `lost_nodes` names the nodes that it ran on and that are down now. `all_down` says that every node that fits it is.
    """
    if listed.is_blocked and not all_down:
        advice = "check slurm.partition, time, cpus and options in the site file"
        return f"{job.name} cannot start, and Slurm's reason is {listed.reason}; {advice}"
    if lost_nodes:
        return f"its node {lost_nodes} was lost, and no other node took {job.name}"
    if job.state in _ACTIVE:
        return f"{', '.join(job.fits)} stayed down, and no other node took {job.name}"
    return f"{job.name} ended as {job.state or 'unknown'}; see {job.handle.paths.stdout}"


def _read_ending(job: _Job, lost_nodes: str) -> Ending:
    """Return the Ending that a finished job wrote, with a note if it was requeued on the way.

    A job that crashed, was stopped, or skipped its scenario counts as untestable. `lost_nodes` names the nodes that it
    ran on and that are down now.
    """
    from submitit.core.utils import pickle_load

    # Not job.result(): it asks sacct, which fails on a cluster without accounting.
    status, ending = pickle_load(job.handle.paths.result_pickle)
    if status != "success":
        return Ending(ExitStatus.UNTESTABLE, f"{job.name} failed: {str(ending).strip().splitlines()[-1]}")
    if ending.status == ExitStatus.INTERRUPTED:
        return Ending(ExitStatus.UNTESTABLE, f"{job.name} was stopped, and ended as {job.state or 'unknown'}")
    if not ending.status and saved_by(job.task.scenario, job.task.folder).skipped:
        return Ending(
            ExitStatus.UNTESTABLE, f"{job.name} got a node that does not fit it; describe that in slurm.features"
        )
    note = ""
    if ending.note:
        again = f"{job.name} {ending.note}"
        note = f"its node {lost_nodes} was lost; {again}" if lost_nodes else again
    return Ending(ending.status, ending.trouble, note)


def _clean_up(job: _Job) -> None:
    """Cancel a job if it may still be active, and delete its submitted scenario, which may hold secrets."""
    never_listed = not (job.state or job.nodes)
    if job.state in _ACTIVE or never_listed:
        subprocess.run(["scancel", job.handle.job_id], capture_output=True, check=False)
    job.handle.paths.submitted_pickle.unlink(missing_ok=True)


def _queue() -> dict[str, _Listed]:
    """Return what Slurm says about each of this user's jobs, by job id."""
    rows = _query("squeue", "--me", "--states=all", "--format=%i|%T|%N|%r")
    return {job: _Listed(*fields[:3]) for job, *fields in rows}


def _nodes(site: Slurm) -> dict[str, SlurmNode]:
    """Return the nodes of the site's partition, or of the default partition, by name."""
    nodes = {}
    rows = _query("sinfo", "--Node", "--format=%N|%P|%G|%m|%T|%c|%l|%f")
    our_partitions = site.partition or site.options.get("partition")
    for name, partition, gres, megabytes, state, cpus, limit, features in rows:
        # sinfo marks the default partition with a star.
        is_ours = partition.rstrip("*") in our_partitions.split(",") if our_partitions else partition.endswith("*")
        if is_ours:
            has = _hardware(gres, int(megabytes), features.split(","), site)
            nodes[name] = SlurmNode(has, bool(_DOWN.search(state)), int(cpus), _seconds(limit))
    if not nodes:
        where = f"the partition {our_partitions}" if our_partitions else "its default partition"
        raise UntestableError(f"Slurm lists no node in {where}")
    return nodes


def _hardware(gres: str, megabytes: int, features: Sequence[str], site: Slurm) -> Machine:
    """Return a node's hardware, from what sinfo lists for it and what the site file says of its features.

    `gres` is Slurm's list of the node's resources, such as `gpu:8` or `gpu:h100:8`.
    """
    gpu_counts = re.findall(r"\bgpu:(?:[^:,(]+:)?(\d+)", gres)
    has: dict[str, Any] = {
        "gpus": sum(map(int, gpu_counts)),
        "host_memory": megabytes * 2**20,
        "architecture": tuple(filter(None, map(architecture_name, features))),
    }
    for feature in features:
        has |= site.features.get(feature, Machine()).model_dump(exclude_defaults=True)
    if has["host_memory"] <= 2**30:  # too little to be real: where Slurm does not track memory, it lists 1 MB
        has["host_memory"] = None
    return Machine.model_validate(has)


def _seconds(limit: str) -> float:
    """Read a partition's time limit, which sinfo writes as [DAYS-][HOURS:]MINUTES:SECONDS, or as a word for none."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", limit)
    units = (86400, 3600, 60, 1)
    return sum(int(part or 0) * unit for part, unit in zip(match.groups(), units, strict=True)) if match else math.inf


def _query(*command: str) -> list[list[str]]:
    """Run a Slurm command, and return the fields of each line. Raises UntestableError."""
    try:
        done = subprocess.run([*command, "--noheader"], capture_output=True, text=True, timeout=120, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UntestableError(f"{command[0]} failed: {error}") from None
    if done.returncode:
        raise UntestableError(f"{command[0]} failed: {done.stderr.strip()}")
    return [line.split("|") for line in done.stdout.splitlines()]
