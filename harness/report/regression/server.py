"""The server of a regression test: its model, arguments and variables, and the changed configs that it writes first."""

import re
from collections.abc import Iterator
from typing import Any

from harness.base.credentials import REFERENCE, is_secret
from harness.models import hub
from harness.records.environment import Environment
from harness.records.launch import Launch
from harness.report.repro.origins import CACHE_VARIABLES, SETTINGS_FILES, WEIGHTS_FILES, folder_name, origin_of
from harness.report.repro.python import Code, literal
from harness.report.repro.shell import Names
from harness.report.view import HOME
from harness.scenario import serve
from harness.scenario.schema import Server

_WIDTH = 72  # of a value, after its name and its indent

# The test's own machine has its secrets and its cache, and RemoteOpenAIServer takes the seed by itself.
_LEFT_OUT = {"api-key", "hf-token", "download-dir", "seed"}
_VARIABLES = {"target": "model", "draft": "draft"}  # of the fixture, for the copies
_NO_STATS = {"VLLM_NO_USAGE_STATS": "1"}
_MEMORY_SHARE = "gpu-memory-utilization"


class Fixture:
    """Builds the statements that start one server."""

    def __init__(self, server: Server, made: Environment | None, names: Names) -> None:
        self._server, self._names = server, names
        self.to_set: set[str] = set()  # the variables that stand for hidden values
        self._revisions = {model.name: model.revision for model in made.models} if made else {}
        self.copies: dict[str, Code] = {}  # for each changed model: its variable, and the call that makes it
        self.downloads = False  # a copy starts from the Hub's files
        self.local: dict[str, str] = {}  # for each model that is not on the Hub: its variable, and its folder's name

    def source(self, launch: Launch | None) -> str:
        """Return the statements that set `model`, `args` and `env`. `launch` is how the run started this server."""
        server = self._server
        model, args = self._target_and_args()
        if launch and (share := launch.flag(f"--{_MEMORY_SHARE}")):  # the run may have lowered it
            args[_MEMORY_SHARE] = share
        flags = {"speculative-config": self._draft()} | args
        words = list(self._words(server.model_copy(update={"args": {}, "speculative": None})))
        for flag, value in flags.items():
            words += self._flag(flag, value)
        env = {name: self._text(value) for name, value in server.env.items() if self._is_passed_on(name, value)}
        values = self.copies | {"model": self.copies.get("model", model), "args": words, "env": env | _NO_STATS}
        return "\n".join(_assignment(name, value) for name, value in values.items())

    def _target_and_args(self) -> tuple[Any, dict[str, Any]]:
        """Return how the test names the model, and the server's `args` with a tokenizer and revisions to match."""
        server = self._server
        args = {flag: value for flag, value in server.args.items() if flag not in _LEFT_OUT}
        model, revision = self._model("target", *next(hub.models(server)), server.target_config)
        args["revision"] = revision
        if isinstance(name := args.get("tokenizer"), str):
            args["tokenizer"], own = self._model("tokenizer", name, args.get("tokenizer-revision"), {})
            if not own and revision and origin_of(name).on_hub:
                own = "main"  # or it would get the model's revision, which its repository does not have
            args["tokenizer-revision"] = own
        return model, args

    def _draft(self) -> dict[str, Any] | None:
        """Return the speculative config, with its draft model as the test names that."""
        config, drafts = self._server.draft, list(hub.models(self._server))[1:]
        if not (config and drafts):
            return config
        named, revision = self._model("draft", *drafts[0], self._server.draft_config)
        config = config | {"model": named, "revision": revision}
        return {key: value for key, value in config.items() if value is not None}

    def _is_passed_on(self, name: str, value: str) -> bool:
        """Return True if the test sets a variable. The others belong to the author's machine, or to the reader's."""
        if value == f"${{{name}}}" and name in self._names:
            self.to_set.add(name)
            return False
        return name not in (*CACHE_VARIABLES, "PATH", "PYTHONPATH") and not is_secret(name, value)

    def _flag(self, flag: str, value: Any) -> list[Any]:
        """Return the words of one flag."""
        if value is None:
            return []
        if isinstance(value, Code):
            return [f"--{flag}", value]
        if isinstance(value, dict):
            return [f"--{flag}", Code(f"json.dumps({self._data(value)!r})")]
        bare = Server(model="none").model_copy(update={"args": {flag: value}})
        return list(self._words(bare))

    def _words(self, server: Server) -> Iterator[Any]:
        return map(self._text, serve.flags(server))

    def _data(self, value: Any) -> Any:
        """Return JSON-like data with `_text` applied to its strings."""
        if isinstance(value, dict):
            return {key: self._data(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self._data, value))
        return self._text(value) if isinstance(value, str) else value

    def _text(self, text: str) -> str | Code:
        """Return text, or code that fills in the reader's own home folder and the hidden values."""
        hidden = self._names.intersection(REFERENCE.findall(text))
        self.to_set |= hidden
        if not hidden and HOME not in text:
            return text
        return Code(f"os.path.expandvars({text.replace(HOME, '${HOME}')!r})")

    def _model(self, role: str, name: str, revision: str | None, changes: dict[str, Any]) -> tuple[Any, str | None]:
        """Return how the arguments name a model, and its revision. If it is changed, add its copy."""
        origin = origin_of(name, revision)
        given: Any = self._text(origin.name) if origin.on_hub or not name.startswith("/") else None
        if name.startswith("/") and not origin.on_hub:
            variable = f"{role.upper()}_DIR"
            self.local[variable] = folder_name(origin)
            given = Code(f'os.path.abspath(os.environ["{variable}"])')
        if not changes:
            return given, origin.revision
        if origin.on_hub:
            has_weights = self._server.args.get("load-format") != "dummy"
            files = [*SETTINGS_FILES, *(WEIGHTS_FILES if has_weights else ())]
            pinned = self._revisions.get(name) or origin.revision
            given = Code(f"snapshot_download({origin.name!r}, revision={pinned!r}, allow_patterns={files!r})")
            self.downloads = True
        change = f"lambda config: {_merged('config', changes)}"
        self.copies[_VARIABLES[role]] = Code(f"copy_model({given!r}, {folder_name(origin)!r}, {change})")
        return Code(_VARIABLES[role]), None


def _assignment(name: str, value: Any) -> str:
    """Return the statement that sets a variable, with the later lines of its value under the first."""
    start = f"{name} = "
    return start + literal(value, _WIDTH).replace("\n", "\n" + " " * len(start))


def _merged(config: str, changes: dict[str, Any]) -> Code:
    """Return the code for a config with changes. As in a scenario, a key that ends in `_config` is merged."""
    values = dict(changes)
    for key, value in changes.items():
        if re.fullmatch(r"\w*_config", key, re.ASCII) and isinstance(value, dict):
            values[key] = _merged(f'({config}.get("{key}") or {{}})', value)
    return Code(f"{config} | {values!r}")
