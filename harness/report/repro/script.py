"""`repro.sh`: the failure again, for a reader who has Docker or vLLM, and Python, and nothing of ours."""

import re
import shlex
from dataclasses import dataclass
from itertools import takewhile

from harness.base.errors import UsageError
from harness.base.terms import Kind, Symptom
from harness.base.text import show_settings, show_value
from harness.probe.failure import Failure
from harness.records.result import Finding, Result, SavedProbe
from harness.report import facts, wording
from harness.report.markup import showable
from harness.report.repro import shell
from harness.report.repro.client import client_source
from harness.report.templating import filled
from harness.scenario import axes
from harness.scenario.schema import Scenario
from harness.scenario.serve import NO_USAGE_STATS


@dataclass(frozen=True)
class _Side:
    label: str  # quoted for the shell
    launch: str | None  # None where the server that is up will do


def render_repro(result: Result) -> str:
    finding = wording.foremost(result)
    case = result.cases[result.findings.index(finding)] if finding else None
    if finding is None or case is None:
        raise UsageError(f"the run in {result.folder} has no failure to repeat")
    assert finding.failure is not None
    scenario, mask = Scenario.model_validate(result.settings), facts.mask_for(result)
    ours = result.runtime != "attached"
    apart = case.needs_fresh or axes.needs_boot(finding.axis)

    def side(saved: SavedProbe, starts: bool) -> _Side:
        label = f"{finding.axis} {show_value(saved.value)}" if finding.axis else "the request"
        launch = _launch(shell.words_of(saved.launch, mask), result.runtime, apart) if ours and starts else None
        return _Side(shlex.quote(_one_line(mask.text(label))), launch)

    failing = side(case.failing, apart or not case.passing)
    passing = case.passing and side(case.passing, True)
    program = (
        next((w for w in shell.words_of(case.failing.launch, mask) if not shell.is_assignment(w)), "") if ours else ""
    )
    launches = "".join(each.launch or "" for each in (passing, failing) if each)
    return filled(
        "repro.sh.j2",
        about=[_one_line(mask.text(line)) for line in _about(result, finding)],
        runtime=result.runtime,
        program=shell.quoted(program),
        program_name=shlex.quote(program.rpartition("/")[2]),
        secrets=sorted(
            set(re.findall(r'"\$\{(\w+)\}"', launches)) - {"HOME", "PORT", "WORK", "VLLM", "NAME", "STARTS"}
        ),
        client=client_source(scenario, finding, case, mask),
        passing=passing,
        failing=failing,
        boots=case.trials if case.needs_fresh and case.by_chance and ours else 1,
        boot_seconds=int(scenario.timeouts.boot),
        at_boot=case.at_boot,
        symptom=finding.failure.symptom,
        telltale=shlex.quote(words) if ours and (words := _telltale(finding.failure)) else "",
    )


def _about(result: Result, finding: Finding) -> list[str]:
    assert finding.failure is not None
    lines = [wording.title(result)]
    warning = ["WARNING: this request reset the machine that it was run on."]
    if made := finding.environment:
        lines += [f"Its PYTHONPATH is a copy of vLLM with {file} applied; make your own." for file in made.patches]
        for model in (model for model in made.models if model.changes):
            lines.append(
                f"Its {model.role} is a copy of {model.name} with {show_settings(model.changes)}; make your own."
            )
    return [*lines, wording.verdict(finding), *warning * (finding.failure.symptom == Symptom.HOST_RESET)]


def _one_line(text: str) -> str:
    return " ".join(showable(text).split())[:300]


def _launch(words: list[str], runtime: str, own_cache: bool) -> str:
    """On the script's own port, with no usage statistics, and in a way that the script can stop."""
    port, ours = re.findall(r"--port (\d+)", " ".join(words))[-1], shell.variable("PORT")
    words = [*words[:-1], re.sub(rf"\b{port}$", ours, words[-1])]
    quiet = [f"{name}={value}" for name, value in NO_USAGE_STATS.items()]
    if runtime == "docker":
        options = words.index("--entrypoint")
        before = [word.replace(f":{port}:{port}", f":{ours}:{ours}") for word in words[2:options]]
        if "--restart" in before:  # it would hide the crash
            del before[before.index("--restart") : before.index("--restart") + 2]
        variables = [word for pair in quiet for word in ("-e", pair)]
        return shell.joined(["docker", "run", "--name", shell.variable("NAME"), *before, *variables, *words[options:]])
    given = list(takewhile(shell.is_assignment, words))
    # vLLM leaves k out of its cache key, so two launches must not share compiled code.
    cache = [f"VLLM_CACHE_ROOT={shell.variable('WORK')}/cache-{shell.variable('STARTS')}"] * own_cache
    return shell.joined(["env", *given, *quiet, *cache, shell.variable("VLLM"), *words[len(given) + 1 :]])


def _telltale(failure: Failure) -> str:
    """Text that the log has if it is this failure, and that does not change from run to run."""
    if failure.kind == Kind.UNKNOWN or failure.symptom == Symptom.WRONG_OUTPUT or not failure.excerpt:
        return ""
    steady = max(re.split(r"\S*[\d/'\"]\S*|\n", showable(failure.message)), key=len).strip()[:80]
    return steady if steady and steady in failure.excerpt else (failure.exception or "").rpartition(".")[2]
