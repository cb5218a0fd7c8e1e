"""Turns a server's settings and its image's config into the container to create."""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from docker.types import DeviceRequest, Ulimit

from harness.models import hub
from harness.models.downloads import Downloads
from harness.models.sources import sources
from harness.records.build import Build
from harness.records.launch import Launch
from harness.records.wrappers import DockerRun
from harness.runtime.compile_cache import CompileCache
from harness.runtime.docker import daemon, local_files, network
from harness.runtime.machine.gpus import visible_variables
from harness.runtime.machine.ports import LOOPBACK
from harness.scenario import gpu_count, serve, versions
from harness.scenario.schema import DEFAULT_COMMAND, Server
from harness.scenario.values import as_list

_GRAPHS = PurePosixPath("/var/cache/crashladder")
_KERNELS = PurePosixPath("/var/cache/crashladder-kernels")
# Entrypoints that prepare the container and then run their arguments. The first is NGC's.
_WRAPPERS = {"nvidia_entrypoint.sh", "tini", "dumb-init", "env"}
_GPU_DEVICE = re.compile(r"/dev/nvidia\d|nvidia\.com/gpu")
_CHOOSE_GPUS = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")
# The images of vLLM's own CI raise an error at a GPU sync, which no release does.
_ONLY_FOR_TESTS = ("VLLM_GPU_SYNC_CHECK",)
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
    commit: str | None = None  # of vLLM, from which it was built

    @classmethod
    def of(cls, attrs: dict[str, Any]) -> "ImageConfig":
        """Read the config from the attributes that the Docker SDK gives for an image."""
        config = attrs.get("Config") or {}
        env = dict(item.partition("=")[::2] for item in config.get("Env") or ())
        entrypoint, cmd = (tuple(config.get(key) or ()) for key in ("Entrypoint", "Cmd"))
        digest, commit = daemon.registry_digest(attrs), _commit_in(config.get("Labels") or {}, env)
        return cls(attrs["Id"], entrypoint, cmd, config.get("User") or "", env, digest, commit)

    @property
    def needs_gpu(self) -> bool:
        """Return True for a CUDA image."""
        return "CUDA_VERSION" in self.env or "NVIDIA_REQUIRE_CUDA" in self.env

    @property
    def for_cpu(self) -> bool:
        """Return True if the image says that its vLLM is built for the CPU."""
        return self.env.get("VLLM_TARGET_DEVICE") == "cpu"


@dataclass(frozen=True)
class ContainerSpec:
    """The container for one server: as options for the Docker SDK, and as a launch for a person."""

    server: Server
    image: ImageConfig
    port: int
    has_gpu: bool
    given: tuple[str, ...] | None = None  # the GPUs that were chosen for it
    downloads: Downloads = field(default_factory=Downloads)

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
        launch, docker_run = self._bare_launch()
        return docker_run.inside(launch.command)

    def _bare_launch(self) -> tuple[Launch, DockerRun]:
        """Return the server's own command, and the `docker run` for it without any options."""
        entrypoint, command = self.server.container.entrypoint, self.server.command
        if entrypoint is None:
            entrypoint = self.image.entrypoint if self._image_has_wrapper() else ()
            if command == DEFAULT_COMMAND and serve.is_api_server_module(self.image.entrypoint):
                command = self.image.entrypoint  # an older image, which may have no `vllm serve`
        shell: tuple[str, ...] = ()
        if entrypoint[-2:] == command or serve.is_api_server_module(entrypoint):
            program = entrypoint
        elif entrypoint[-1:] in (("-c",), ("-lc",)):
            shell, program = entrypoint, command
        else:
            program = (*entrypoint, *command)
        # On its own network, the container's other addresses are reached only through the published port.
        host = LOOPBACK if self.on_host_network else "0.0.0.0"
        # A tag may have moved by the time that someone repeats this. Before the image is looked up, it is all there is.
        image = self.image.digest or self.image.id or self.server.image or ""
        return Launch.of(self.server, host, self.port, program), DockerRun(image=image, shell=shell)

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

    def _model_cache_mounts(self) -> list[str]:
        """Return the mounts through which the server finds what was fetched for it."""
        cache = self.hub_cache()[1]
        if not (cache and (mirror := self.downloads.mirror(cache))):
            return [f"{mount}:rw" for mount in self._hub_mounts()]
        # The mirror's links hold the original's path on the host.
        return [f"{mirror}:{mirror}:rw", *([f"{cache}:{cache}:ro"] if os.path.isdir(cache) else [])]  # noqa: PTH112

    def compile_cache(self) -> CompileCache:
        """Return the host's folders for this launch's compiled code."""
        return CompileCache.of(self.server, Build(digest=self.image.id))

    def own_folders(self) -> list[Path]:
        """Return the folders of crashladder's cache that the container writes to."""
        compiled, mirror = self.compile_cache(), self.downloads.mirror(self.hub_cache()[1])
        return [compiled.graphs, compiled.kernels, *([mirror] if mirror else [])]

    def users_folders(self) -> list[Path]:
        """Return the folders of the user's Hugging Face cache that the container writes to."""
        inside, cache = self.hub_cache()
        beside = (
            self.server.container.host_path(str(PurePosixPath(inside).parent / name)) for name in ("modules", "xet")
        )
        return [folder for folder in (None if self.downloads.mirror(cache) else cache, *beside) if folder]

    def volumes(self, added: Sequence[str] = ()) -> list[str]:
        """Return the scenario's volumes, the `added` mounts, and mounts for local files at their host paths.

        Docker refuses two mounts at one path, so the first is kept.
        """
        own = [f"{volume.source}:{volume.target}:{volume.mode}" for volume in self.server.container.volumes]
        local = [f"{path}:{path}:ro" for path in local_files.to_mount(self.server)]
        by_target: dict[PurePosixPath, str] = {}
        for mount in (*own, *added, *local):
            by_target.setdefault(PurePosixPath(mount.split(":")[1]), mount)
        return list(by_target.values())

    def _environment(self) -> dict[str, str]:
        """Return the container's variables."""
        server, (inside, cache) = self.server, self.hub_cache()
        env = network.variables(on_host_network=self.on_host_network) | {"HF_HUB_CACHE": inside}
        env |= self._login_variables()
        env |= serve.environment(server) | self.downloads.variables(server, cache)
        env |= self.compile_cache().variables(server, _GRAPHS, _KERNELS)
        if self.given is None:
            return env
        # The container numbers its GPUs from 0, so the scenario's own choice would be wrong.
        env = {name: value for name, value in env.items() if not (self.given and name in _CHOOSE_GPUS)}
        env["NVIDIA_VISIBLE_DEVICES"] = ",".join(self.given) or "void"  # NVIDIA's runtime would give it every GPU
        return env | (visible_variables(self.given) if self._sees_other_gpus() else {})

    def _unset(self) -> dict[str, None]:
        """Return the image's variables that the container is not to have. Docker unsets a name without a value."""
        return {name: None for name in _ONLY_FOR_TESTS if name in self.image.env and name not in self.server.env}

    def _login_variables(self) -> dict[str, str]:
        """Return the variables that give the container a token for its Hub, or keep the user's login from it."""
        # An image can name a Hub of its own, which counts unless the shell or the scenario names one.
        of_image = {} if "HF_ENDPOINT" in os.environ else self.image.env
        server = self.server
        if "HF_ENDPOINT" in of_image:
            server = server.model_copy(update={"env": {"HF_ENDPOINT": of_image["HF_ENDPOINT"]} | server.env})
        token = hub.token(server)
        return hub.without_login(server) | ({"HF_TOKEN": token} if token else {})

    def _sees_other_gpus(self) -> bool:
        """Return True if the container can open GPUs that it was not given, and CUDA can be told to leave them."""
        container = self.server.container
        # With only some of the host's devices, a GPU's index in the container is not its index on the host.
        by_uuid = not any(name.isdecimal() for name in self.given or ())
        return container.privileged or (by_uuid and any(map(_GPU_DEVICE.match, container.devices)))

    def options(self, words: list[str] | None = None) -> dict[str, Any]:
        """Return the arguments for the SDK's `containers.create`. `words` replace the command."""
        container, compiled = self.server.container, self.compile_cache()
        caches = [f"{compiled.graphs}:{_GRAPHS}:rw", f"{compiled.kernels}:{_KERNELS}:rw", *self._model_cache_mounts()]
        words = words or self.words()
        options: dict[str, Any] = {
            "image": self.image.id,
            "entrypoint": words[:1],
            "command": words[1:],
            "environment": self._environment() | self._unset(),
            "volumes": self.volumes([*caches, *network.mounts()]),
            "network_mode": container.network_mode,
            "ports": None if self.on_host_network else {f"{self.port}/tcp": (LOOPBACK, self.port)},
            "ipc_mode": container.ipc,
            "device_requests": self._gpu_requests(),
            "ulimits": [Ulimit(name=name, **limit.model_dump()) for name, limit in container.ulimits.items()],
            "log_config": {"type": "json-file", "config": {}},  # the engine's default may not be readable
            **{key: getattr(container, key) for key in _PLAIN_KEYS},
            **{key: list(getattr(container, key)) for key in _LIST_KEYS},
            **self._shared_memory(),
        }
        if container.restart:
            policy, _, tries = container.restart.partition(":")
            options["restart_policy"] = {"Name": policy, "MaximumRetryCount": int(tries or 0)}
        return {key: value for key, value in options.items() if value}

    def _gpu_requests(self) -> list[DeviceRequest]:
        """Return the request for the GPUs that were chosen for the container, or else for those that it asks for."""
        if self.given is not None:
            return [DeviceRequest(device_ids=list(self.given), capabilities=[["gpu"]])] if self.given else []
        if not (gpus := self.gpus):
            return []
        if gpus.startswith("device="):
            return [DeviceRequest(device_ids=gpus.removeprefix("device=").split(","), capabilities=[["gpu"]])]
        return [DeviceRequest(count=-1 if gpus == "all" else int(gpus), capabilities=[["gpu"]])]

    def python_options(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Return the options for the same container, to run its Python once in place of the server."""
        python = next((word for word in self.words()[:1] if PurePosixPath(word).name.startswith("python")), "python3")
        words = [*(self.image.entrypoint if self._image_has_wrapper() else ()), python, *arguments]
        return {key: value for key, value in self.options(words).items() if key not in {"ports", "restart_policy"}}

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
        uses_hub = any(source.repo for source in sources(self.server))
        takes_login = uses_hub and hub.uses_own_hub(self.server) and "HF_TOKEN" not in self.server.env
        env = self.server.env | ({"HF_TOKEN": None} if takes_login else {}) | self._unset()
        launch, docker_run = self._bare_launch()
        options = self._run_options(self.volumes(self._hub_mounts() if uses_hub else ()))
        return launch.with_env(env).inside(docker_run.model_copy(update={"options": options}))

    def _run_options(self, volumes: list[str]) -> tuple[tuple[str, ...], ...]:
        """Return the options of `docker run`: each flag, with its value if it takes one."""
        container, gpus = self.server.container, self.gpus
        limits = [f"{name}={limit.soft}:{limit.hard}" for name, limit in container.ulimits.items()]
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
            "-v": volumes,
        }
        return tuple(
            (flag,) if value is True else (flag, str(value))
            for flag, given in flags.items()
            for value in as_list(given or ())
        )


def _commit_in(labels: dict[str, str], env: dict[str, str]) -> str | None:
    """Return the commit of vLLM that an image names. The standard label may be about another project."""
    source = labels.get("org.opencontainers.image.source", "vllm").removesuffix(".git")
    standard = labels.get("org.opencontainers.image.revision") if source.endswith("vllm") else None
    named = (labels.get("ai.vllm.build.commit"), env.get("VLLM_BUILD_COMMIT"), standard)
    return next((each for each in named if each and versions.is_commit(each)), None)


def _host_shm_size() -> int:
    return shutil.disk_usage("/dev/shm").total if Path("/dev/shm").exists() else 16 * 1024**3
