"""`--minimize`: tries the usual workarounds on a failure, and then `reduce`'s pass over the server's settings."""

from collections.abc import Iterator
from typing import Any

from harness.commands.reduce import settings
from harness.commands.reduce.candidate import first_candidate
from harness.commands.reduce.reducer import Reducer
from harness.commands.reduce.settings import MODEL_RUNNER, ServerSetting
from harness.commands.reduce.tester import Tester
from harness.commands.shared.derived import scenario_for
from harness.commands.shared.retest import Retester
from harness.records.followups import Effect, Minimized, Retest, Setting
from harness.records.result import SearchResult
from harness.releases import builds
from harness.releases.facts import Behaviour
from harness.runner.options import Job
from harness.runner.runner import Runner
from harness.scenario.load import to_yaml
from harness.scenario.schema import OWN_KEYS, Server

_SPECULATION = ServerSetting(("speculative",))
# Each of these workarounds is the same as leaving a setting out, so it answers for that too.
_LEAVES_OUT = {"no speculation": _SPECULATION, "TP 1": ServerSetting(("tensor_parallel_size",))}


class Minimizer:
    """Finds which of the server's settings a failure needs, and what the usual workarounds do to it."""

    def __init__(self, runner: Runner, job: Job, retester: Retester, finding: SearchResult) -> None:
        self._runner, self._job, self._retester, self._finding = runner, job, retester, finding
        self._tester = Tester(runner, retester, first_candidate(retester), boots_alone=retester.case.boots)
        self._server = self._tester.best.point.server
        self._settings = settings.settings_of(self._server)
        self._controls: dict[str, Retest] = {}
        self._without: dict[ServerSetting, Retest] = {}  # what became of the failure without each setting

    def run(self) -> Minimized:
        """Try every workaround and every setting."""
        for setting in self._settings:
            if reason := settings.why_kept(setting, self._job, self._runner.gpus):
                self._without[setting] = Retest(effect=Effect.UNTESTED, detail=reason)
        for name, changes in _controls(self._server, self._finding):
            self._controls[name] = self._retester.retest(name, changes)
        for name, setting in _LEAVES_OUT.items():
            if name in self._controls and self._controls[name].effect != Effect.SAME_FAILURE:
                self._without[setting] = self._controls[name]
        untried = [setting for setting in self._settings if setting not in self._without]
        self._without |= settings.drop(Reducer(self._tester), untried)
        # Only the keys inside `speculative` can go without a test of their own.
        gone = self._without.get(_SPECULATION, Retest(effect=Effect.UNTESTED))
        return self._result(gone, "kept, since the ladder varies it, or another setting needs it", complete=True)

    def so_far(self) -> Minimized:
        """Return what is known when a limit has ended the run."""
        tried = {found.name: found for _, found in self._tester.tried}
        for setting in self._settings:
            if found := tried.get(setting.label_without):
                self._without.setdefault(setting, Retest(**{key: value for key, value in found if key != "name"}))
        return self._result(Retest(effect=Effect.SAME_FAILURE), "the run reached its limit first", complete=False)

    def _result(self, gone: Retest, why_kept: str, *, complete: bool) -> Minimized:
        """Return the table. A setting with no test of its own gets `gone` if it was dropped, and else `why_kept`."""
        remaining = settings.settings_of(self._tester.best.point.server)
        kept = Retest(effect=Effect.UNTESTED, detail=why_kept)
        rows = []
        for setting in self._settings:
            found = self._without.get(setting, kept if setting in remaining else gone)
            rows.append(Setting(name=setting.name, **dict(found)))
        return Minimized(
            controls=[Setting(name=name, **dict(found)) for name, found in self._controls.items()],
            settings=rows,
            scenario=self._smallest_scenario(),
            complete=complete,
        )

    def _smallest_scenario(self) -> str:
        """Return, as YAML, the scenario that sends the failing request to the server with the fewest settings."""
        old, case = self._job.scenario, self._retester.case
        repeats = max(len(case.history) + 1, case.trials if case.by_chance else 0)
        smallest = scenario_for(self._tester.best.point, old, f"{old.name}-minimal", least_repeats=repeats)
        return to_yaml(smallest, self._runner.redactor)


def _controls(server: Server, finding: SearchResult) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and the settings of each usual workaround that would change something on this server."""
    if server.draft:
        yield "no speculation", {"speculative": None}
    if server.prefix_caching is not False and finding.resolved.get("prefix_caching") is not False:
        args = {flag: value for flag, value in server.args.items() if OWN_KEYS.get(flag) != "prefix_caching"}
        yield "no prefix caching", {"prefix_caching": False, "args": args}
    if (server.tensor_parallel_size or 1) > 1:
        draft = dict(server.draft or {})
        draft.pop("draft_tensor_parallel_size", None)
        yield "TP 1", {"tensor_parallel_size": None, "speculative": draft or None}
    if server.args.get("enforce-eager") is not True:
        yield "eager mode", {"server.args.enforce-eager": True, "server.args.no-enforce-eager": None}
    yield from _other_model_runners(server, finding)


def _other_model_runners(server: Server, finding: SearchResult) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and the settings of each model runner that vLLM has, and that the server is not known to use."""
    if builds.of_version(finding.resolved.get("vllm")).surely_does(Behaviour.ONE_RUNNER):
        return
    for name, value in (("V1", "0"), ("V2", "1")):
        if server.env.get(MODEL_RUNNER) != value and finding.resolved.get("model_runner") != name:
            yield f"the {name} model runner", {f"server.env.{MODEL_RUNNER}": value}
