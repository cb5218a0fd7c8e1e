"""Reads launches written in YAML: compose files, Kubernetes manifests and vLLM's own `--config` file."""

import json
import re
from collections.abc import Iterator
from typing import Any

from harness.base.errors import ScenarioError
from harness.scenario.axes import map_text
from harness.scenario.container import Container
from harness.scenario.importer.flags import named_in
from harness.scenario.importer.launch import DOLLAR, PastedLaunch, unresolved
from harness.scenario.importer.script import Script
from harness.scenario.importer.shell import Scanner, UnreadableError, value_of
from harness.scenario.importer.text import Block
from harness.scenario.schema import OWN_KEYS, flag_name
from harness.scenario.values import as_list, as_text, dig
from harness.scenario.yaml_reader import Document, Location, parse_document

_KEY = re.compile(r"""\s*+(?:- +)?["']?[a-z][\w.-]*+["']? ?:(?:\s|$)|\{\s*(?:$|"(?:services|apiVersion)")""")
_ITEM = re.compile(r"""\s*+- +["']?--model\b""")  # a list of arguments that has lost its key
_MANIFEST = re.compile(r"""(?m)^[ \t{-]*+["']?(?:services|containers|command|args|entrypoint)["']? ?:""")
_CONFIG = re.compile(r"""(?m)^[ \t]*+["']?(?:model["']? ?:|(?:max|tensor|gpu|enable|speculative)[-_][\w-]+["']? ?:)""")
_FOLDED = re.compile(r"""([ -]*(?=[\w])|\s*(?=-))(?:[\w-]+:|-) +(?:&\w+ +)?(?:>[-+\d]*\s*(?:#.*)?|"[^"]*|'[^']*)""")
_COMMENT = re.compile(r"""((?:[^'"#]|"[^"]*+"|'[^']*+'|(?<=\S)#)*+)#(.*)""")
# A description of a machine looks like a --config file. Few of vLLM's flags are one word, and none is "x-version".
_NO_FLAG = re.compile(
    r"(?!(?:model|tokenizer|dtype|quantization|revision|seed|runner|convert|task|device|host|port|uds|headless"
    r"|middleware|nnodes|config|grpc|watermark|O)$)[^-.]+|\w+-version"
    r"|(?:num-)?gpus?(?:-(?:type|count|model|name|memory))?"
)
_HANDLED = {"image", "command", "args", "entrypoint", "environment", "env", "deploy", "resources", "securityContext"}


def read(block: Block, script: Script) -> list[str]:
    """Record the launches in a block's YAML. Return the block's lines, with that YAML replaced by empty lines."""
    lines = list(block.lines)
    for start, end in _yaml_regions(lines):
        kept, comments = _take_folded_comments(lines[start:end])
        text, line, before = "\n".join(kept), block.line + start, len(script.paste.launches)
        if _ITEM.match(text):
            text, line = f"args:\n{text}", line - 1
        if not (_MANIFEST.search(text) or _CONFIG.search(text)):
            continue
        script.paste.spend(2 * len(text) + 1000)
        if not re.search(r"(?m)^ ", text):  # among spaces, the width of a tab would be a guess
            text = re.sub(r"(?m)^\t+", lambda tabs: "  " * len(tabs[0]), text)
        try:
            # The scenario reader has its own rule for `$`, so it must not see one.
            document = parse_document(text.replace("$", DOLLAR) + "\n", "", {})
            used = _read_document(document, line, block, script)
        except (ScenarioError, UnreadableError) as error:
            cause = re.fullmatch(r"(?::(\d+): )?(.*)", str(error), re.S)
            assert cause
            if used := bool(re.search(r"(?m)^[ \t]*+(services|containers|args|command): *+([\[>|]|$)", text)):
                script.paste.problems.append(f"line {line + int(cause[1] or 1) - 1}: {cause[2]}")
            elif "vllm serve" not in text:
                script.paste.problems.append(f"line {line}: this is not YAML: {cause[2]}")
        for launch in script.paste.launches[before:]:
            launch.left_out += [
                f"line {block.line + start + index}, {named_in(comment) or 'some text'}: it was read as a comment, "
                "though YAML has none inside a folded text"
                for index, comment in comments.items()
            ]
        if used:
            lines[start:end] = [""] * (end - start)
    return lines


def _take_folded_comments(lines: list[str]) -> tuple[list[str], dict[int, str]]:
    """Remove comments from text that YAML folds into one line, where a comment would hide everything after it.

    Return the remaining lines, and the comments by the index of their line.
    """
    kept: list[str] = []
    comments: dict[int, str] = {}
    margin = None
    for index, line in enumerate(lines):
        if margin is not None and line[: margin + 1].strip():
            margin = None
        if margin is None:
            kept += [""] * (index - len(kept))  # later lines keep their numbers
            margin = len(opener[1]) if (opener := _FOLDED.fullmatch(line)) else None
        elif comment := _COMMENT.fullmatch(line):
            line, comments[index] = comment[1].rstrip(), comment[2]
            if not line:
                continue
        kept.append(line)
    return kept, comments


def _yaml_regions(lines: list[str]) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each run of lines that looks like YAML. Prose or commands may surround it."""
    start, margin = None, 0
    for index, line in enumerate([*lines, "---"]):
        text = line.lstrip()
        indent = len(line) - len(text)
        if start is not None and text and not text.startswith("#"):
            goes_on = indent == margin and (_KEY.match(line) or text.startswith(("- ", "]", "}")))
            if indent <= margin and not goes_on:
                yield start, index
                start = None
        if start is None and (_KEY.match(line) or _ITEM.match(line)):
            start, margin = index, indent


def _read_document(document: Document, line: int, block: Block, script: Script) -> bool:
    """Record the containers, or the --config file, in a YAML document. Return True if it was one of these."""

    def restored(data: Any, fill: bool) -> Any:
        """Put each `$` back into the data. With `fill`, also fill in the variables."""

        def restore(text: str) -> str:
            script.paste.spend(len(text))
            text = text.replace(DOLLAR, "$")
            return Scanner(text, script.variables, script.paste).interpolated() if fill else text

        return map_text(data, restore)

    data = document.data
    services = list(_find_services(data, ()))
    for location, service in services:
        launch = PastedLaunch(line + int(document.place(location)[1:] or 1) - 1)
        if "containers" in location or service.keys() & {"args", "env", "volumeMounts"}:
            script.run_container(launch, *_read_kubernetes(restored(service, block.expands), launch, script))
        else:
            script.run_container(launch, *_read_compose(restored(service, True), launch, script))
    if services or not isinstance(data, dict):
        return bool(services)
    flags = {flag_name(key): value for key, value in restored(data, block.expands).items()}
    if "server" in flags or not any(flag in OWN_KEYS or _CONFIG.match(f"{flag}:") for flag in flags):
        return False
    config = PastedLaunch(line, flags={name: value for name, value in flags.items() if not _NO_FLAG.fullmatch(name)})
    if others := [name for name in flags if name not in config.flags]:
        config.doubtful = True
        config.left_out.append(f"{', '.join(others)} (line {line} on): vLLM has no such flag")
        config.cautions.append(f"the YAML on line {line} may be a description, and not a --config file")
    script.paste.configs.append(config)
    return True


def _find_services(data: Any, location: Location) -> Iterator[tuple[Location, dict[str, Any]]]:
    """Yield each mapping that describes a container, with its location."""
    if isinstance(data, dict) and data.keys() & {"command", "args", "entrypoint", "image"} and "model" not in data:
        yield location, data
    elif isinstance(data, dict | list):
        for key, item in data.items() if isinstance(data, dict) else enumerate(data):
            if not str(key).startswith(("x-", "initContainers")):
                yield from _find_services(item, (*location, key))


def _command_words(value: Any, script: Script) -> list[str]:
    """Return the words of a command that is written as a string or as a list."""
    if isinstance(value, str):
        return Scanner(value, {}, script.paste, literal=True).words()
    return [_to_text(word) for word in as_list(value or [])]


def _to_text(value: Any) -> str:
    """Return a YAML value as text. A mapping or list was JSON without quotes around it, so it becomes JSON again."""
    return json.dumps(value) if isinstance(value, dict | list) else "" if value is None else str(as_text(value))


def _read_compose(service: dict[str, Any], launch: PastedLaunch, script: Script) -> tuple[list[str] | None, list[str]]:
    """Read a compose service into `launch`. Return its entrypoint, if one is set, and its command."""
    launch.image = _to_text(service.get("image")) or None
    environment = service.get("environment") or {}
    if not isinstance(environment, dict):
        parts = (_to_text(item).partition("=") for item in as_list(environment))
        environment = {name: value if equals else None for name, equals, value in parts}
    for name, value in environment.items():
        launch.env[name] = value_of(name, script.variables) if value is None else _to_text(value)
    launch.container = {key: value for key, value in service.items() if key in Container.model_fields.keys() - _HANDLED}
    resources = dig(service, "deploy", "resources")
    devices = service["gpus"] if isinstance(service.get("gpus"), list) else dig(resources, "reservations", "devices")
    for device in as_list(devices or []):
        ids, count = dig(device, "device_ids"), dig(device, "count")
        chosen = "device=" + ",".join(map(_to_text, as_list(ids))) if ids else "all" if count in (None, -1) else count
        launch.container["gpus"] = chosen
    if memory := dig(resources, "limits", "memory"):
        launch.container["mem_limit"] = memory
    others = [key for key in service if key not in _HANDLED and key not in launch.container]
    if dig(resources, "limits", "cpus"):
        others.append("deploy.resources.limits.cpus")
    if service.get("pid") == "host":
        launch.cautions.append("the paste shares the host's processes (pid: host); the scenario does not")
    if others:
        launch.left_out.append(f"the service's {', '.join(others)}: a scenario has no such setting")
    entrypoint = None if service.get("entrypoint") is None else _command_words(service["entrypoint"], script)
    command = service.get("command")
    # What is meant for `bash -c` is a script, though compose would split it.
    whole = isinstance(command, str) and (entrypoint or [""])[-1] in {"-c", "-lc"} and command[:1] not in "\"'"
    return entrypoint, [str(command)] if whole else _command_words(command, script)


def _read_kubernetes(spec: dict[str, Any], launch: PastedLaunch, script: Script) -> tuple[list[str] | None, list[str]]:
    """Read a Kubernetes container into `launch`. Return its `command`, if one is set, and its `args`."""

    def fill(text: str) -> str:
        def value(match: re.Match[str]) -> str:
            found = launch.env.get(match[1], unresolved(match[1]))
            script.paste.spend(len(found))
            return found

        return re.sub(r"(?<!\$)\$\(([A-Z_][A-Z\d_]*)\)", value, text)

    launch.image = _to_text(spec.get("image")) or None
    for item in as_list(spec.get("env") or []):
        name = _to_text(dig(item, "name"))
        if not name or dig(item, "valueFrom"):
            launch.left_out.append(f"the variable {name or 'without a name'}: its value is not in the paste")
        else:
            launch.env[name] = fill(_to_text(item.get("value")))
    for kind in ("requests", "limits"):
        if count := dig(spec, "resources", kind, "nvidia.com/gpu"):
            launch.container["gpus"] = count
    if memory := dig(spec, "resources", "limits", "memory"):
        launch.container["mem_limit"] = memory
    granted = {
        "privileged": dig(spec, "securityContext", "privileged"),
        "cap_add": dig(spec, "securityContext", "capabilities", "add"),
        "user": dig(spec, "securityContext", "runAsUser"),
        "working_dir": spec.get("workingDir"),
    }
    launch.container |= {key: value for key, value in granted.items() if value is not None}
    if others := [key for key in spec if key not in _HANDLED | {"name", "workingDir"}]:
        launch.left_out.append(f"the container's {', '.join(others)}, and the pod's own settings")
    command, args = ([fill(word) for word in _command_words(spec.get(key), script)] for key in ("command", "args"))
    return command or None, args
