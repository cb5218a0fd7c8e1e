"""Turns a server's settings and its image's config into the container to create."""

import os
import shlex
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from docker.types import DeviceRequest, Ulimit

from harness.models import hub
from harness.runtime.builds import compile_cache
from harness.runtime.launch import Launch
from harness.runtime.node.ports import LOOPBACK
from harness.scenario import gpu_count, serve
from harness.scenario.schema import DEFAULT_COMMAND, Server
from harness.scenario.values import as_list

_COMPILE_CACHE = PurePosixPath("/var/cache/crashladder")
# Entrypoints that prepare the container and then run their arguments. The first is NGC's.
_WRAPPERS = {"nvidia_entrypoint.sh", "tini", "dumb-init", "env"}
_PASSED_ON = ("HF_ENDPOINT", "HF_HUB_OFFLINE")
_CHOOSE_GPUS = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")
_PLAIN_KEYS = ("runtime", "mem_limit", "user", "working_dir", "privileged", "init")
_LIST_KEYS = ("cap_add", "security_opt", "devices", "group_add")


@dataclass(frozen=True)
class ImageConfig:
    """What an image says about how to run it."""

    id: str = ""
    entrypoint: tuple[str, ...] = DEFAULT_COMMAND
    cmd: tuple[str, ...] = ()
    user: str = ""
    env: dict[str, str] = field(default_factory=dict)
    digest: str | None = None  # its digest in the registry that it came from

    @classmethod
    def of(cls, attrs: dict[str, Any]) -> "ImageConfig":
        """Read the config from the attributes that the Docker SDK gives for an image."""
        config = attrs.get("Config") or {}
        env = dict(item.partition("=")[::2] for item in config.get("Env") or ())
        entrypoint, cmd = (tuple(config.get(key) or ()) for key in ("Entrypoint", "Cmd"))
        digest = next(iter(attrs.get("RepoDigests") or ()), None)
        return cls(attrs["Id"], entrypoint, cmd, config.get("User") or "", env, digest)

    @property
    def needs_gpu(self) -> bool:
        """Return True for a CUDA image."""
        return "CUDA_VERSION" in self.env or "NVIDIA_REQUIRE_CUDA" in self.env


@dataclass(frozen=True)
class ContainerSpec:
    """The container for one server: as options for the Docker SDK, and as a launch for a person."""

    server: Server
    image: ImageConfig
    port: int
    has_gpu: bool
    given: tuple[str, ...] | None = None  # the GPUs that were chosen for it

    @property
    def on_host_network(self) -> bool:
        """Return True if the container shares the host's network."""
        return self.server.container.network_mode == "host"

    @property
    def gpus(self) -> str | None:
        """Return the value for `--gpus`: the scenario's, or else all if the host has GPUs and vLLM uses them."""
        container = self.server.container
        if container.gpus:
            return None if container.gpus == "none" else container.gpus
        uses_gpus = self.has_gpu and not self.for_cpu and gpu_count.uses_gpus(self.server)
        return "all" if uses_gpus and not container.runtime else None

    @property
    def for_cpu(self) -> bool:
        """Return True if this vLLM is built for the CPU."""
        return (self.image.env | self.server.env).get("VLLM_TARGET_DEVICE") == "cpu"

    def words(self) -> list[str]:
        """Return the whole command, entrypoint included."""
        entrypoint, command = self.server.container.entrypoint, self.server.command
        if entrypoint is None:
            entrypoint = self.image.entrypoint if self._image_has_wrapper() else ()
            if command == DEFAULT_COMMAND and serve.is_api_server_module(self.image.entrypoint):
                command = self.image.entrypoint  # an older image, which may have no `vllm serve`
        # On its own network, the container's other addresses are reached only through the published port.
        host = LOOPBACK if self.on_host_network else "0.0.0.0"
        if entrypoint[-2:] == command or serve.is_api_server_module(entrypoint):
            entrypoint, command = (), entrypoint
        words = serve.command_line(self.server, host, self.port, command)
        return [*entrypoint, *([f"exec {shlex.join(words)}"] if entrypoint[-1:] in (("-c",), ("-lc",)) else words)]

    def _image_has_wrapper(self) -> bool:
        """Return True if the image's entrypoint prepares the container and then runs its arguments."""
        entrypoint, cmd = self.image.entrypoint, self.image.cmd
        if not entrypoint or any("vllm" in PurePosixPath(word).name for word in entrypoint):
            return False
        runs_its_cmd = bool(cmd) and PurePosixPath(cmd[0]).name in {"vllm", "bash", "sh", "python", "python3"}
        return runs_its_cmd or any(PurePosixPath(word).name in _WRAPPERS for word in entrypoint)

    def hub_cache(self) -> tuple[str, Path | None]:
        """Return the model cache's path in the container, and the host's folder that is mounted there."""
        container = self.server.container
        root = (container.user or self.image.user).partition(":")[0] in {"", "0", "root"}
        inside = hub.own_cache(self.server) or f"{'/root' if root else '/home/vllm'}/.cache/huggingface/hub"
        return inside, container.host_path(inside) if container.volume_for(inside) else hub.default_cache()

    def _hub_mounts(self) -> list[str]:
        """Return the mount of the host's model cache, unless a volume of the scenario covers that path."""
        inside, outside = self.hub_cache()
        return [] if self.server.container.volume_for(inside) else [f"{outside}:{inside}"]

    def compile_cache(self) -> Path:
        """Return the host's folder for this launch's compiled code."""
        return compile_cache.cache_folder(self.server, self.image.id)

    def volumes(self) -> list[str]:
        """Return the scenario's volumes, and mounts for its local models and files at their host paths."""
        mounts = [f"{v.source}:{v.target}:{v.mode}" for v in self.server.container.volumes]
        return mounts + [f"{path}:{path}:ro" for path in dict.fromkeys(self._local_paths())]

    def _local_paths(self) -> Iterator[Path]:
        """Yield the models and files on this host that the launch names and no volume covers."""
        models = [model for model, _ in hub.models(self.server)]
        files = [word for word in (*self.server.command[1:], *serve.flags(self.server)) if _is_file(word)]
        for text in (*models, *files):
            if text.startswith("/") and not self.server.container.volume_for(text) and Path(text).exists():
                # The files of a snapshot in the Hub's cache are links into the folder two above it.
                path = Path(text)
                yield path.parent.parent if path.parent.name == "snapshots" else path

    def options(self) -> dict[str, Any]:
        """Return the arguments for the SDK's `containers.create`."""
        server, container = self.server, self.server.container
        caches = [f"{self.compile_cache()}:{_COMPILE_CACHE}", *self._hub_mounts()]
        env = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        env |= {"HF_HUB_CACHE": self.hub_cache()[0]} | ({"HF_TOKEN": token} if (token := hub.token(server)) else {})
        env |= serve.environment(server) | compile_cache.cache_variables(server, self.compile_cache(), _COMPILE_CACHE)
        words = self.words()
        options: dict[str, Any] = {
            "image": self.image.id,
            "entrypoint": words[:1],
            "command": words[1:],
            "environment": env,
            "volumes": [*self.volumes(), *(f"{mount}:rw" for mount in caches)],
            "network_mode": container.network_mode,
            "ports": None if self.on_host_network else {f"{self.port}/tcp": (LOOPBACK, self.port)},
            "ipc_mode": container.ipc,
            "ulimits": [Ulimit(name=name, **limit.model_dump()) for name, limit in container.ulimits.items()],
            "log_config": {"type": "json-file", "config": {}},  # the engine's default may not be readable
            **{key: getattr(container, key) for key in _PLAIN_KEYS},
            **{key: list(getattr(container, key)) for key in _LIST_KEYS},
            **self._shared_memory(),
        }
        if container.restart:
            policy, _, tries = container.restart.partition(":")
            options["restart_policy"] = {"Name": policy, "MaximumRetryCount": int(tries or 0)}
        if self.given == ():
            env["NVIDIA_VISIBLE_DEVICES"] = "void"  # otherwise NVIDIA's default runtime gives it every GPU
        elif self.given:
            # The container sees only these GPUs, numbered from 0, so variables that choose GPUs would be wrong.
            options["environment"] = {name: value for name, value in env.items() if name not in _CHOOSE_GPUS}
            options["device_requests"] = [DeviceRequest(device_ids=list(self.given), capabilities=[["gpu"]])]
        elif gpus := self.gpus:
            ids = gpus.removeprefix("device=").split(",") if gpus.startswith("device=") else []
            count = 0 if ids else -1 if gpus == "all" else int(gpus)
            options["device_requests"] = [DeviceRequest(count=count, device_ids=ids, capabilities=[["gpu"]])]
        return {key: value for key, value in options.items() if value}

    def python_options(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Return the options for the same container, to run its Python once in place of the server."""
        python = next((word for word in self.words()[:1] if PurePosixPath(word).name.startswith("python")), "python3")
        words = [*(self.image.entrypoint if self._image_has_wrapper() else ()), python, *arguments]
        options = {key: value for key, value in self.options().items() if key not in {"ports", "restart_policy"}}
        return options | {"entrypoint": words[:1], "command": words[1:]}

    def _shared_memory(self) -> dict[str, Any]:
        """Return the options that give the container a large enough /dev/shm."""
        container = self.server.container
        if container.volume_for("/dev/shm"):
            return {}
        if container.ipc == "host":
            # A /dev/shm of its own, as large as the host's, goes with the container. In the host's, a killed
            # vLLM would leave segments that only root can remove.
            return {"tmpfs": {"/dev/shm": f"rw,exec,nosuid,nodev,mode=1777,size={_host_shm_size()}"}}
        return {"shm_size": container.shm_size or _host_shm_size()}

    def launch(self) -> Launch:
        """Return the launch for a person to repeat, without crashladder's own caches and labels."""
        container, gpus = self.server.container, self.gpus
        limits = [f"{name}={limit.soft}:{limit.hard}" for name, limit in container.ulimits.items()]
        uses_hub = any(hub.is_hub_name(model) for model, _ in hub.models(self.server))
        flags: dict[str, Any] = {
            "--gpus": f'"{gpus}"' if gpus and "," in gpus else gpus,
            "--ipc": container.ipc,
            "--shm-size": self._shared_memory().get("shm_size"),
            "--network": container.network_mode,
            "-p": None if self.on_host_network else f"{LOOPBACK}:{self.port}:{self.port}",
            "--restart": container.restart,
            "--ulimit": limits,
            "--runtime": container.runtime,
            "--memory": container.mem_limit,
            "--user": container.user,
            "--workdir": container.working_dir,
            "--platform": container.platform,
            "--privileged": container.privileged,
            "--init": container.init,
            "--cap-add": container.cap_add,
            "--security-opt": container.security_opt,
            "--device": container.devices,
            "--group-add": container.group_add,
            "-v": [*self.volumes(), *(self._hub_mounts() if uses_hub else ())],
        }
        options = [
            (flag,) if value is True else (flag, str(value))
            for flag, given in flags.items()
            for value in as_list(given or ())
        ]
        env: dict[str, str | None] = {"HF_TOKEN": None} if uses_hub and "HF_TOKEN" not in self.server.env else {}
        where = {"port": str(self.port), "image": self.server.image or ""}
        return Launch(command=tuple(self.words()), env=self.server.env | env, options=tuple(options), **where)


def _is_file(word: str) -> bool:
    """Return True if a word of the command names a file on this host that should be mounted."""
    system = word.startswith(("/usr/", "/bin/", "/dev/", "/proc/"))  # the image has its own
    return not system and os.path.isfile(word)  # noqa: PTH113 (no error on long text)


def _host_shm_size() -> int:
    return shutil.disk_usage("/dev/shm").total if Path("/dev/shm").exists() else 16 * 1024**3
