"""Reads what `docker inspect` says of a container as the parts of a `docker run`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from harness.base.redact import secrets_inside

Option = tuple[str, ...]  # a flag of `docker run`, with its value if it takes one

# The option for each key, and the values that Docker fills in by itself.
_HOST_CONFIG_OPTIONS: dict[str, tuple[str, tuple[object, ...]]] = {
    "IpcMode": ("--ipc", ("private", "shareable")),
    "PidMode": ("--pid", ()),
    "ShmSize": ("--shm-size", (64 * 2**20,)),
    "Runtime": ("--runtime", ("runc", "crun", "oci")),
    "Memory": ("--memory", ()),
    "CpusetCpus": ("--cpuset-cpus", ()),
    "Privileged": ("--privileged", ()),
    "ReadonlyRootfs": ("--read-only", ()),
    "Init": ("--init", ()),
    "CapAdd": ("--cap-add", ()),
    "SecurityOpt": ("--security-opt", ("label=disable",)),  # which comes with --privileged and --ipc host
    "GroupAdd": ("--group-add", ()),
}
_CONFIG_OPTIONS: dict[str, tuple[str, tuple[object, ...]]] = {"User": ("--user", ()), "WorkingDir": ("--workdir", ())}


@dataclass(frozen=True)
class Inspected:
    """One container."""

    image: str
    options: tuple[Option, ...]
    env: dict[str, str]  # with those of its image
    entrypoint: tuple[str, ...]
    command: tuple[str, ...]

    @classmethod
    def of(cls, container: Mapping[str, Any]) -> "Inspected":
        """Read one container from the JSON of `docker inspect`, with its settings as options of `docker run`."""
        config = container["Config"]
        host = container.get("HostConfig") or {}
        options = (
            *_gpus(host),
            *_simple_options(host, _HOST_CONFIG_OPTIONS),
            *_simple_options(config, _CONFIG_OPTIONS),
            *_structured_options(host),
            *_mounts(container),
        )
        env = dict(each.split("=", 1) for each in config.get("Env") or () if "=" in each)
        entrypoint, command = (tuple(map(str, config.get(key) or ())) for key in ("Entrypoint", "Cmd"))
        return cls(image=str(config["Image"]), options=options, env=env, entrypoint=entrypoint, command=command)

    def named_values(self) -> Iterator[tuple[str, str]]:
        """Yield a (name, value) pair for each variable and flag of the container, so that secrets can be masked.

        That includes the values inside a shell script or a URL. A flag's values are the words after it, up to the next
        flag or the end of that shell command.
        """
        words = [*self.entrypoint, *self.command]
        yield from self.env.items()
        for text in (*self.env.values(), *words):
            yield from secrets_inside(text)
        flag = ""
        for word in _with_scripts_split(words):
            if word.startswith("-"):
                flag = word
            elif flag:  # one such as --api-key takes several values
                yield flag, word.strip("'\"")
            if word in {"&&", ";", "|"} or "=" in flag:  # the command ends, or --flag=value has had its value
                flag = ""

    @property
    def port(self) -> str:
        """The port on which its server listens."""
        flag = re.search(r"--port[= ]+(\d+)", " ".join([*self.entrypoint, *self.command]))
        return flag[1] if flag else "8000"


def _with_scripts_split(words: list[str]) -> Iterator[str]:
    """Yield the words of a command. One that is a whole script with flags, as after `bash -c`, is split up."""
    for word in words:
        yield from word.split() if " --" in word else [word]


def _simple_options(
    section: Mapping[str, Any], table: Mapping[str, tuple[str, tuple[object, ...]]]
) -> Iterator[Option]:
    """Yield the `docker run` options for one section of `docker inspect`, leaving out empty and default values.

    `table` maps each key of the section to its flag and its default values. A list gives one option for each item, and
    True gives a flag without a value.
    """
    for key, (flag, defaults) in table.items():
        values = section[key] if isinstance(section.get(key), list) else [section.get(key)]
        for value in (each for each in values if each and each not in defaults):
            yield (flag,) if value is True else (flag, str(value))


def _gpus(host: Mapping[str, Any]) -> Iterator[Option]:
    """Yield the `--gpus` and `--device` options that stand for the GPUs in an inspected container's HostConfig."""
    for request in host.get("DeviceRequests") or ():
        ids = request.get("DeviceIDs") or ()
        count = request.get("Count")
        if request.get("Driver") == "cdi":  # devices that are given by name, such as nvidia.com/gpu=0
            yield from (("--device", each) for each in ids)
        elif ids:
            # Docker reads this value as CSV, so several ids need quotes around them.
            yield "--gpus", f'"device={",".join(ids)}"' if len(ids) > 1 else f"device={ids[0]}"
        else:
            yield "--gpus", str(count) if count and count > 0 else "all"


def _structured_options(host: Mapping[str, Any]) -> Iterator[Option]:
    """Yield the `docker run` options for a HostConfig's network, restart policy, CPUs, ulimits, devices and tmpfs.

    Only the network `host` is kept, since any other exists only on the machine that was inspected.
    """
    if host.get("NetworkMode") == "host":
        yield "--network", "host"
    policy = (host.get("RestartPolicy") or {}).get("Name")
    if policy and policy != "no":
        yield "--restart", policy
    if host.get("NanoCpus"):
        yield "--cpus", f"{host['NanoCpus'] / 1e9:g}"
    yield from (("--ulimit", "{Name}={Soft}:{Hard}".format(**each)) for each in host.get("Ulimits") or ())
    yield from (("--device", each["PathOnHost"]) for each in host.get("Devices") or ())
    yield from (("--tmpfs", f"{path}:{how}".rstrip(":")) for path, how in (host.get("Tmpfs") or {}).items())


def _mounts(container: Mapping[str, Any]) -> Iterator[Option]:
    """Yield a `-v` option for each mount of an inspected container, except the volumes of its image."""
    for mount in sorted(container.get("Mounts") or (), key=lambda each: str(each["Destination"])):
        source = mount.get("Name") or mount.get("Source")
        if source and not re.fullmatch(r"[0-9a-f]{64}", source):  # a volume that the image declares has 64 hex digits
            yield "-v", f"{source}:{mount['Destination']}" + ("" if mount.get("RW") else ":ro")
