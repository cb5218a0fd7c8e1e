"""The `container` block, which uses the keys and forms of Docker Compose."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, field_validator, model_validator

from harness.scenario.section import Section
from harness.scenario.values import Switch, Text, Texts, Words, as_list, as_text, parse_count

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


def parse_bytes(value: Any) -> int:
    """Read a size such as 512m or 16g as a number of bytes. The units are powers of 1024."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)i?b?", str(value).lower())
    if not match:
        raise ValueError(f"expected a size such as 512m or 16g, not {value!r}")
    number, unit = match.groups()
    return int(float(number) * _UNITS[unit])


Bytes = Annotated[int, BeforeValidator(parse_bytes)]
Limit = Annotated[int, BeforeValidator(parse_count)]


class Volume(Section):
    """A mount, written as SOURCE:/TARGET[:MODE] or as a mapping."""

    source: Text
    target: Text
    mode: Text = "rw"

    @model_validator(mode="wrap")
    @classmethod
    def _read_either_form(cls, data: Any, validate: Any) -> Any:
        """Read a volume that is written as SOURCE:/TARGET[:MODE], or as compose's mapping."""
        if isinstance(data, str):
            parts = data.split(":")
            if len(parts) not in {2, 3} or not parts[0] or not parts[1].startswith("/"):
                raise ValueError(f"expected SOURCE:/TARGET or SOURCE:/TARGET:ro, not {data!r}")
            data = dict(zip(("source", "target", "mode"), parts, strict=False))
        elif isinstance(data, dict):
            mode = {"mode": "ro"} if data.get("read_only") else {}
            data = {key: value for key, value in data.items() if key not in {"type", "read_only"}} | mode
        return validate(data)

    @property
    def is_path(self) -> bool:
        """Return True if the source is a path on the host, and not a named volume."""
        return "/" in self.source or self.source.startswith((".", "~"))

    @property
    def is_cache(self) -> bool:
        """Return True for a folder that the server fills by itself, and that may therefore start empty."""
        names = f"{PurePosixPath(self.source).name} {self.target}".lower()
        return self.is_path and "cache" in names and "ro" not in self.mode.split(",")

    @property
    def is_missing(self) -> bool:
        """Return True if the server needs what the source holds, and the host has no such path."""
        return self.is_path and not self.is_cache and not os.path.exists(self.source)  # noqa: PTH110


class Ulimit(Section):
    """A resource limit. A single number sets both the soft and the hard limit."""

    soft: Limit
    hard: Limit

    @model_validator(mode="wrap")
    @classmethod
    def _read_single_number(cls, data: Any, validate: Any) -> Any:
        return validate(data if isinstance(data, dict | Ulimit) else {"soft": data, "hard": data})


class Container(Section):
    """The options of the container in which the server runs."""

    gpus: Text | None = None
    """`all`, `none`, a count or `device=0,1`, counted among the GPUs that the run may use."""
    runtime: Text | None = None
    ipc: Text | None = None
    """Even with `host`, the container has its own `/dev/shm`, unless a volume shares the host's."""
    shm_size: Bytes | None = None
    """Unless set, it is as large as the host's."""
    mem_limit: Bytes | None = None
    ulimits: dict[str, Ulimit] = {}
    volumes: Annotated[tuple[Volume, ...], BeforeValidator(as_list)] = ()
    """Each must exist, unless it is writable and has `cache` in its name or target."""
    restart: Text | None = None
    """A restart by this policy still counts as a crash."""
    network_mode: Text | None = None
    entrypoint: Words | None = None
    """Set it if the image's own entrypoint is not recognised."""
    user: Text | None = None
    working_dir: Text | None = None
    platform: Text | None = None
    privileged: Switch = False
    init: Switch = False
    cap_add: Texts = ()
    security_opt: Texts = ()
    devices: Texts = ()
    group_add: Texts = ()

    advice: ClassVar = {
        "environment": "variables go under server.env",
        "image": "the image goes directly under server",
        "command": "the command goes directly under server",
        "ports": "crashladder publishes a free loopback port by itself; remove ports",
        "container_name": "crashladder names each container by itself; remove container_name",
        "deploy": "ask for GPUs with `gpus: all`, a count, or `device=0,1`",
    }

    def volume_for(self, path: str) -> Volume | None:
        """Return the innermost volume that contains a path in the container, or None."""
        holding = [volume for volume in self.volumes if PurePosixPath(path).is_relative_to(volume.target)]
        return max(holding, key=lambda volume: len(volume.target), default=None)

    def host_path(self, path: str) -> Path | None:
        """Return the host's path for a path in the container, or None if it is not mounted from the host."""
        volume = self.volume_for(path)
        if volume is None or not volume.is_path:
            return None
        return Path(volume.source, PurePosixPath(path).relative_to(volume.target))

    @field_validator("gpus", mode="before")
    @classmethod
    def _read_gpus(cls, value: Any) -> Any:
        """Return the `gpus` key as Docker spells it: all, none, a count or device=0,1. Raise ValueError otherwise.

        A list names devices, and `false` or 0 means none.
        """
        if isinstance(value, list):
            value = "device=" + ",".join(map(str, value))
        text = "none" if value is False or value == 0 else as_text(value)
        if text is not None and not re.fullmatch(r"all|none|\d+|device=[\w:/,-]+", str(text)):
            raise ValueError(f"expected all, none, a count or device=0,1, not {value!r}")
        return text

    @field_validator("restart", mode="before")
    @classmethod
    def _read_restart(cls, value: Any) -> Any:
        """Return a restart policy of Docker's as it is, or None for "no". Raise ValueError for an unknown one."""
        if value is None or value is False or value == "no":
            return None
        if not re.fullmatch(r"always|unless-stopped|on-failure(:\d+)?", str(value)):
            raise ValueError(f"expected no, always, unless-stopped or on-failure, not {value!r}")
        return value

    @model_validator(mode="after")
    def _check_reachable(self) -> Self:
        """Refuse a network mode in which this host cannot reach the server."""
        if (self.network_mode or "").split(":")[0] in {"none", "container", "service"}:
            raise ValueError(f"the server cannot be reached with network_mode {self.network_mode}")
        return self
