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
_COPY_VARIABLE_BY_ROLE = {"target": "model", "draft": "draft"}  # of the fixture, for the copies
_NO_STATS = {"VLLM_NO_USAGE_STATS": "1"}
_MEMORY_SHARE = "gpu-memory-utilization"


class Fixture:
    """Builds the statements that start one server."""

    def __init__(self, server: Server, environment: Environment | None, names: Names) -> None:
        """`environment` has the revisions of the models that ran, and `names` the variables for hidden values."""
        self._server, self._names = server, names
        self.to_set: set[str] = set()  # the variables that stand for hidden values
        self._revisions = {model.name: model.revision for model in environment.models} if environment else {}
        self.copies: dict[str, Code] = {}  # for each changed model: its variable, and the call that makes it
        self.downloads = False  # a copy starts from the Hub's files
        self.local: dict[str, str] = {}  # for each model that is not on the Hub: its variable, and its folder's name

    def source(self, launch: Launch | None) -> str:
        """Return the Python statements with which a test sets its server's `model`, `args` and `env`.

        Any statements that make changed copies of models come first. `launch` is how the run started this server.
        """
        server = self._server
        model, args = self._target_and_args()
        if launch and (memory_share := launch.flag(f"--{_MEMORY_SHARE}")):  # the run may have lowered it
            args[_MEMORY_SHARE] = memory_share
        if server.is_made_eager:
            args["enforce-eager"] = True
        flags = {"speculative-config": self._draft()} | args
        # First the flags that come from the scenario's other keys.
        words = list(self._words(server.model_copy(update={"args": {}, "speculative": None, "sanitize": False})))
        for flag, value in flags.items():
            words += self._flag(flag, value)
        env = {name: self._text_or_code(value) for name, value in server.env.items() if self._is_passed_on(name, value)}
        if server.inside:
            env["PYTHONPATH"] = Code(f"with_inside(tmp_path_factory, {list(server.inside)})")
        # A changed target is already among the copies, as `model`, and then that assignment stays.
        assignments = self.copies | {"model": self.copies.get("model", model), "args": words, "env": env | _NO_STATS}
        return "\n".join(_assignment(name, value) for name, value in assignments.items())

    def _target_and_args(self) -> tuple[Any, dict[str, Any]]:
        """Return how the test names the model, and the server's `args` with a tokenizer and revisions to match."""
        server = self._server
        args = {flag: value for flag, value in server.args.items() if flag not in _LEFT_OUT}
        target_name, target_revision = next(hub.models(server))  # the target comes first
        model, revision = self._model("target", target_name, target_revision, server.target_config)
        args["revision"] = revision
        if isinstance(name := args.get("tokenizer"), str):
            args["tokenizer"], tokenizer_revision = self._model("tokenizer", name, args.get("tokenizer-revision"), {})
            if not tokenizer_revision and revision and origin_of(name).on_hub:
                tokenizer_revision = "main"  # or it would get the model's revision, which its repository does not have
            args["tokenizer-revision"] = tokenizer_revision
        return model, args

    def _draft(self) -> dict[str, Any] | None:
        """Return the speculative config, with any draft model named as the test gets it, or None if there is none."""
        config = self._server.draft
        drafts = list(hub.models(self._server))[1:]  # the first is the target
        if not (config and drafts):
            return config
        draft_name, draft_revision = drafts[0]
        model, revision = self._model("draft", draft_name, draft_revision, self._server.draft_config)
        config = config | {"model": model, "revision": revision}
        return {key: value for key, value in config.items() if value is not None}

    def _is_passed_on(self, name: str, value: str) -> bool:
        """Return True if the test should set one of the scenario's environment variables for its server.

        It does not set secrets, or the paths and caches of the author's machine. A variable whose whole value is hidden
        under its own name is left for the reader to set, and is added to `self.to_set`.
        """
        if value == f"${{{name}}}" and name in self._names:
            self.to_set.add(name)
            return False
        return name not in (*CACHE_VARIABLES, "PATH", "PYTHONPATH") and not is_secret(name, value)

    def _flag(self, flag: str, value: Any) -> list[Any]:
        """Return the command-line words for one vLLM flag, each as text or as Python code. A value of None has none.

        A dict becomes code that writes it as JSON. A plain value is written as it would be for a real launch.
        """
        if value is None:
            return []
        if isinstance(value, Code):
            return [f"--{flag}", value]
        if isinstance(value, dict):
            return [f"--{flag}", Code(f"json.dumps({self._with_code_in_strings(value)!r})")]
        # The words come from a dummy server that has only this flag. `model_copy` skips the validation of `args`.
        only_this_flag = Server(model="none").model_copy(update={"args": {flag: value}})
        return list(self._words(only_this_flag))

    def _words(self, server: Server) -> Iterator[Any]:
        return map(self._text_or_code, serve.flags(server))

    def _with_code_in_strings(self, value: Any) -> Any:
        """Return JSON-like data in which each string with a hidden value or a home folder is code that fills it in."""
        if isinstance(value, dict):
            return {key: self._with_code_in_strings(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._with_code_in_strings, value))
        return self._text_or_code(value) if isinstance(value, str) else value

    def _text_or_code(self, text: str) -> str | Code:
        """Return text as it is, or if it has a hidden value or the home folder, the Python code that fills those in.

        The variables that the reader must then set are added to `self.to_set`.
        """
        hidden = self._names.intersection(REFERENCE.findall(text))
        self.to_set |= hidden
        if not hidden and HOME not in text:
            return text
        return Code(f"os.path.expandvars({text.replace(HOME, '${HOME}')!r})")

    def _model(self, role: str, name: str, revision: str | None, changes: dict[str, Any]) -> tuple[Any, str | None]:
        """Return the text or the Python code by which the test names a model, and the revision to ask for.

        `role` is target, draft or tokenizer. A local folder is read from a variable such as TARGET_DIR. If there are
        `changes` to its config, the code that makes a changed copy is added to `self.copies`. The result is then the
        name of that copy's variable, with no revision.
        """
        origin = origin_of(name, revision)
        expression: Any
        if name.startswith("/") and not origin.on_hub:
            variable = f"{role.upper()}_DIR"
            self.local[variable] = folder_name(origin)
            expression = Code(f'os.path.abspath(os.environ["{variable}"])')
        else:
            expression = self._text_or_code(origin.name)
        if not changes:
            return expression, origin.revision
        if origin.on_hub:
            has_weights = self._server.args.get("load-format") != "dummy"
            files = [*SETTINGS_FILES, *(WEIGHTS_FILES if has_weights else ())]
            pinned = self._revisions.get(name) or origin.revision
            expression = Code(f"snapshot_download({origin.name!r}, revision={pinned!r}, allow_patterns={files!r})")
            self.downloads = True
        change = f"lambda config: {_merged('config', changes)}"
        self.copies[_COPY_VARIABLE_BY_ROLE[role]] = Code(
            f"copy_model({expression!r}, {folder_name(origin)!r}, {change})"
        )
        return Code(_COPY_VARIABLE_BY_ROLE[role]), None


def _assignment(name: str, value: Any) -> str:
    """Return the statement that sets a variable, with the later lines of its value under the first."""
    start = f"{name} = "
    return start + literal(value, _WIDTH).replace("\n", "\n" + " " * len(start))


def _merged(config: str, changes: dict[str, Any]) -> Code:
    """Return Python code for a model's config with `changes` applied. `config` is the code for the original.

    As in a scenario, the dict under a key that ends in `_config` is merged into the old one, and does not replace it.
    """
    values = dict(changes)
    for key, value in changes.items():
        if re.fullmatch(r"\w*_config", key, re.ASCII) and isinstance(value, dict):
            values[key] = _merged(f'({config}.get("{key}") or {{}})', value)
    return Code(f"{config} | {values!r}")
