"""`repro.sh`, which repeats a failure with only Python and Docker or vLLM. It does not need crashladder."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

from harness.base.errors import UsageError
from harness.base.privacy import Mask
from harness.base.terms import Conclusion, Kind, Symptom
from harness.base.text import show_settings, show_value
from harness.probe.failure import Failure
from harness.records.result import Finding, Result, SavedProbe
from harness.report import facts, wording
from harness.report.markup import showable
from harness.report.repro import shell
from harness.report.repro.client import client_source, may_not_repeat
from harness.report.templating import TEMPLATES
from harness.runtime.launch import Launch
from harness.runtime.traits import TRAITS
from harness.scenario import axes
from harness.scenario.schema import Scenario
from harness.scenario.serve import NO_USAGE_STATS

_OWN_VARIABLES = {"HOME", "PORT", "WORK", "VLLM", "NAME", "STARTS"}  # any other variable in a launch is a secret


@dataclass(frozen=True)
class _Side:
    """The passing or the failing request of the script."""

    label: str  # quoted for the shell
    launch: str | None  # None if the server that is already running is used


def render_repro(result: Result) -> str:
    """Return `repro.sh` for a run's main finding. Raises UsageError if the run has no failure."""
    finding = wording.main_finding(result)
    case = result.cases[result.findings.index(finding)] if finding else None
    if finding is None or finding.failure is None or case is None:
        raise UsageError(f"the run in {result.folder} has no failure to repeat")
    scenario, mask = Scenario.model_validate(result.settings), facts.mask_for(result)
    traits = TRAITS[result.runtime]
    separate_boots = case.needs_fresh or axes.needs_boot(finding.axis)

    def side(saved: SavedProbe, starts: bool) -> _Side:
        label = f"{finding.axis} {show_value(saved.value)}" if finding.axis else "the request"
        launch = _start_command(saved.launch, mask, own_cache=separate_boots) if saved.launch and starts else None
        return _Side(shlex.quote(_one_line(mask.text(label))), launch)

    failing = side(case.failing, separate_boots or not case.passing)
    passing = case.passing and side(case.passing, True)
    program = shell.portable(case.failing.launch.command, mask)[0] if case.failing.launch else ""
    launches = "".join(each.launch or "" for each in (passing, failing) if each)
    return TEMPLATES.get_template("repro.sh.j2").render(
        about=[_one_line(mask.text(line)) for line in _header(result, finding)],
        runtime=traits,
        masked=case.masked,
        program=shell.quoted(program),
        program_name=shlex.quote(program.rpartition("/")[2]),
        secrets=sorted(set(re.findall(r'"\$\{(\w+)\}"', launches)) - _OWN_VARIABLES),
        client=client_source(scenario, finding, case, mask),
        passing=passing,
        failing=failing,
        boots=case.boots if may_not_repeat(finding, case) and traits.starts_server else 1,
        is_band=finding.conclusion == Conclusion.BAND or finding.always_fails_from is not None,
        idle_seconds=ceil(case.lag.seconds),
        accumulates=case.accumulates,
        boot_seconds=int(scenario.timeouts.boot),
        at_boot=case.at_boot,
        symptom=finding.failure.symptom,
        log_marker=shlex.quote(words) if traits.starts_server and (words := _log_marker(finding.failure)) else "",
    )


def _header(result: Result, finding: Finding) -> Iterator[str]:
    """Yield the comments at the top of the script: the title, what the reader must make, and the verdict."""
    yield wording.title(result)
    if made := finding.environment:
        yield from (f"Its PYTHONPATH is a copy of vLLM with {file} applied; make your own." for file in made.patches)
        for model in (model for model in made.models if model.changes):
            yield f"Its {model.role} is a copy of {model.name} with {show_settings(model.changes)}; make your own."
    yield wording.verdict(finding)
    if finding.failure and finding.failure.symptom == Symptom.HOST_RESET:
        yield "WARNING: this request reset the machine that it was run on."


def _one_line(text: str) -> str:
    """Return text as one short line, which is safe in a shell comment."""
    return " ".join(showable(text).split())[:300]


def _start_command(launch: Launch, mask: Mask, *, own_cache: bool) -> str:
    """Return the launch on the script's own port, without usage statistics, in a form that the script can stop."""
    launch, env = launch.on_port(shell.variable("PORT")), launch.env | NO_USAGE_STATS
    if launch.image is not None:
        # A restart policy would hide the crash.
        options = [("--name", shell.variable("NAME")), *(each for each in launch.options if each[0] != "--restart")]
        return shell.joined(shell.portable(launch.model_copy(update={"options": options, "env": env}).words(), mask))
    if own_cache:  # vLLM leaves k out of its cache key, so two launches must not share compiled code
        env["VLLM_CACHE_ROOT"] = f"{shell.variable('WORK')}/cache-{shell.variable('STARTS')}"
    launch = launch.model_copy(update={"command": (shell.variable("VLLM"), *launch.command[1:]), "env": env})
    return shell.joined(["env", *shell.portable(launch.words(), mask)])


def _log_marker(failure: Failure) -> str:
    """Return text that the log has whenever this failure happens, or "" if there is none."""
    if failure.kind == Kind.UNKNOWN or failure.symptom == Symptom.WRONG_OUTPUT or not failure.excerpt:
        return ""
    steady = max(re.split(r"\S*[\d/'\"]\S*|\n", showable(failure.message)), key=len).strip()[:80]
    return steady if steady and steady in failure.excerpt else (failure.exception or "").rpartition(".")[2]
