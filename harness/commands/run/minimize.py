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
        # A setting that is left out by itself counts as needed only after as many boots as clear the failure.
        self._tester = Tester(runner, retester, first_candidate(retester), boots_alone=retester.case.boots)
        self._server = self._tester.best.point.server
        self._settings = settings.settings_of(self._server)
        self._controls: dict[str, Retest] = {}  # what became of the failure under each workaround, by its name
        self._tests_without: dict[ServerSetting, Retest] = {}  # what became of the failure without each setting

    def run(self) -> Minimized:
        """Try the failure under each usual workaround, and without each setting of the server. Return what happened.

        A setting is not tested if it is unsafe to leave out, or if a workaround that leaves it out has already changed
        the outcome.
        """
        for setting in self._settings:
            if reason := settings.why_kept(setting, self._job, self._runner.gpus):
                self._tests_without[setting] = Retest(effect=Effect.UNTESTED, detail=reason)
        for name, changes in _controls(self._server, self._finding):
            self._controls[name] = self._retester.retest(name, changes)
        for name, setting in _LEAVES_OUT.items():
            if name in self._controls and self._controls[name].effect != Effect.SAME_FAILURE:
                self._tests_without[setting] = self._controls[name]
        untried = [setting for setting in self._settings if setting not in self._tests_without]
        self._tests_without |= settings.drop(Reducer(self._tester), untried)
        # A key inside `speculative` goes with the whole block, and then gets the result of that test.
        without_speculation = self._tests_without.get(_SPECULATION, Retest(effect=Effect.UNTESTED))
        return self._result(
            without_speculation, "kept, since the ladder varies it, or another setting needs it", complete=True
        )

    def so_far(self) -> Minimized:
        """Return an incomplete result from the tests that were done before a limit ended the run."""
        # `run` did not get to save its tests of single settings, so they are taken from the tester, less their names.
        tried = {test.name: test for _, test in self._tester.tried}
        for setting in self._settings:
            if test := tried.get(setting.label_without):
                self._tests_without.setdefault(setting, Retest(**{key: value for key, value in test if key != "name"}))
        return self._result(Retest(effect=Effect.SAME_FAILURE), "the run reached its limit first", complete=False)

    def _result(self, if_dropped: Retest, why_kept: str, *, complete: bool) -> Minimized:
        """Return the result of --minimize: a row for each workaround and setting, and the smallest scenario that fails.

        A setting that has no test of its own gets the result `if_dropped` if the smallest server no longer has it.
        Otherwise it is marked as untested, for the reason `why_kept`.
        """
        remaining = settings.settings_of(self._tester.best.point.server)
        kept = Retest(effect=Effect.UNTESTED, detail=why_kept)
        rows = []
        for setting in self._settings:
            test = self._tests_without.get(setting, kept if setting in remaining else if_dropped)
            rows.append(Setting(name=setting.name, **dict(test)))
        return Minimized(
            controls=[Setting(name=name, **dict(test)) for name, test in self._controls.items()],
            settings=rows,
            scenario=self._smallest_scenario(),
            complete=complete,
        )

    def _smallest_scenario(self) -> str:
        """Return, as YAML, the scenario that sends the failing request to the server with the fewest settings."""
        old, case = self._job.scenario, self._retester.case
        # It must be sent often enough to stand in for the case's history and its probe, or to meet a failure by chance.
        repeats = max(len(case.history) + 1, case.trials if case.by_chance else 0)
        smallest = scenario_for(self._tester.best.point, old, f"{old.name}-minimal", least_repeats=repeats)
        return to_yaml(smallest, self._runner.redactor)


def _controls(server: Server, finding: SearchResult) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and the settings of each usual workaround that would change something on this server."""
    if server.draft:
        yield "no speculation", {"speculative": None}
    if server.prefix_caching is not False and finding.resolved.get("prefix_caching") is not False:
        # A flag in `args` could turn it on again, so any such flag goes too.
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
    """Yield the name and the settings of each of vLLM's model runners, V1 and V2, that the server is not known to use.

    Nothing is yielded for a release that has only one.
    """
    if builds.of_version(finding.resolved.get("vllm")).surely_does(Behaviour.ONE_RUNNER):
        return
    for name, value in (("V1", "0"), ("V2", "1")):
        if server.env.get(MODEL_RUNNER) != value and finding.resolved.get("model_runner") != name:
            yield f"the {name} model runner", {f"server.env.{MODEL_RUNNER}": value}
