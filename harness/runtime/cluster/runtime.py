"""Runs one server as a member on each of several nodes, with vLLM's own `--nnodes`.

The head is a server of the wrapped runtime, on this machine. The other members get the same launch, headless.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from harness.base.errors import UntestableError, UsageError
from harness.base.terms import Say
from harness.models import hub
from harness.records.build import Build
from harness.records.deployment import Deployment, Member, name_for_node
from harness.records.launch import HEAD_ADDRESS, NODE_ADDRESS, NODE_INTERFACE, Launch
from harness.records.wrappers import DockerRun
from harness.runtime import deployment, inherited
from harness.runtime.checkup import BuildToCheck, Item
from harness.runtime.cluster import sameness
from harness.runtime.cluster.roster import Candidate, Node
from harness.runtime.cluster.worker import Worker, clear_on, order_for
from harness.runtime.compile_cache import CompileCache
from harness.runtime.deployment import PlannedMember
from harness.runtime.machine import ports
from harness.runtime.process import ProcessRuntime, search_path
from harness.runtime.protocol import Boot, Handle, Instance, LocalRuntime, Runtime
from harness.scenario import gpu_count, serve
from harness.scenario.schema import Server

_INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME")
_SHARED = re.compile(
    r"(?:VLLM|NCCL|GLOO|UCX|OMP|HF|TRITON|FLASHINFER|CUBLAS|CUDA(?!_VISIBLE)|(?:PY)?TORCH[A-Z]*)_\w+"
    r"|LD_LIBRARY_PATH|PYTHONPATH"
)
_NO_RAY = (
    "crashladder cannot start Ray over several nodes. Set args.distributed-executor-backend to mp, which tests another "
    "configuration, or start the server yourself and give --url with --restart-command"
)
_NOT_FOR_WORKERS = ("api-server-count", "api-key")
_COMPILED_VOLUME = "crashladder-compile"  # a Docker volume on each other node
_COMPILED = PurePosixPath("/var/cache/crashladder")  # its place in the container


class ClusterRuntime(Runtime):
    """The `Runtime` for a scenario in which some server has `nodes`. Any other server goes to the wrapped runtime."""

    def __init__(self, head: LocalRuntime, roster: Callable[[], list[Candidate]]) -> None:
        """`roster` is called only once a node is needed, so that a launch can be shown on any machine."""
        super().__init__(head.pins)
        self.head, self.roster = head, roster
        self.name, self.ignored = head.name, head.ignored
        self._nodes: dict[int, Node] = {}  # by rank
        self._images: dict[tuple[int, str | None], tuple[str, str]] = {}  # the id and the user on each node
        self._uncleared: set[tuple[int, str]] = set()  # the rank and the mark of each member that may still run

    @property
    def other_hosts(self) -> tuple[str, ...]:
        """The names and addresses of the nodes, which a report must mask."""
        names = [each.host.name for each in self.roster() if not each.host.is_local]
        with suppress(UntestableError):
            for node in map(self.node, range(len(self.roster()))):
                names += [node.facts.name, node.address]
        return tuple(names)

    def node(self, rank: int) -> Node:
        """Return the node with a rank. Raises UntestableError if it does not answer."""
        if rank not in self._nodes:
            self._nodes[rank] = self.roster()[rank].reach()
        return self._nodes[rank]

    def pin_image(self, image: str, platform: str | None, say: Say, *, refresh: bool, here: bool) -> str | None:
        return self.head.pin_image(image, platform, say, refresh=refresh, here=here)

    def variables_for_ci_image(self) -> dict[str, str]:
        return self.head.variables_for_ci_image()

    def shell_variables(self) -> Mapping[str, str]:
        return self.head.shell_variables()

    def clear_orphans(self) -> list[str]:
        return self.head.clear_orphans()

    def obstacles(self, server: Server) -> list[str]:
        return self.head.obstacles(server)

    def check_machine(self, builds: Sequence[BuildToCheck], *, has_gpus: bool) -> Iterator[Item]:
        return self.head.check_machine(builds, has_gpus=has_gpus)

    def refusal(self, server: Server) -> str | None:
        """Refuse Ray over several nodes, since the members are started with vLLM's own `--nnodes`."""
        needs_ray = server.args.get("distributed-executor-backend") == "ray"
        return _NO_RAY if needs_ray and (server.nodes or 1) > 1 else None

    def check_other_hosts(self, scenario_name: str, servers: Sequence[Server]) -> Iterator[Item]:
        """Check that each node has the build and the weights of each of these servers."""
        what = f"nodes of {scenario_name}"
        try:
            for server in servers:
                for rank in range(1, server.nodes or 1):
                    self.check(server, rank)
        except (UntestableError, UsageError) as error:
            yield Item.of_error(what, error)
        else:
            yield Item("ok", what, "have the build and the files that are here")

    def python(self, server: Server, arguments: Sequence[str], gpus: tuple[str, ...] | None = None) -> str:
        """Run the server's Python on the head."""
        return self.head.python(server, arguments, gpus)

    def prepare(self, server: Server, say: Say) -> None:
        """Prepare the head, and check that each other node answers and has the same build and weights."""
        nodes, ranks = server.nodes or 1, gpu_count.ranks(server)
        if ranks % nodes and "config" not in server.args:
            raise UntestableError(f"the parallel sizes make {ranks} ranks, which {nodes} nodes cannot share evenly")
        for rank in range(1, nodes):  # before the head downloads anything
            self.node(rank)
        self.head.prepare(server, say)
        for rank in range(1, nodes):
            say(f"checking node {rank}")
            self.check(server, rank)

    def check(self, server: Server, rank: int) -> None:
        """Raise UntestableError unless a node has the GPUs, the build and the weights that the head has."""
        head, node = self.node(0), self.node(rank)
        if gpu_count.uses_gpus(server) and not set(head.facts.gpus) <= set(node.facts.gpus):
            has = ", ".join(node.facts.gpus) or "no GPU"
            raise UntestableError(f"{node.host.name} has {has}, and this machine has {head.facts.gpus[0]}")
        if isinstance(self.head, ProcessRuntime):
            sameness.require_same_python(head, node, server, self.head)
        elif (rank, image := server.image or "") not in self._images:
            self._images[rank, image] = sameness.same_image(head, node, self.pins.get(image, image))
        sameness.require_weights(head, node, server, self.head.model_cache(server))

    def describe(self, server: Server) -> Deployment:
        """Return the launch of each member. They have variables in place of addresses."""
        if (server.nodes or 1) == 1:
            return self.head.describe(server)
        places = [f"${{{name}}}" for name in (HEAD_ADDRESS, NODE_ADDRESS, NODE_INTERFACE)]
        own = {rank: node.env for rank, node in self._nodes.items()}
        plan = [_placed(server, rank, places, own.get(rank, {})) for rank in range(server.nodes or 1)]
        members = deployment.described(plan, self.head).members
        return Deployment(members=tuple(self._with_its_image(member, server) for member in members))

    def _with_its_image(self, member: Member, server: Server) -> Member:
        """Name a member's image as its node does. One that is in no registry has another id on each node."""
        wrapper, found = member.launch.wrapper, self._images.get((member.node, server.image or ""))
        if not found or not isinstance(wrapper, DockerRun) or "@" in wrapper.image:
            return member
        launch = member.launch.inside(wrapper.model_copy(update={"image": found[0]}))
        return member.model_copy(update={"launch": launch})

    def start(self, server: Server, boot: Boot) -> Instance:
        """Start a member on each node, once no member of an earlier boot is left."""
        for rank, mark in sorted(self._uncleared):
            self._clear_on(rank, mark)
        if (server.nodes or 1) == 1:
            return self.head.start(server, boot)
        port, nodes = ports.free_port(), [self.node(rank) for rank in range(server.nodes or 1)]
        plan = [
            _placed(server, rank, (nodes[0].address, node.address, node.interface), node.env, port)
            for rank, node in enumerate(nodes)
        ]
        return deployment.start(plan, self.describe(server), boot, self.head, self._start_worker)

    def clear(self, mark: str, handle: Handle) -> bool:
        """Remove what an earlier run's boot has left on any node. Return True if there was anything."""
        found = deployment.clear(self.head, mark, handle)
        self._uncleared |= {(rank, mark) for rank in range(1, len(self.roster()))}
        return any([found, *(self._clear_on(rank, mark) for rank in range(1, len(self.roster())))])

    def _clear_on(self, rank: int, mark: str) -> bool:
        self._uncleared.add((rank, mark))
        found = clear_on(self.roster()[rank].host, mark, in_docker=not isinstance(self.head, ProcessRuntime))
        self._uncleared.remove((rank, mark))
        return found

    def _start_worker(self, member: PlannedMember, boot: Boot) -> Worker:
        """Start a member on another node, and give that node the copies which crashladder has made for it."""
        server, rank = member.server, member.node
        variables = serve.NO_USAGE_STATS | hub.without_login(server)
        if hub.is_offline(server) or self.head.downloads.offline:
            variables["HF_HUB_OFFLINE"] = "1"
        if token := hub.token(server):
            variables["HF_TOKEN"] = token
        if isinstance(self.head, ProcessRuntime):
            there = _as_process(server, self.head, variables)
        else:
            there = _as_container(server, self.head, variables, *self._images[rank, server.image])
        node, models = self.node(rank), self.head.model_cache(server)
        sameness.supply(node, there.paths, [models] if models and str(models) in there.paths else [])
        order = order_for(there.launch, there.variables, boot)
        return Worker(node.host, rank, order, boot.log, partial(self._clear_on, rank, boot.mark))


@dataclass(frozen=True)
class _OnNode:
    """How a member runs on another node."""

    launch: Launch
    variables: dict[str, str]  # crashladder's own, beside those of the launch
    paths: list[str]  # that must exist there


def _as_process(server: Server, head: ProcessRuntime, variables: dict[str, str]) -> _OnNode:
    """Return a member that runs the head's program, with the same caches at the same paths."""
    launch, cache = head.describe(server).front, CompileCache.of(server, head.build(server))
    _, *arguments = head.wrapped(server, launch.command, {name: value or "" for name, value in launch.env.items()})
    caches = cache.variables(server, cache.graphs, cache.kernels) | {"HF_HUB_CACHE": str(head.model_cache(server))}
    return _OnNode(
        launch=Launch(program=(head.program(server), *arguments), env=launch.env),
        variables=_inherited(server) | {"PATH": search_path(server)} | variables | caches,
        paths=[each.source for each in server.container.volumes if sameness.is_made(Path(each.source))],
    )


def _as_container(server: Server, head: LocalRuntime, variables: dict[str, str], image: str, user: str) -> _OnNode:
    """Return a member in a container like the head's. `image` and its `user` are as that node has them."""
    launch, models = head.describe(server).front, head.model_cache(server)
    paths = [mount.partition(":")[0] for mount in launch.wrapper.mounts() if mount.startswith("/")]
    # The node has the weights, and root is to leave no file among them.
    mounts = [_read_only(mount, models) for mount in launch.wrapper.mounts()]
    if not (server.container.user or user):  # only root can write to a new volume
        cache = CompileCache.of(server, Build(digest=image))
        folders = (_COMPILED / each.relative_to(each.parent.parent) for each in (cache.graphs, cache.kernels))
        variables = variables | cache.variables(server, *folders)
        mounts.append(f"{_COMPILED_VOLUME}:{_COMPILED}")
    wrapper = launch.wrapper.with_mounts(mounts).model_copy(update={"image": image})
    return _OnNode(launch.inside(wrapper), variables, paths)


def _inherited(server: Server) -> dict[str, str]:
    """Return those of this process's variables that the head inherits, and in which ranks must not differ."""
    shell = inherited.passed_on()
    return {name: value for name, value in shell.items() if _SHARED.fullmatch(name) and name not in server.env}


def _read_only(mount: str, folder: Path | None) -> str:
    """Return a mount of `docker run`, which is read-only if it is that of this folder."""
    return ":".join([*mount.split(":")[:2], "ro"]) if mount.startswith(f"{folder}:") else mount


def _placed(
    server: Server, rank: int, where: Sequence[str], env: Mapping[str, str], port: int | None = None
) -> PlannedMember:
    """Return the member for one node. `where` has the head's address, and the node's address and interface."""
    head, address, interface = where
    args = {flag: value for flag, value in server.args.items() if not (rank and flag in _NOT_FOR_WORKERS)}
    args |= {"nnodes": server.nodes, "node-rank": rank, "master-addr": head}
    if port:
        args["master-port"] = port
    if rank:
        args["headless"] = True
    variables = server.env | {"VLLM_HOST_IP": address} | dict.fromkeys(_INTERFACES, interface) | dict(env)
    # A restart would bring back one member without the others.
    container = server.container.model_copy(update={"network_mode": "host", "restart": None})
    settings = server.model_copy(update={"args": args, "env": variables, "container": container})
    return PlannedMember(name_for_node(rank), settings, rank)
