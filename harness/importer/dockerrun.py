"""Converts the options of `docker run` into a scenario's `container` settings."""

import re
from pathlib import PurePosixPath

from harness.importer.launch import UNRESOLVED, PastedLaunch, unresolved
from harness.importer.shell import Variables, value_of
from harness.scenario.container import Container

_SHORT = {"e": "env", "v": "volume", "p": "publish", "u": "user", "w": "workdir", "m": "memory", "h": "hostname"}
_SWITCHES = re.compile(
    r"[ditPq]+|detach|interactive|tty|rm|privileged|init|read-only|publish-all|quiet|replace|no-healthcheck"
    r"|oom-kill-disable|sig-proxy|no-hosts|env-host|rmi|use-api-socket"
)
_KEYS = {
    "volume": "volumes",
    "device": "devices",
    "memory": "mem_limit",
    "net": "network_mode",
    "network": "network_mode",
    "workdir": "working_dir",
}
_LISTS = {"volumes", "devices", "cap_add", "security_opt", "group_add"}
_DOCKER_ARGUMENT = re.compile(r"-[evpd]$|-it|--(?:gpus|ipc|name|rm|env|shm-size|net|volume|runtime)|\S*vllm\S*:")
_MORE_OPTIONS = re.compile(unresolved(r"\w*(?:ARGS|OPTS|OPTIONS|FLAGS|MOUNTS|VOLUMES)"), re.I)
_IGNORED = re.compile(r"[ditPq]+|tty|rm|publish-all|replace")


def options_start(words: list[str], at: int) -> int | None:
    """Return the index of the first option if `docker run`, or an equivalent, begins at `at`, or else None."""
    if PurePosixPath(words[at]).name not in {"docker", "podman", "nerdctl", "nvidia-docker"}:
        return None
    verb = at + 2 if words[at + 1 : at + 2] == ["container"] else at + 1
    return verb + 1 if words[verb : verb + 1] in (["run"], ["create"]) else None


def read(words: list[str], launch: PastedLaunch, variables: Variables) -> tuple[list[str] | None, list[str]]:
    """Read the options and the image into `launch`. Return the entrypoint, if one is set, and the command."""
    rest, entrypoint, ours, modes = words[::-1], None, [], ""
    while rest:
        word = rest.pop()
        # A variable or an ellipsis is the image only if none of Docker's own arguments follows it.
        is_more = (word == "..." or UNRESOLVED.fullmatch(word)) and rest and _DOCKER_ARGUMENT.match(rest[-1])
        if is_more or (rest and _MORE_OPTIONS.fullmatch(word)):
            launch.left_out.append(f"{word}, among the options of docker run")
            continue
        if not word.startswith("-"):
            launch.image = word
            break
        name, equals, value = word.lstrip("-").partition("=")
        if short := re.fullmatch(r"-[dit]*([evpuwmh])=?(.*)", word, re.S):
            name, equals, value = short[1], short[2], short[2]
        if not equals:
            value = "true" if _SWITCHES.fullmatch(name) or not rest else rest.pop()
        name = _SHORT.get(name, name)
        if name == "entrypoint":
            entrypoint = re.findall(r'"([^"]*)"', value) if value.startswith("[") else value.split()
        elif name == "env":
            variable, equals, text = value.partition("=")
            launch.env[variable] = text if equals else value_of(variable, variables)
        elif name in {"name", "publish"}:
            ours.append(f"--{name} {value}")
            launch.name = value if name == "name" else launch.name
        elif re.fullmatch(r"[dit]+|detach|interactive", name):
            modes += {"interactive": "i", "detach": "d"}.get(name, name)
        elif not _IGNORED.fullmatch(name):
            _read_option(name, value, launch)
    launch.interactive = "i" in modes and "d" not in modes
    if ours:
        launch.left_out.append(f"{', '.join(ours)}: crashladder chooses the container's name and port")
    return entrypoint, rest[::-1]


def _read_option(name: str, value: str, launch: PastedLaunch) -> None:
    """Store one option in the launch's container settings, or note that it is left out."""
    key, container = _KEYS.get(name, name.replace("-", "_")), launch.container
    if name == "mount":
        parts = dict(part.partition("=")[::2] for part in value.split(","))
        source = parts.get("source") or parts.get("src")
        target = parts.get("target") or parts.get("dst") or parts.get("destination")
        read_only = parts.get("readonly", parts.get("ro")) in {"", "true", "1"}
        if source and target:
            key, value = "volumes", f"{source}:{target}:ro" if read_only else f"{source}:{target}"
    if name == "device" and value.startswith("nvidia.com/gpu="):
        chosen = value.partition("=")[2]
        earlier = f"{container['gpus']}," if "gpus" in container else "device="
        container["gpus"] = chosen if chosen == "all" else earlier + chosen
    elif name == "gpus":
        container[key] = re.sub(r",?\b(capabilities|driver)=.*|^count=", "", re.sub(r"""["'\s]""", "", value))
    elif name == "env-file":
        launch.cautions.append(f"the variables in {value} were not read; add them, or import `docker inspect NAME`")
    elif name == "ulimit":
        limit, _, both = value.partition("=")
        soft, _, hard = both.partition(":")
        container.setdefault("ulimits", {})[limit] = {"soft": soft, "hard": hard} if hard else soft
    elif key in _LISTS:
        container.setdefault(key, []).append(value)
    elif key in Container.model_fields:
        container[key] = value
    else:
        shown = "" if value == "true" else f" {value}"
        launch.left_out.append(f"docker run --{name}{shown}: a scenario has no such setting")
