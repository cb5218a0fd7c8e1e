"""Rewrites a saved launch so that it runs on a machine that has none of the author's caches.

The saved launch names what the author's machine had: changed copies in crashladder's cache, and models in a Hub cache.
The rewritten one names models by their Hub names, and copies under `$WORK`, which `copies.py` has the commands for.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from harness.records.environment import Environment, ModelFacts
from harness.records.launch import Launch
from harness.records.result import Finding, Result
from harness.records.traits import TRAITS
from harness.report.repro import mounts, shell
from harness.report.repro.origins import CACHE_VARIABLES, Origin, folder_name, origin_of
from harness.report.repro.serve_line import ServeLine, taken_apart
from harness.scenario import axes
from harness.scenario.schema import Scenario

COPIES = f"{shell.variable('WORK')}/copies"
_SPECULATIVE = "--speculative-config"
_FOR_PYTHON = ("HF_", "PYTHON", "HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY", "NO_PROXY", "SSL_", "REQUESTS_")
_DOCKER_OPTIONS = ("-v", "--network", "--user", "--platform")  # the others matter only to a server


@dataclass(frozen=True)
class ModelCopy:
    """A copy of a model with a changed config."""

    folder: str
    origin: Origin
    changes: dict[str, Any]
    has_weights: bool


@dataclass(frozen=True)
class Standalone:
    """A launch for any machine, and the copies that must be made first."""

    launch: Launch
    python: Launch | None = None  # runs the server's Python, with the files that the server sees
    models: tuple[ModelCopy, ...] = ()
    patched: str = ""  # the folder of the patched vLLM
    diffs: tuple[tuple[str, str | None], ...] = ()  # each patch's file, and its text if the run saved that


def standalone(launch: Launch, result: Result, finding: Finding, beside: Sequence[Standalone] = ()) -> Standalone:
    """Rewrite one of a finding's launches. Its copies get other folders than any different ones `beside` it."""
    made = _environment_of(launch, result, finding)
    head, *others = (_rewritten(each, made, result, finding, beside) for each in (launch, *launch.workers))
    return replace(head, launch=head.launch.model_copy(update={"workers": tuple(each.launch for each in others)}))


def _rewritten(
    launch: Launch, made: Environment, result: Result, finding: Finding, beside: Sequence[Standalone]
) -> Standalone:
    """Rewrite the launch of one node, which has these models and patches."""
    server = axes.point_at(Scenario.model_validate(result.settings), finding.variant).server
    in_launcher = TRAITS[result.runtime].needs_launcher
    if (line := taken_apart(launch, server.command[-1], in_launcher=in_launcher)) is None:
        return Standalone(launch)
    changed = {model.role: model for model in made.models if model.changes}
    if in_launcher:  # it mounts nothing, and sees the paths of the host
        on_host = {role: server.container.host_path(model.name) or model.name for role, model in changed.items()}
        changed = {role: changed[role].model_copy(update={"name": str(name)}) for role, name in on_host.items()}
    rewriter = _Rewriter(line, beside)
    rewriter.rewrite_models(changed)
    return rewriter.finished(tuple((file, made.diffs.get(file)) for file in made.patches))


def _environment_of(launch: Launch, result: Result, finding: Finding) -> Environment:
    """Return the models and patches of a launch. On an axis of the server, each boot may have others."""
    shown = any(boot.launch == launch and boot.boot == finding.boot for boot in result.boot_log)
    alike = (boot.environment for boot in result.boot_log if boot.launch == launch and boot.environment)
    own = next(alike, None) if not shown and axes.needs_boot(finding.axis) else None
    return own or finding.environment or Environment()


class _Rewriter:
    """Changes a launch's parts, and keeps what it has replaced."""

    def __init__(self, line: ServeLine, beside: Sequence[Standalone]) -> None:
        self._line, self._beside = line, beside
        self._suffix = f"-{len(beside) + 1}" if beside else ""
        self._copies: list[ModelCopy] = []
        self._replaced: list[str] = []  # the author's paths that it no longer names, and the models that it fetches
        self._uses_hub = False

    def rewrite_models(self, changed: dict[str, ModelFacts]) -> None:
        """Point the target, the tokenizer and the draft at the Hub, or at copies for the `changed` roles."""
        line = self._line
        target = self._origin(line.model, changed.get("target"))
        if name := line.value("--tokenizer"):
            tokenizer = self._origin(name)
            line.set("--tokenizer", tokenizer.name)
            # Without a revision of its own, a tokenizer gets the model's, which its repository does not have.
            own = line.value("--tokenizer-revision") or ("main" if target.revision and tokenizer.on_hub else None)
            line.set("--tokenizer-revision", tokenizer.revision or own)
        line.model = target.name
        line.set("--revision", target.revision or line.value("--revision"))
        with suppress(ValueError, KeyError, TypeError):  # no draft model is named
            config = json.loads(line.value(_SPECULATIVE) or "")
            if config["model"] not in ("ngram", "[ngram]"):
                draft = self._origin(str(config["model"]), changed.get("draft"))
                config |= {"model": draft.name} | ({"revision": draft.revision} if draft.revision else {})
                line.set(_SPECULATIVE, shell.json_with_variables(config))

    def _origin(self, name: str, changed: ModelFacts | None = None) -> Origin:
        """Return what the launch is to name in place of `name`, which is a copy if `changed` is given."""
        origin = origin_of(changed.name, changed.revision) if changed else origin_of(name)
        self._uses_hub |= origin.on_hub
        self._replaced += [path for path in (name, changed.name if changed else name) if path != origin.name]
        self._replaced += [origin.name] if origin.on_hub else []
        if not changed:
            return origin
        has_weights = self._line.value("--load-format") != "dummy"
        copy = ModelCopy(
            f"{COPIES}/{changed.role}{self._suffix}/{folder_name(origin)}", origin, changed.changes, has_weights
        )
        earlier = (each for other in self._beside for each in other.models)
        self._copies.append(next((each for each in earlier if replace(each, folder=copy.folder) == copy), copy))
        return Origin(self._copies[-1].folder)

    def finished(self, diffs: tuple[tuple[str, str | None], ...]) -> Standalone:
        """Return the launch without the author's caches, and with a copy of vLLM that has these patches."""
        line = self._line
        if self._uses_hub:
            self._replaced += filter(None, [line.value("--download-dir"), *map(line.env.get, CACHE_VARIABLES)])
            line.set("--download-dir", None)
            line.env = {name: value for name, value in line.env.items() if name not in CACHE_VARIABLES}
        if diffs:
            authors_copy, _, rest = (line.env.pop("PYTHONPATH", None) or "").partition(":")
            self._replaced.append(authors_copy)
            line.env |= {"PYTHONPATH": rest} if rest else {}
        if line.launch.image is not None:
            self._remount(has_copies=bool(diffs or self._copies))
        python, patched = _python_of(line), ""
        if diffs:
            same = (each.patched for each in self._beside if (each.diffs, each.python) == (diffs, python))
            patched = next(same, f"{COPIES}/patched{self._suffix}")
            line.env["PYTHONPATH"] = ":".join(filter(None, [patched, line.env.get("PYTHONPATH")]))
        return Standalone(line.joined(), python, tuple(self._copies), patched, diffs)

    def _remount(self, *, has_copies: bool) -> None:
        """Give a container the reader's folders in place of the author's."""
        line, local = self._line, [copy.origin.name for copy in self._copies if not copy.origin.on_hub]
        named = [line.model, *line.program, *line.flags, *filter(None, line.env.values()), *local]
        options = mounts.without_unused(line.launch.options, self._replaced, named)
        options = mounts.with_folders(options, local, mode=":ro")
        options = mounts.with_folders(options, [COPIES] if has_copies else [])
        if self._uses_hub:
            options = mounts.with_writable_cache(options)
            line.env.setdefault("HF_TOKEN", None)
        line.launch = line.launch.model_copy(update={"options": options})


def _python_of(line: ServeLine) -> Launch:
    """Return the command that runs a launch's own Python, which has its vLLM and `huggingface_hub`."""
    env = {name: value for name, value in line.env.items() if name.upper().startswith(_FOR_PYTHON)}
    folder, slash, name = line.program[0].rpartition("/")
    python = (
        line.program[0] if name.startswith("python") else f"{folder}{slash}python3" if name == "vllm" else "python3"
    )
    if line.launch.image is not None:
        options = (("--rm",), *(option for option in line.launch.options if option[0] in _DOCKER_OPTIONS))
        return line.launch.model_copy(update={"command": (python,), "env": env, "options": options})
    if line.outer:
        return Launch(command=(*line.outer, *(f"{name}={value}" for name, value in env.items()), python), port="")
    return Launch(command=(python,), env=env, port="")
