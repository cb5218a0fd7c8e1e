"""Runs each task as a Slurm job. Slurm does the scheduling; this module submits, watches and reports."""

import math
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


@dataclass(frozen=True)
class _Work:
    """The callable that runs on the node. After a requeue it is called again, and resumes from the journal."""

    task: Task

    def __call__(self) -> Ending:
        return self.task.perform(lambda progress: print(progress.line, flush=True) if progress.line else None)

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
    """Submit the tasks and wait for them, calling `done` as each ends. Cancel what is left on an error."""
    folder.mkdir(mode=0o700, exist_ok=True)  # a submitted scenario may hold secrets
    jobs: list[_Job] = []
    try:
        nodes = _nodes(site)
        for task in tasks:
            with uninterrupted():
                found = _submit(task, site, nodes, folder)
                jobs += [found] if isinstance(found, _Job) else []
            if isinstance(found, Ending):
                done(task, found)
        answered_at = time.monotonic()
        while jobs:
            time.sleep(_POLL_SECONDS)
            try:
                queue, nodes, answered_at = _queue(), _nodes(site), time.monotonic()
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
    """Submit a task to the nodes that fit it. Return an Ending if none fits, or if Slurm refuses the job."""
    import submitit

    needs = gpu_count.needs_of(task.scenario)
    lacking = {name: list(needs.lacking(node.has)) for name, node in nodes.items()}
    fits = [name for name in nodes if not lacking[name]]
    if len(fits) < (count := gpu_count.nodes(task.scenario)):
        nearest = min(lacking.values(), key=len, default=["a node"])
        why = f"it needs {count} nodes, and {len(fits)} fit" if fits else f"no node fits: it needs {'; '.join(nearest)}"
        return replace(task, options=replace(task.options, skip=why)).perform(None)
    # Prefer nodes that are known to fit to nodes whose hardware is not described.
    best = sorted(_known_matches(needs, nodes[name].has) for name in fits)[-count]
    fits = [name for name in fits if _known_matches(needs, nodes[name].has) >= best]
    if needs.gpus and count == 1:  # the GPUs of as many spare servers as any of these nodes has room for
        servers = min(task.options.servers, *((nodes[name].has.gpus or 0) // needs.gpus for name in fits))
        needs = needs.model_copy(update={"gpus": needs.gpus * max(servers, 1)})

    executor = submitit.SlurmExecutor(folder, max_num_timeout=3)
    given = {
        "partition": site.partition,
        "gres": needs.gpus and f"gpu:{needs.gpus}",
        "exclude": ",".join(name for name in nodes if name not in fits),
        "setup": list(site.setup),
        "nodes": count,
        "srun_args": ["--nodes=1", "--ntasks=1", "--overlap"] if count > 1 else None,  # it starts the others itself
    }
    executor.update_parameters(
        job_name=f"crashladder-{task.folder.name}",
        stderr_to_stdout=True,
        additional_parameters={"requeue": True} | site.options,
        **{name: value for name, value in given.items() if value},
        **resources(needs, site, [nodes[name] for name in fits]),
    )
    try:
        return _Job(task, executor.submit(_Work(task)), fits)
    except submitit.core.utils.FailedJobError as error:
        return Ending(ExitStatus.UNTESTABLE, f"Slurm refused the job: {' '.join(str(error).split())}")


def resources(needs: Machine, site: Slurm, nodes: Sequence[SlurmNode]) -> dict[str, Any]:
    """Return the time, processors and memory to ask for, such that each of these nodes can give them.

    Slurm's default is one processor. What the site leaves unset is the job's share of a node, up to what vLLM needs.
    """
    gpus, options = needs.gpus or 1, {name.replace("_", "-") for name in site.options}
    seconds = site.time if "time" in site.model_fields_set else min(site.time, *(node.longest for node in nodes))
    asked: dict[str, Any] = {"time": math.ceil(seconds / 60)}
    shares = [(node, gpus / max(node.has.gpus or 0, gpus)) for node in nodes]
    if not options & {"cpus-per-task", "cpus-per-gpu"}:
        cpus = (min(max(int(node.cpus * share), gpus + 2), node.cpus) for node, share in shares)
        asked["cpus_per_task"] = site.cpus or min(_CPUS * gpus, *cpus)
    sizes = [(node.has.host_memory, share) for node, share in shares if node.has.host_memory]
    if not options & {"mem", "mem-per-cpu", "mem-per-gpu"} and sizes:
        enough = max(_MEMORY, needs.gpu_memory or 0) * gpus  # a GPU may share the host's memory
        wanted = needs.host_memory or min(enough, *(size * share * _USABLE for size, share in sizes))
        asked["mem"] = f"{int(min(wanted, *(size for size, _ in sizes))) >> 20}M"
    return asked


def _known_matches(needs: Machine, has: Machine) -> int:
    """Count the needs for which a node's description states a value."""
    stated = sum(bool(getattr(needs, name) and getattr(has, name)) for name in ("gpu", "gpu_memory"))
    return stated + len(set(needs.architecture) & set(has.architecture))


def _check_job(job: _Job, listed: _Listed, nodes: dict[str, SlurmNode], site: Slurm, show: Show) -> Ending | None:
    """Show a change in a job's state. Return its Ending if it ended or waited too long, and otherwise None."""
    (state, node, reason), now, name = listed, time.monotonic(), f"job {job.handle.job_id}"
    if state != job.state:
        # A short start may be over between two looks, and is then seen only as it ends.
        is_new_start = state == "RUNNING" or (state == "COMPLETING" and job.state != "RUNNING")
        job.state, job.waiting_since = state, None
        job.nodes += [node] if is_new_start else []
        said = f"{name} is running on {node}" if state == "RUNNING" else f"{name} is {state.lower()}"
        show(Progress(activity="waiting for Slurm", line=f"{job.task.folder.name}: {said}" if state else None))
    lost = ", ".join(dict.fromkeys(node for node in job.nodes if node in nodes and nodes[node].down))

    all_down = all(nodes[node].down for node in job.fits if node in nodes)
    if state in _ACTIVE and not (all_down or listed.is_blocked):
        job.waiting_since = None
        return None
    if state not in _ACTIVE and job.handle.paths.result_pickle.exists():
        return _read_ending(job, name, lost)
    job.waiting_since = job.waiting_since or now
    if state == "RUNNING" or now - job.waiting_since < (site.node_wait if state in _ACTIVE else _SHARED_DISK_LAG):
        return None
    if listed.is_blocked and not all_down:
        advice = "check slurm.partition, time, cpus and options in the site file"
        return Ending(ExitStatus.UNTESTABLE, f"{name} cannot start, and Slurm's reason is {reason}; {advice}")
    if lost or state in _ACTIVE:
        what = f"its node {lost} was lost" if lost else f"{', '.join(job.fits)} stayed down"
        return Ending(ExitStatus.UNTESTABLE, f"{what}, and no other node took {name}")
    return Ending(ExitStatus.UNTESTABLE, f"{name} ended as {state or 'unknown'}; see {job.handle.paths.stdout}")


def _read_ending(job: _Job, name: str, lost: str) -> Ending:
    """Return the Ending that a finished job wrote. `lost` names its nodes that went down."""
    from submitit.core.utils import pickle_load

    # Not job.result(): it asks sacct, which fails on a cluster without accounting.
    how, ending = pickle_load(job.handle.paths.result_pickle)
    if how != "success":
        return Ending(ExitStatus.UNTESTABLE, f"{name} failed: {str(ending).strip().splitlines()[-1]}")
    if ending.status == ExitStatus.INTERRUPTED:
        return Ending(ExitStatus.UNTESTABLE, f"{name} was stopped, and ended as {job.state or 'unknown'}")
    if not ending.status and saved_by(job.task.scenario, job.task.folder).skipped:
        return Ending(ExitStatus.UNTESTABLE, f"{name} got a node that does not fit it; describe that in slurm.features")
    again = f"{name} was requeued, and went on" if len(job.nodes) > 1 else ""
    return Ending(ending.status, ending.trouble, f"its node {lost} was lost; {again}" if lost and again else again)


def _clean_up(job: _Job) -> None:
    """Cancel a job if it may still be active, and delete its submitted scenario, which may hold secrets."""
    if job.state in _ACTIVE or not (job.state or job.nodes):
        subprocess.run(["scancel", job.handle.job_id], capture_output=True, check=False)
    job.handle.paths.submitted_pickle.unlink(missing_ok=True)


def _queue() -> dict[str, _Listed]:
    """Return what Slurm says about each of this user's jobs, by job id."""
    rows = _query("squeue", "--me", "--states=all", "--format=%i|%T|%N|%r")
    return {job: _Listed(*fields[:3]) for job, *fields in rows}


def _nodes(site: Slurm) -> dict[str, SlurmNode]:
    """Return the nodes of the site's partition, or of the default partition, by name."""
    found = {}
    rows = _query("sinfo", "--Node", "--format=%N|%P|%G|%m|%T|%c|%l|%f")
    wanted = site.partition or site.options.get("partition")
    for name, partition, gres, megabytes, state, cpus, limit, features in rows:
        is_ours = partition.rstrip("*") in wanted.split(",") if wanted else partition.endswith("*")
        if not is_ours:
            continue
        gpus = re.findall(r"\bgpu:(?:([^:,(]+):)?(\d+)", gres)
        has: dict[str, Any] = {"gpus": sum(int(count) for _, count in gpus), "host_memory": int(megabytes) << 20}
        has["architecture"] = tuple(filter(None, map(architecture_name, features.split(","))))
        for feature in features.split(","):
            has |= site.features.get(feature, Machine()).model_dump(exclude_defaults=True)
        # Where Slurm does not track memory, it lists 1 MB.
        has["host_memory"] = has["host_memory"] if has["host_memory"] > 2**30 else None
        found[name] = SlurmNode(Machine.model_validate(has), bool(_DOWN.search(state)), int(cpus), _seconds(limit))
    if not found:
        where = f"the partition {wanted}" if wanted else "its default partition"
        raise UntestableError(f"Slurm lists no node in {where}")
    return found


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
