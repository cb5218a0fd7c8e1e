"""Finds the launches in pasted shell text, and tracks the variables, folder and container of each."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import PurePosixPath

from harness.importer import dockerrun, flags, nodes, wrapping
from harness.importer.branches import Branches
from harness.importer.commands import ENGINE_FLAG, LAUNCH, SHELLS, embedded, script_at, server_at
from harness.importer.launch import UNRESOLVED, Paste, PastedLaunch, unresolved
from harness.importer.shell import ASSIGNMENT, DECLARATIONS, Scanner, UnreadableError, Variables

_MAX_NESTING = 8
_PROMPT = re.compile(
    r"""[ \t]*+(?:\([\w./ -]{1,60}\)\ ?){0,2}
    (?: (?:\[[^\]\n]{1,200}\]|[\w.-]{1,60}@[\w.-]{1,80}(?:[: ][^\n$#%]{0,200})?|[~/][\w/.~-]{0,200}\ ?|\w{2,4}-[\d.]+)
        [$#%](?:\ |(?=vllm|docker|python))
      | PS\ [^>\n]{0,200}>\ ? | [$%\u276f*-]\ | \++\ | \d\.\ | \$(?=vllm\ |docker\ |python) | !
      | \u279c\ +\S+\ (?:git:\S+\ (?:\u2717\ )?)? | ExecStart= | (?:CMD|ENTRYPOINT)\ )?[ \t]*+""",
    re.VERBOSE,
)
# Any other line may be prose, whose apostrophes are not quotes.
_WORTH_READING = re.compile(
    r"""[A-Za-z_]\w*\+?=|["']?\$[{A-Za-z_]|(?:--.*\s)?--model[ =]|\S*vllm\s|[^#].*\\\s*$
    |(?:export|declare|local|readonly|typeset|unset|source|\.|:
    |cd|conda|pip3?|uv|git|env|sudo|nohup|exec|eval|docker|podman|then|else|do|\S*python[\d.]*|\S*sh\ -\w*c)\s
    |exit\s*$|shift\b|set\ --|\[\[?\s.*\]\s*(?:&&|\|\|)|test\s+["$-]|\(\(.*\)\)\s*(?:&&|\|\|)|\w+\ ?\(\)\s*\{
    |(?:if|while|until)\s+(?:\[|\(\(|!\s)|(?:if|while|for)\s.*;\s*(?:then|do)\b|for\s\w+\sin\s[^:]*$|(?:then|do)\s*$
    |case\s+["$].*\sin\b""",
    re.VERBOSE,
)
_SETS_UP = re.compile(
    r"(?:source|\.) \S*[./]|(?:pip3?|uv pip|conda) (?:un)?install |conda activate |uv (?:add|sync)\b"
    r"|git (?:checkout|switch|apply|cherry-pick|revert) "
)
_NOT_RUN = {"echo", "printf", "grep", "pgrep", "pkill", "man", "alias", "[", "[[", "test", ":", "true", "false"}
_CHANGES_NOTHING = {
    "set",
    "exit",
    "return",
    "umask",
    "trap",
    "wait",
    "sleep",
    "ls",
    "cat",
    "tee",
    "mkdir",
    "nvidia-smi",
}
_HARMLESS = re.compile(r"sudo|-E|-u|--|exec|nohup|env|time|setsid|command|eval|stdbuf|-[oe]L|python[\d.]*|-m")
_OTHER_ENGINE = re.compile(r"llama[.-]?cpp|ollama|sglang|tensorrt-llm|text-generation-inference")
_WAITS = SHELLS | {"sleep", "tail"}
_NOT_SERVING = _WAITS | {"ray", "bench", "chat", "vllm", "python", "python3", "nvidia-smi", "pip"}


@dataclass
class Script:
    """The state of a simulated shell, which records each launch in `paste`. No command is ever executed."""

    paste: Paste
    variables: Variables = field(default_factory=dict)
    exported: list[str] = field(default_factory=list)
    context: PastedLaunch = field(default_factory=lambda: PastedLaunch(0))  # what a launch from here inherits
    contained: bool = False  # whether this is a container's own command
    inside: PastedLaunch | None = None  # the container whose shell the commands are typed in
    export_all: bool = False  # after `set -a`
    depth: int = 0
    branches: Branches = field(init=False)

    def __post_init__(self) -> None:
        self.branches = Branches(self)

    def read(self, text: str, line: int, continued: bool = False) -> None:
        """Read shell text whose first line has the number `line`. If `continued`, its open branches stay open."""
        text = re.sub(r"(?m)^([ \t]*)(?:Environment=|\$env:|ENV (?=\w+=))", r"\1export ", text) + "\n"
        text = re.sub(r"(?m)^([ \t]*+)function (\w++) ?(?:\(\))? ?\{", r"\1\2() {", text)
        at = 0
        while at < len(text):
            end = text.index("\n", at)
            after = self._read_line(text, at, end, line) if end > at else end + 1
            line += text.count("\n", at, after)
            at = after
        if not continued:
            self.branches.close()

    def _read_line(self, text: str, at: int, end: int, line: int) -> int:
        """Read the logical line that starts at index `at`, unless it is prose. Return the index of the next line."""
        start = _after_prompt(text, at, end)
        source = text[start:end]
        launch = LAUNCH.search(source)
        if re.match(r"set (-a|-o allexport)\b", source):
            self.export_all = True
        if not (launch or self._is_shell_text(source)):
            return end + 1
        self.paste.spend(20)
        if launch and (inner := embedded(source)):
            self._subshell(doubtful=True).read(inner, line)
            return end + 1
        # `#` is a comment, unless there is no other launch: then it was root's prompt.
        script = self._subshell(doubtful=True) if source.startswith("#") else self
        scanner = Scanner(text, script.variables, self.paste, start + len(source) - len(source.lstrip("#")))
        before = len(self.paste.launches)
        try:
            for words in scanner.commands():
                script.branches.follow(words, scanner.separator, line)
        except UnreadableError as error:
            self.paste.spend((len(text) - start) // 20)
            if launch or ASSIGNMENT.match(source) or LAUNCH.search(text, start, scanner.at):
                self.paste.problems.append(f"line {line}: {error}")
            return end + 1
        is_comment = script is not self
        for found in self.paste.launches[before:]:
            found.left_out += wrapping.nearby_flag_notes(text, at, scanner.at)
            found.cautions += _guesses_made(line, joined=scanner.joined, is_comment=is_comment)
        return end + 1 if is_comment and not source.endswith("\\") else scanner.at

    def _is_shell_text(self, line: str) -> bool:
        """Return True if a line looks like a command, or stands where no prose can: in a container or a branch."""
        return bool(self.contained or self.branches.constructs or _WORTH_READING.match(line))

    def _subshell(self, doubtful: bool = False) -> "Script":
        """Return a copy of this shell, whose changes do not affect the original."""
        self.paste.spend(len(self.variables) + len(self.context.left_out) + 20)
        context = self.new_launch(self.context.line)
        context.doubtful |= doubtful
        variables = dict(self.variables)
        exported = list(self.exported)
        return replace(self, variables=variables, exported=exported, context=context, depth=self.depth + 1)

    def new_launch(self, line: int) -> PastedLaunch:
        """Return a launch with this shell's exported variables and the settings in `context`."""
        context = self.context
        self.paste.spend(len(self.exported) + len(context.left_out))
        env = {name: " ".join(self.variables[name]) for name in self.exported if name in self.variables}
        return replace(context, line=line, env=env, left_out=list(context.left_out), cautions=list(context.cautions))

    def run(self, words: list[str], line: int) -> None:
        """Interpret one command: apply it to the shell's state, or record the launch in it."""
        if not words or words[0] in _NOT_RUN or self.depth > _MAX_NESTING:
            return
        if self._change_shell(words) or self._change_arguments(words):
            return
        if not (self._follow_exec(words, line) or self._find_launch(words, line)):
            self._note_left_out(words, line)

    def _change_shell(self, words: list[str]) -> bool:
        """Apply a command that only changes the shell, such as `export` or `cd`. Return False for any other."""
        first, *rest = words
        if first in DECLARATIONS or all(map(ASSIGNMENT.match, words)):
            self._assign_all(words)
        elif first == "unset":
            self.variables.update({name: [] for name in rest})
            self.exported = [name for name in self.exported if name not in rest]
        elif first in {"source", "."} and rest and re.search(r"(^|/)bin/activate$", rest[0]):
            self.context.venv = self._from_folder(str(PurePosixPath(rest[0]).parent.parent))
        elif first == "exit" and self.inside:
            self._enter(None)
        elif first == "cd" and len(rest) == 1:
            self.context.folder = self._from_folder(rest[0])
        else:
            return False
        return True

    def _assign_all(self, words: list[str]) -> None:
        """Apply a command that is only assignments, perhaps after a word such as `export` or `declare -x`."""
        first, *rest = words
        exports = self.export_all or first == "export" or "-x" in rest
        for word in rest if first in DECLARATIONS else words:
            self._assign(word, exports)

    def _change_arguments(self, words: list[str]) -> bool:
        """Apply `set -- ...` or `shift` to the script's own arguments. Return False for any other command."""
        if words[:2] == ["set", "--"]:
            self.variables["@"] = words[2:]
        elif shift := re.fullmatch(r"shift(?: ([0-9]))?", " ".join(words)):
            self.variables["@"] = self.variables.get("@", [])[int(shift[1] or 1) :]
        else:
            return False
        return True

    def _note_left_out(self, words: list[str], line: int) -> None:
        """Note a command that is not imported, if it may matter to the launch."""
        if words[0].startswith("-") and self.paste.launches and self.paste.launches[-1].line == line:
            self.paste.launches[-1].left_out.append(f"{flags.named_in(' '.join(words))}: a ; or & comes before it")
        elif (self.contained and words[0] not in _CHANGES_NOTHING) or _SETS_UP.match(" ".join(words)):
            self.context.left_out.append(f"the command `{_command_start(words)}`, which comes before the launch")

    def _enter(self, container: PastedLaunch | None) -> None:
        """Move this shell into a container, or back to the host if `container` is None."""
        self.inside = container
        self.exported = []
        self.context = replace(self.context, venv=None, folder=None)
        self.variables |= {name: [value] for name, value in container.env.items()} if container else {}

    def _follow_exec(self, words: list[str], line: int) -> bool:
        """Follow `docker exec` into a container that the paste has started. Return False for any other command."""
        words = words[1:] if words[0] == "sudo" else words
        if not (words[:2] in (["docker", "exec"], ["podman", "exec"]) and self.paste.idle):
            return False
        given = PastedLaunch(line)
        _, command = dockerrun.read(words[2:], given, self.variables)
        known = [each for each in self.paste.idle if each.name == given.image]
        if not (known := known or [each for each in self.paste.idle if each.name is None]):
            return False
        script = self if _is_interactive_shell(command) else self._subshell()
        found = known[-1]
        self.paste.named += given.env.items()
        env = found.env | given.env
        container = found.container | given.container
        script._enter(replace(found, env=env, container=container, left_out=found.left_out + given.left_out))
        script.run(command, line)
        return True

    def _from_folder(self, path: str) -> str:
        """Return a path as seen from the folder that `cd` last changed to."""
        rooted = path.startswith("~") or UNRESOLVED.match(path)
        return path if rooted or not self.context.folder else str(PurePosixPath(self.context.folder, path))

    def _assign(self, word: str, export: bool) -> None:
        """Apply `NAME=value` or `NAME+=value`, or only export a bare `NAME`."""
        name = word
        if match := ASSIGNMENT.match(word):
            name = match[1]
            value = ("".join(self.variables.get(name, [unresolved(name)])) if match[2] else "") + word[match.end() :]
            self.paste.spend(len(value))
            self.variables[name] = [value]
            self.paste.named.append((name, value))
            if name == "PATH" and (venv := re.match(r"([^:]*env[^:/]*)/bin:", value)):
                self.context.venv = self._from_folder(venv[1])
        if export:
            self.exported.append(name)

    def _find_launch(self, words: list[str], line: int) -> bool:
        """Record the launch in a command, even behind a wrapper such as `sudo`. Return True if one may start there."""
        for index in range(len(words)):
            script = script_at(words, index)
            command = server_at(words, index)
            options = dockerrun.options_start(words, index)
            if script is None and command is None and options is None:
                continue
            inner = self._after_prefix(words[:index])
            if options is not None:
                launch = PastedLaunch(line, doubtful=inner.context.doubtful, folder=inner.context.folder)
                launch.untaken, launch.nodes = inner.context.untaken, inner.context.nodes
                launch.left_out, launch.cautions = inner.context.left_out, inner.context.cautions
                inner.run_container(launch, *dockerrun.read(words[options:], launch, inner.variables))
                if launch.interactive and self.paste.idle and self.paste.idle[-1] is launch:
                    self._enter(launch)
            elif script is not None:
                inner.variables["@"] = script[2:]
                inner.read(script[0], line)
            elif command is not None:
                inner._record(command, words[index + len(command) :], line)
            return True
        return False

    def _after_prefix(self, prefix: list[str]) -> "Script":
        """Return a subshell with the variables that the words before a launch set. Note any unknown wrapper."""
        inner = self._subshell()
        wrapper: list[str] = []
        for before, word in zip(["", *prefix], prefix, strict=False):
            match = ASSIGNMENT.match(word)
            # Not the value of a wrapper's option, as in `--with vllm==0.10.2` or `-o ConnectTimeout=5`.
            is_option = wrapper and before.startswith("-") and before not in {"-e", "--env"}
            if match and not (is_option and not match[1].isupper()):
                inner._assign(word, export=True)
            elif before == "-u" and word in inner.exported:
                inner.exported = [name for name in inner.exported if name != word]
            elif wrapper or not _HARMLESS.fullmatch(PurePosixPath(word).name):
                wrapper.append(word)
        if wrapper:
            inner.context.left_out.append(f"`{_command_start(wrapper)}`, which wraps the launch")
            inner.context.doubtful |= wrapper[0][:1].isupper()
            nodes.read_wrapper(wrapper, inner.context)
        return inner

    def _record(self, command: list[str], words: list[str], line: int) -> None:
        """Record a launch whose program is `command` and whose arguments are `words`."""
        launch = self.new_launch(line)
        launch.words = words
        program = PurePosixPath(command[0] if command else "vllm")
        module = " ".join(command[1:])
        if "api_server" in module and "openai" not in module:
            launch.cautions.append("the paste runs vLLM's demonstration server; the scenario runs the OpenAI one")
            command = []
        if host := self.inside:
            launch.image = host.image
            launch.env = host.env | launch.env
            launch.container = host.container | {"entrypoint": []}
            launch.left_out += host.left_out
            launch.cautions += [*host.cautions, f"the launch was taken to run in the container of line {host.line}"]
            self.paste.problems[:] = [each for each in self.paste.problems if each != _no_server_message(host)]
        if self.contained or self.inside:
            _set_container_command(launch, command)
        elif program.parent.name == "bin" and program.parent.parent.as_posix() not in {"/", "/usr", "/usr/local"}:
            launch.venv = self._from_folder(str(program.parent.parent))
        elif command and "/" in command[0]:
            launch.command = command
        self.paste.launches.append(launch)

    def run_container(self, launch: PastedLaunch, entrypoint: list[str] | None, command: list[str]) -> None:
        """Interpret a container's entrypoint and command. Record its launch if it runs vLLM's server."""
        self.paste.named += launch.env.items()
        engine = _OTHER_ENGINE.search(launch.image or "")
        if engine and "vllm" not in str(launch.image):
            self.paste.problems.append(f"line {launch.line}: this container runs {engine[0]}, and not vLLM")
            return
        variables = {"HOME": [unresolved()]} | {name: [value] for name, value in launch.env.items()}
        inner = Script(self.paste, variables, list(launch.env), launch, contained=True, depth=self.depth + 1)
        words = [*(entrypoint or ()), *command]
        before = len(self.paste.launches)
        inner.run(words, launch.line)
        if found := self.paste.launches[before:]:
            if entrypoint is not None:
                for each in found:
                    _keep_entrypoint(each, entrypoint, words)
            return
        launch.left_out[:] = [note for note in launch.left_out if not note.startswith("the command `")]
        self._remember_if_idle(launch, words)
        if _seems_to_be_vllm(launch.image, words):
            inner._record_arguments(launch, words, entrypoint)

    def _remember_if_idle(self, launch: PastedLaunch, words: list[str]) -> None:
        """Remember a container whose command `words` only waits, since a later command may be typed into it."""
        if not launch.image:
            return
        # Without a command, only vLLM's own image starts a server.
        waits = PurePosixPath(words[0]).name in _WAITS if words else "vllm-openai" not in launch.image
        if waits:
            launch.interactive &= not words or _is_interactive_shell(words)
            self.paste.idle.append(launch)

    def _record_arguments(self, launch: PastedLaunch, words: list[str], entrypoint: list[str] | None) -> None:
        """Record a container whose command lacks `vllm serve`: its `words` are taken as the model and the flags."""
        has_engine_flag = any(map(ENGINE_FLAG.match, words))
        if not words or (PurePosixPath(words[0]).name in _NOT_SERVING and not has_engine_flag):
            self.paste.problems.append(_no_server_message(launch))
            return
        # What comes before the model is a program that takes vLLM's flags.
        scripts = [at for at, word in enumerate(words[:3]) if word.endswith((".sh", ".py")) or word == "serve"]
        count = scripts[-1] + 1 if scripts else len(entrypoint or ())
        program = [] if words[:count] == ["serve"] else words[:count]
        if program:
            launch.container["entrypoint"] = []
            launch.cautions.append(f"`{' '.join(program)}` is taken to accept the model and flags of `vllm serve`")
        elif words[0] in _NOT_SERVING:
            return
        self._record(program, words[count:], launch.line)


def _seems_to_be_vllm(image: str | None, words: list[str]) -> bool:
    """Return True if a container's image, or the flags in its command, suggest that it is meant to run vLLM."""
    if any(map(ENGINE_FLAG.match, words)):
        return True
    if image is None:
        return any(word.startswith("--model") for word in words)
    return "vllm" in image.lower()


def _set_container_command(launch: PastedLaunch, command: list[str]) -> None:
    """Set the command of a launch in a container. Its venv becomes part of that, and its folder the `working_dir`."""
    if command and launch.venv and "/" not in command[0]:
        command = [f"{launch.venv}/bin/{command[0]}", *command[1:]]
    launch.command = command or None
    launch.container = dict(launch.container)  # other launches may share it
    if launch.folder:
        launch.container["working_dir"] = launch.folder
    launch.venv = None
    launch.folder = None


def _after_prompt(text: str, start: int, end: int) -> int:
    """Return the index at which the line from `start` to `end` goes on after any prompt, such as `user@host:~$`."""
    prompt = _PROMPT.match(text, start, end)
    return prompt.end() if prompt else start


def _guesses_made(line: int, joined: bool, is_comment: bool) -> Iterator[str]:
    """Yield a caution if a launch was joined from lines with no backslash, or was read from a comment."""
    if joined:
        yield "lines with no backslash before them were read as part of the launch"
    if is_comment:
        yield f"line {line} starts with #, which was read as a prompt"


def _is_interactive_shell(command: list[str]) -> bool:
    """Return True if a command starts a shell with no script, so that the user types the next commands into it."""
    return bool(command) and PurePosixPath(command[0]).name in SHELLS and set(command[1:]) <= {"-l", "-i", "--login"}


def _no_server_message(container: PastedLaunch) -> str:
    return f"line {container.line}: the container of {container.image} starts no vLLM server"


def _command_start(command: list[str]) -> str:
    """Return only the first words of a command, since an option of an unknown program may be a password."""
    start = [*command[:1], *takewhile(lambda word: not word.startswith("-"), command[1:3])]
    return " ".join(start if start == command else [*start, "..."])


def _keep_entrypoint(launch: PastedLaunch, entrypoint: list[str], words: list[str]) -> None:
    """Set the container's entrypoint to the part of the pasted one that `server.command` does not cover."""
    if entrypoint and script_at(words, 0) and PurePosixPath(words[0]).name in SHELLS:
        entrypoint = [words[0], "-lc" if re.fullmatch(r"-\w*l\w*|--login", words[1]) else "-c"]
    elif any(server_at(words, at) or script_at(words, at) for at in range(len(entrypoint))):
        entrypoint = []  # server.command has it
    elif (note := f"`{_command_start(entrypoint)}`, which wraps the launch") in launch.left_out:
        launch.left_out.remove(note)
    launch.container = launch.container | {"entrypoint": entrypoint}
