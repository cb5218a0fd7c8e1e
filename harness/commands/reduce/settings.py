"""The pass that drops the server's flags and variables, and `--minimize`, which adds the usual controls to it."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from harness.base.credentials import is_secret
from harness.base.text import show_value
from harness.commands.reduce.candidate import Candidate, Step, Try
from harness.commands.reduce.reducer import Reducer
from harness.commands.shared.retest import Retester
from harness.records.followups import Effect, Minimized, Retest, Setting
from harness.records.result import Finding
from harness.releases import builds
from harness.releases.facts import Behaviour
from harness.runner.options import Job
from harness.runner.runner import Runner
from harness.runtime import inherited
from harness.runtime.machine import memory_cap
from harness.scenario import axes
from harness.scenario.load import to_yaml
from harness.scenario.schema import OWN_KEYS, Point, Scenario, Server
from harness.scenario.speculative import K

Item = tuple[str, ...]  # a path under `server`

_RUNNER = "VLLM_USE_V2_MODEL_RUNNER"
# Without these a server could listen beyond loopback, or fetch a model again.
_KEPT = re.compile(r"VLLM_HOST_IP|.*_SOCKET_IFNAME|HF_.*|download-dir|revision")
_CHOOSES_DEVICE = {"CUDA_VISIBLE_DEVICES", "VLLM_TARGET_DEVICE"}
# These matter often enough to spoil any group that they are in, so each is tried alone.
_SUSPECTS = re.compile(
    rf"speculative|max_model_len|patch|.*_config|{_RUNNER}|VLLM_ALLOW_LONG_MAX_MODEL_LEN|.*parallel_size"
    r"|compilation-config.*|enforce-eager|hf-overrides.*|trust-remote-code|attention-backend|kv-cache-dtype"
)
# `reduce` keeps these. They make a server cheaper to boot, or say which device and processors it runs on.
_HELPFUL = re.compile(
    r"load-format|max_model_len|enforce-eager|TORCHDYNAMO_DISABLE|.*parallel_size|nodes"
    rf"|{'|'.join(_CHOOSES_DEVICE)}|TRITON_INTERPRET|VLLM_CPU_.*|OMP_.*"
)


def start_of(retester: Retester) -> Candidate:
    """Return a run's case as the reducer's first candidate."""
    case, axis = retester.case, retester.scenario.axis
    failing = retester.point(case.failing, {})
    if axis is None or case.passing is None or case.history:
        return Candidate(failing)
    return Candidate(failing, axis, axes.lookup(retester.point(case.passing, {}), axis))


class Minimizer:
    """Finds which of the server's settings a failure needs, and what the usual workarounds do to it."""

    def __init__(self, runner: Runner, job: Job, retester: Retester, finding: Finding) -> None:
        self._runner, self._job = runner, job
        self._retester, self._finding = retester, finding
        self._reducer = Reducer(runner, retester, start_of(retester))
        self._server = self._reducer.best.point.server
        self._controls: dict[str, Retest] = {}
        self._found: dict[Item, Retest] = {}

    def run(self) -> Minimized:
        """Try every control and every setting."""
        retester, server, found = self._retester, self._server, self._found
        for item in _items(server):
            if reason := _why_kept(item, server, self._runner, self._job):
                found[item] = Retest(effect=Effect.UNTESTED, detail=reason)
        for name, changes in _controls(server, self._finding):
            self._controls[name] = retester.retest(name, changes)
        # Where a control is the same as leaving a setting out, it has answered for that too.
        for name, item in (("no speculation", ("speculative",)), ("TP 1", ("tensor_parallel_size",))):
            if name in self._controls and self._controls[name].effect != Effect.SAME_FAILURE:
                found[item] = self._controls[name]
        found |= _drop(self._reducer, [item for item in _items(server) if item not in found], retester.case.boots)
        # A setting inside another has gone with it.
        inside = found.get(("speculative",), Retest(effect=Effect.UNTESTED))
        return self._result(inside, "kept, since the ladder varies it, or another setting needs it", complete=True)

    def so_far(self) -> Minimized:
        """Return what is known when a limit has ended the run."""
        tried = {each.name: each for _, each in self._reducer.tried}
        for item in _items(self._server):
            if alone := tried.get(f"without {_name(item, self._server)}"):
                self._found.setdefault(item, Retest(**{name: it for name, it in alone if name != "name"}))
        return self._result(Retest(effect=Effect.SAME_FAILURE), "the run reached its limit first", complete=False)

    def _result(self, of_gone: Retest, why_kept: str, *, complete: bool) -> Minimized:
        """Return the table. A setting that has no trial of its own gets `of_gone` or `why_kept`."""
        server, smallest = self._server, self._reducer.best.point
        found = {item: of_gone for item in _items(server) if item not in _items(smallest.server)} | self._found
        kept = Retest(effect=Effect.UNTESTED, detail=why_kept)
        return Minimized(
            controls=[Setting(name=name, **dict(each)) for name, each in self._controls.items()],
            settings=[Setting(name=_name(item, server), **dict(found.get(item, kept))) for item in _items(server)],
            scenario=to_yaml(_smallest(self._retester, smallest), self._runner.redactor),
            complete=complete,
        )


def drop_settings(runner: Runner, job: Job, reducer: Reducer, original: Server, also: Step, needs: list[str]) -> None:
    """Drop the settings that neither the failure nor an earlier step needs, and add the failure's to `needs`.

    The step `also` is taken with the first group, which saves it a boot of its own.
    """
    server = reducer.best.point.server
    unchanged = [item for item in _items(original) if item in _items(server)]
    unchanged = [
        item for item in unchanged if item == ("speculative",) or _value(item, server) == _value(item, original)
    ]
    items = [item for item in unchanged if not (_HELPFUL.fullmatch(item[-1]) or _why_kept(item, server, runner, job))]
    try:
        _drop(reducer, items, None, also)
    finally:  # also when the boots have run out
        cured = {found.name for _, found in reducer.tried if reducer.is_cured(found)}
        needs += [_name(item, server) for item in items if f"without {_name(item, server)}" in cured]


def _drop(reducer: Reducer, items: Sequence[Item], boots_alone: int | None, *also: Step) -> dict[Item, Retest]:
    """Drop the likely idle settings as a group, and then each of the others. Return what became of those tried."""
    steps: dict[Item, Step] = {item: partial(_without, item) for item in items}
    idle = [step for item, step in steps.items() if not _SUSPECTS.fullmatch(item[-1])]
    found = reducer.together([*idle, *also], boots_alone=boots_alone)
    for step in (step for step in steps.values() if step not in idle):
        found |= reducer.together([step], boots_alone=boots_alone)
    return {item: found[step] for item, step in steps.items() if step in found}


def _without(item: Item, candidate: Candidate) -> Iterator[Try]:
    server = candidate.point.server
    if item in _items(server):
        yield f"without {_name(item, server)}", candidate.changed({}, [("server", *item)])


def _controls(server: Server, finding: Finding) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the usual workarounds, such as no speculation, that would change something on this server."""
    if server.draft:
        yield "no speculation", {"speculative": None}
    if server.prefix_caching is not False and finding.resolved.get("prefix_caching") is not False:
        args = {flag: value for flag, value in server.args.items() if OWN_KEYS.get(flag) != "prefix_caching"}
        yield "no prefix caching", {"prefix_caching": False, "args": args}
    if (server.tensor_parallel_size or 1) > 1:
        draft = {key: value for key, value in (server.draft or {}).items() if key != "draft_tensor_parallel_size"}
        yield "TP 1", {"tensor_parallel_size": None, "speculative": draft or None}
    if server.args.get("enforce-eager") is not True:
        yield "eager mode", {"server.args.enforce-eager": True, "server.args.no-enforce-eager": None}
    if builds.of_version(finding.resolved.get("vllm")).surely_does(Behaviour.ONE_RUNNER):
        return
    for runner, value in (("V1", "0"), ("V2", "1")):
        if server.env.get(_RUNNER) != value and finding.resolved.get("model_runner") != runner:
            yield f"the {runner} model runner", {f"server.env.{_RUNNER}": value}


def _items(server: Server) -> list[Item]:
    """Return every setting of the server that could be left out."""
    own = [key for key in dict.fromkeys(OWN_KEYS.values()) if key != "model" and getattr(server, key) is not None]
    own += [key for key in ("patch", "target_config", "draft_config") if getattr(server, key)]
    return [
        *((key,) for key in own),
        *(("speculative", key) for key in server.draft or () if key not in {"method", "model", K}),
        *(("args", flag) for flag in server.args),
        *(("env", name) for name in server.env),
    ]


def _why_kept(item: Item, server: Server, runner: Runner, job: Job) -> str | None:
    """Return why it is not safe or not possible to try without a setting, or None if it is."""
    name = item[-1]
    if _KEPT.fullmatch(name) or is_secret(name, str(_value(item, server))):
        return "kept, since it says where the server listens, or how it gets its models"
    if name in _CHOOSES_DEVICE and job.gpus is not None:
        return "kept, since the server might otherwise take a GPU that it was not given"
    gpus = runner.gpus
    if memory_cap.SETS_A_CAP.search(name) and (not gpus or any(gpu.unified for gpu in gpus)):
        return "kept, since the server would otherwise take nearly all of the host's memory"
    if item[0] == "env" and name in inherited.passed_on(job.runtime.shell_variables()):
        return "your own environment sets it too, so the server would inherit it"
    return None


def _value(item: Item, server: Server) -> Any:
    value = getattr(server, item[0])
    return value[item[1]] if len(item) > 1 else value


def _name(item: Item, server: Server) -> str:
    """Return a setting as the report shows it."""
    value = _value(item, server)
    if item[0] == "args":
        return f"--{item[1]}" if value is True else f"--{item[1]} {show_value(value)}"
    name = item[1] if item[0] == "env" else ".".join(item)
    return name if item == ("speculative",) else f"{name}={show_value(value)}"


def _smallest(retester: Retester, point: Point) -> Scenario:
    """Return the scenario that sends the failing point."""
    scenario, case = retester.scenario, retester.case
    repeats = max(scenario.repeats, len(case.history) + 1, case.trials if case.by_chance else 0)
    kept = {name: getattr(scenario, name) for name in ("issue", "look_for", "timeouts", "needs")}
    return Scenario(name=f"{scenario.name}-minimal", repeats=repeats, **kept, **dict(point))
