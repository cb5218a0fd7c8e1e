"""Converts the options of `docker run` into a scenario's `container` settings."""

import re
from collections import deque
from pathlib import PurePosixPath

from harness.importer.launch import UNRESOLVED, PastedLaunch, unresolved
from harness.importer.shell import Variables, value_of
from harness.scenario.container import Container

_LONG_NAMES = {"e": "env", "v": "volume", "p": "publish", "u": "user", "w": "workdir", "m": "memory", "h": "hostname"}
_SWITCHES = re.compile(
    r"[ditPq]+|detach|interactive|tty|rm|privileged|init|read-only|publish-all|quiet|replace|no-healthcheck"
    r"|oom-kill-disable|sig-proxy|no-hosts|env-host|rmi|use-api-socket"
)
_SCENARIO_KEYS = {
    "volume": "volumes",
    "device": "devices",
    "memory": "mem_limit",
    "net": "network_mode",
    "network": "network_mode",
    "workdir": "working_dir",
}
_LIST_KEYS = {"volumes", "devices", "cap_add", "security_opt", "group_add"}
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
    """Read the `words` after `docker run` into `launch`: its image, variables, name and container settings.

    Return the entrypoint, or None if none is set, and the command after the image. `variables` are the shell's, from
    which `-e NAME` takes its value.
    """
    options, command = _split(words, launch)
    entrypoint = None
    name_and_port_options = []
    modes = ""  # the letters of -d, -i and -t, as far as they are given
    for name, value in options:
        if name is None:
            launch.left_out.append(f"{value}, among the options of docker run")
        elif name == "entrypoint":
            entrypoint = re.findall(r'"([^"]*)"', value) if value.startswith("[") else value.split()
        elif name == "env":
            variable, equals, text = value.partition("=")
            launch.env[variable] = text if equals else value_of(variable, variables)
        elif name in {"name", "publish"}:
            name_and_port_options.append(f"--{name} {value}")
        elif re.fullmatch(r"[dit]+|detach|interactive", name):
            modes += {"interactive": "i", "detach": "d"}.get(name, name)
        elif not _IGNORED.fullmatch(name):
            _read_option(name, value, launch)
    launch.name = dict(options).get("name", launch.name)
    launch.interactive = "i" in modes and "d" not in modes
    if name_and_port_options:
        launch.left_out.append(f"{', '.join(name_and_port_options)}: crashladder chooses the container's name and port")
    return entrypoint, command


def _split(words: list[str], launch: PastedLaunch) -> tuple[list[tuple[str | None, str]], list[str]]:
    """Return the options before the image, as long names and values, and the command after it. Set `launch.image`.

    A word that stands for options which the paste does not give, such as `$ARGS`, has None for a name.
    """
    options: list[tuple[str | None, str]] = []
    rest = deque(words)
    while rest:
        word = rest.popleft()
        if rest and _stands_for_options(word, following=rest[0]):
            options.append((None, word))
        elif word.startswith("-"):
            options.append(_take_option(word, rest))
        else:
            launch.image = word
            break
    return options, list(rest)


def _stands_for_options(word: str, following: str) -> bool:
    """Return True if a word is a variable or an ellipsis in the place of more options, and so is not the image."""
    if _MORE_OPTIONS.fullmatch(word):
        return True
    is_unknown = word == "..." or UNRESOLVED.fullmatch(word)
    return bool(is_unknown and _DOCKER_ARGUMENT.match(following))


def _take_option(word: str, rest: deque[str]) -> tuple[str, str]:
    """Return the long name and the value of the `docker run` option in `word`. A switch has the value "true".

    If the value is a word of its own, it is removed from `rest`, the words that follow.
    """
    if short := re.fullmatch(r"-[dit]*([evpuwmh])=?(.*)", word, re.S):  # such as -e, -p8000:8000 or -itv
        name, value = short.groups()
        has_value = bool(value)
    else:
        name, _, value = word.lstrip("-").partition("=")
        has_value = "=" in word
    if not has_value:
        value = "true" if _SWITCHES.fullmatch(name) or not rest else rest.popleft()
    return _LONG_NAMES.get(name, name), value


def _read_option(name: str, value: str, launch: PastedLaunch) -> None:
    """Store one option of `docker run` in the launch's container settings, or note that it is left out."""
    key = _SCENARIO_KEYS.get(name, name.replace("-", "_"))
    container = launch.container
    volume = _volume_of_mount(value) if name == "mount" else None
    if volume:
        container.setdefault("volumes", []).append(volume)
    elif name == "device" and value.startswith("nvidia.com/gpu="):
        container["gpus"] = _with_gpu(container.get("gpus"), value.partition("=")[2])
    elif name == "gpus":
        unquoted = re.sub(r"""["'\s]""", "", value)
        # Keep only the count or the devices.
        container[key] = re.sub(r",?\b(capabilities|driver)=.*|^count=", "", unquoted)
    elif name == "env-file":
        launch.cautions.append(f"the variables in {value} were not read; add them, or import `docker inspect NAME`")
    elif name == "ulimit":
        limit, _, bounds = value.partition("=")
        soft, _, hard = bounds.partition(":")
        container.setdefault("ulimits", {})[limit] = {"soft": soft, "hard": hard} if hard else soft
    elif key in _LIST_KEYS:
        container.setdefault(key, []).append(value)
    elif key in Container.model_fields:
        container[key] = value
    else:
        shown = "" if value == "true" else f" {value}"  # a switch has no value to show
        launch.left_out.append(f"docker run --{name}{shown}: a scenario has no such setting")


def _with_gpu(gpus: str | None, added: str) -> str:
    """Return the value of `--gpus` with one more device, or with "all". `gpus` is its value so far, if it has one."""
    if added == "all":
        return added
    return f"device={added}" if gpus is None else f"{gpus},{added}"


def _volume_of_mount(mount: str) -> str | None:
    """Rewrite the value of `--mount` as SOURCE:TARGET[:ro]. Return None if it lacks the source or the target."""
    parts = dict(part.partition("=")[::2] for part in mount.split(","))  # (key, value); a bare key gets ""
    source = parts.get("source") or parts.get("src")
    target = parts.get("target") or parts.get("dst") or parts.get("destination")
    if not (source and target):
        return None
    is_read_only = parts.get("readonly", parts.get("ro")) in {"", "true", "1"}
    return f"{source}:{target}:ro" if is_read_only else f"{source}:{target}"
