"""`repro.sh`, which repeats a failure with only Python and Docker or vLLM. It does not need crashladder."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

from harness.base.terms import Conclusion, Kind, Symptom
from harness.base.text import show_value
from harness.records.failure import Failure, telling_line
from harness.records.launch import Launch
from harness.records.result import Finding, SavedProbe
from harness.records.traits import TRAITS
from harness.report import facts, wording
from harness.report.markup import showable
from harness.report.repro import copies, mounts, shell
from harness.report.repro.case import REQUESTS, main_repeat, shrunk_file
from harness.report.repro.program import program_of
from harness.report.repro.standalone import Standalone, standalone
from harness.report.templating import TEMPLATES
from harness.report.view import PublicResult
from harness.runtime.cluster.host import SSH_OPTIONS
from harness.scenario import axes
from harness.scenario.serve import NO_USAGE_STATS


@dataclass(frozen=True)
class _Side:
    """The passing or the failing request of the script."""

    label: str  # quoted for the shell
    launch: str | None  # None if the server that is already running is used
    workers: tuple[str, ...] = ()  # the launches on the other nodes


def render_repro(result: PublicResult) -> str:
    """Return `repro.sh` for a run's main finding. Raises UsageError if the run has no failure."""
    repeat, traits, names = main_repeat(result), TRAITS[result.runtime], result.references
    # Its reader has one vLLM, so the other side of a ladder over builds could not pass.
    if repeat.finding.axis in {"vllm", "venv"} and not traits.runs_image:
        repeat = repeat.without_passing()
    finding, case, client = repeat.finding, repeat.case, program_of(repeat)
    read = client.variables
    separate_boots = case.needs_fresh or axes.needs_boot(finding.axis)

    needed: list[Standalone] = []

    def side(saved: SavedProbe, starts: bool) -> _Side:
        label = f"{finding.axis} {show_value(saved.value)}" if finding.axis else "the request"
        label = shlex.quote(_one_line(label))
        if not (starts and saved.launch):
            return _Side(label, None)
        needed.append(standalone(saved.launch, result, finding, beside=needed))
        members = (needed[-1].launch, *needed[-1].launch.workers)
        head, *workers = (_start_command(each, names, own_cache=separate_boots) for each in members)
        return _Side(label, head, tuple(workers))

    failing = side(case.failing, separate_boots or not case.passing)
    passing = case.passing and side(case.passing, True)
    program = shell.portable(case.failing.launch.command, names)[0] if case.failing.launch else ""
    sides = {name: each for name, each in (("passing", passing), ("failing", failing)) if each}
    launches = "".join("".join((each.launch or "", *each.workers)) for each in sides.values())
    preparing = copies.commands(needed, names, in_script=True)
    to_set = {*shell.secrets_in(launches + copies.without_patches("\n".join(preparing)) + shell.quoted(program)), *read}
    return TEMPLATES.get_template("repro.sh.j2").render(
        copies=preparing,
        mounted=mounts.sources((each.launch for each in needed), names),
        needs_git=any(each.diffs for each in needed),
        about=[_one_line(line) for line in _header(result, finding)],
        runtime=traits,
        masked=case.masked,
        program=shell.quoted(program),
        program_name=shlex.quote(program.rpartition("/")[2]),
        secrets=sorted(to_set - {REQUESTS}),
        private_file=shrunk_file(result, finding) if REQUESTS in read else "",
        client=client.source,
        sides=sides,
        ssh_options=" ".join(f"-o {each}" for each in SSH_OPTIONS),
        nodes=max(1 + len(each.workers) for each in sides.values()),
        passing=passing,
        failing=failing,
        boots=case.boots if repeat.may_not_repeat and traits.starts_server else 1,
        is_band=finding.conclusion == Conclusion.BAND or finding.always_fails_from is not None,
        idle_seconds=ceil(case.lag.seconds),
        accumulates=case.accumulates,
        boot_seconds=int(repeat.scenario.timeouts.boot),
        at_boot=case.at_boot,
        symptom=case.failure.symptom,
        log_marker=shell.quoted(words) if traits.starts_server and (words := _log_marker(case.failure)) else "",
    )


def _header(result: PublicResult, finding: Finding) -> Iterator[str]:
    """Yield the comments at the top of the script: the title, the copies that it makes, and the verdict."""
    yield wording.title(result)
    if changed := list(facts.copies_in_launch(finding)):
        yield f"It makes a copy of {wording.listed(changed)}."
    yield wording.verdict(finding)
    if finding.environment and finding.environment.vllm:
        yield f"It failed on vLLM {finding.build.name}."
    if finding.failure and finding.failure.symptom == Symptom.HOST_RESET:
        yield wording.RESETS_THE_HOST


def _one_line(text: str) -> str:
    """Return text as one short line, which is safe in a shell comment."""
    return " ".join(showable(text).split())[:300]


def _start_command(launch: Launch, names: shell.Names, *, own_cache: bool) -> str:
    """Return the launch on the script's own port, without usage statistics, in a form that the script can stop."""
    launch, env = launch.on_port(shell.variable("PORT")), launch.env | NO_USAGE_STATS
    if launch.image is not None:
        # A restart policy would hide the crash.
        options = [("--name", shell.variable("NAME")), *(each for each in launch.options if each[0] != "--restart")]
        launch = launch.model_copy(update={"options": options, "env": env})
        return shell.joined(shell.portable(launch.words(), names))
    if own_cache:  # vLLM leaves k out of its cache key, so two launches must not share compiled code
        env["VLLM_CACHE_ROOT"] = f"{shell.variable('WORK')}/cache-{shell.variable('STARTS')}"
    launch = launch.model_copy(update={"command": (shell.variable("VLLM"), *launch.command[1:]), "env": env})
    return shell.joined(["env", *shell.portable(launch.words(), names)])


def _log_marker(failure: Failure) -> str:
    """Return lines of which the log has at least one whenever this failure happens, or "" if there are none."""
    if failure.kind == Kind.UNKNOWN or failure.symptom == Symptom.WRONG_OUTPUT or not failure.excerpt:
        return ""
    steady = max(
        re.split(r"\S*(?:[\d/'\"~]|\$\{|\*\*\*|\[private]|HOST)\S*|\n", showable(failure.message)), key=len
    ).strip()[:80]
    words = steady if steady and steady in failure.excerpt else (failure.exception or "").rpartition(".")[2]
    # Bad data decides which of PyTorch's checks fails first, so the same line may raise in other words.
    line = telling_line(failure) if failure.exception == "RuntimeError" and not failure.is_device_fault else None
    return "\n".join(filter(None, [words, showable(line or "")]))
