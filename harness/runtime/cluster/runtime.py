"""Runs one server as a member on each of several nodes, with vLLM's own `--nnodes`.

The head is a server of the wrapped runtime, on this machine. The other members get the same launch, headless.
"""

import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

from harness.base.errors import UntestableError, UsageError
from harness.base.terms import Say
from harness.models import hub
from harness.records.build import Build
from harness.records.launch import HEAD_ADDRESS, NODE_ADDRESS, NODE_INTERFACE, Launch
from harness.runtime import inherited
from harness.runtime.checkup import BuildToCheck, Item
from harness.runtime.cluster import sameness
from harness.runtime.cluster.roster import Candidate, Node
from harness.runtime.cluster.worker import Worker, clear_on, order_for
from harness.runtime.compile_cache import CompileCache
from harness.runtime.machine import ports
from harness.runtime.process import ProcessRuntime, search_path
from harness.runtime.protocol import Boot, Handle, Instance, LocalRuntime, NodeNews, ProcessState, Runtime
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
_KINDS_OF_NEWS = ("memory_guard", "reset", "lost")
_NOT_FOR_WORKERS = ("api-server-count", "api-key")
_COMPILED = "crashladder-compile", PurePosixPath("/var/cache/crashladder")  # a Docker volume on the node, and its place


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

    def describe(self, server: Server) -> Launch:
        """Return the head's launch with those of the others. They have variables in place of addresses."""
        if (server.nodes or 1) == 1:
            return self.head.describe(server)
        where = [f"${{{name}}}" for name in (HEAD_ADDRESS, NODE_ADDRESS, NODE_INTERFACE)]
        own = {rank: node.env for rank, node in self._nodes.items()}
        placed = (_placed(server, rank, where, own.get(rank, {})) for rank in range(server.nodes or 1))
        head, *workers = map(self.head.describe, placed)
        for index, worker in enumerate(workers):
            # An image that is in no registry has only an id, and each node that built it has another.
            if (found := self._images.get((index + 1, server.image or ""))) and "@" not in (worker.image or ""):
                workers[index] = worker.model_copy(update={"image": found[0]})
        return head.model_copy(update={"workers": tuple(workers)})

    def start(self, server: Server, boot: Boot) -> Instance:
        """Start the workers and then the head, once no member of an earlier boot is left."""
        for rank, mark in sorted(self._uncleared):
            self._clear_on(rank, mark)
        if (server.nodes or 1) == 1:
            return self.head.start(server, boot)
        port = ports.free_port()

        def placed(rank: int) -> Server:
            node = self.node(rank)
            return _placed(server, rank, (self.node(0).address, node.address, node.interface), node.env, port)

        with ExitStack() as undo:
            workers = []
            for rank in range(1, server.nodes or 1):
                workers.append(self._start_worker(placed(rank), rank, boot))
                undo.callback(workers[-1].stop)
            head = self.head.start(placed(0), replace(boot, log=boot.log.part("node-0.log")))
            undo.pop_all()
        return Members(head, workers, self.describe(server))

    def clear(self, mark: str, handle: Handle) -> bool:
        """Remove what an earlier run's boot has left on any node. Return True if there was anything."""
        found = self.head.clear(mark, handle)
        self._uncleared |= {(rank, mark) for rank in range(1, len(self.roster()))}
        return any([found, *(self._clear_on(rank, mark) for rank in range(1, len(self.roster())))])

    def _clear_on(self, rank: int, mark: str) -> bool:
        self._uncleared.add((rank, mark))
        found = clear_on(self.roster()[rank].host, mark, in_docker=not isinstance(self.head, ProcessRuntime))
        self._uncleared.remove((rank, mark))
        return found

    def _start_worker(self, server: Server, rank: int, boot: Boot) -> Worker:
        node, launch, variables = self.node(rank), self.head.describe(server), dict(serve.NO_USAGE_STATS)
        variables |= {"HF_HUB_OFFLINE": "1"} if hub.is_offline(server) or self.head.downloads.offline else {}
        variables |= hub.without_login(server)
        variables |= {"HF_TOKEN": token} if (token := hub.token(server)) else {}
        models = self.head.model_cache(server)
        if isinstance(self.head, ProcessRuntime):
            cache = CompileCache.of(server, self.head.build(server))
            variables |= cache.variables(server, cache.graphs, cache.kernels) | {"HF_HUB_CACHE": str(models)}
            variables = _inherited(server) | {"PATH": search_path(server)} | variables
            paths = [each.source for each in server.container.volumes if sameness.is_made(Path(each.source))]
            launch = launch.model_copy(update={"command": (self.head.program(server), *launch.command[1:])})
        else:
            image, user = self._images[rank, server.image]
            paths = [each[1].partition(":")[0] for each in launch.options if each[0] == "-v" and each[1][0] == "/"]
            # It has the weights, and root is to leave no file among them.
            options = [(flag, *(_read_only(word, models) for word in rest)) for flag, *rest in launch.options]
            launch = launch.model_copy(update={"image": image, "options": options})
            if not (server.container.user or user):  # only root can write to a new volume
                cache, (volume, place) = CompileCache.of(server, Build(digest=image)), _COMPILED
                folders = (place / each.relative_to(each.parent.parent) for each in (cache.graphs, cache.kernels))
                variables |= cache.variables(server, *folders)
                launch = launch.model_copy(update={"options": (*launch.options, ("-v", f"{volume}:{place}"))})
        sameness.supply(node, paths, [models] if models and str(models) in paths else [])
        order, log = order_for(launch, variables, boot), boot.log.part(f"node-{rank}.log")
        return Worker(node.host, rank, order, log, partial(self._clear_on, rank, boot.mark))


def _inherited(server: Server) -> dict[str, str]:
    """Return those of this process's variables that the head inherits, and in which ranks must not differ."""
    shell = inherited.passed_on()
    return {name: value for name, value in shell.items() if _SHARED.fullmatch(name) and name not in server.env}


def _read_only(mount: str, folder: Path | None) -> str:
    """Return a mount of `docker run`, which is read-only if it is that of this folder."""
    return ":".join([*mount.split(":")[:2], "ro"]) if mount.startswith(f"{folder}:") else mount


def _placed(server: Server, rank: int, where: Sequence[str], env: Mapping[str, str], port: int | None = None) -> Server:
    """Return the settings of one member. `where` has the head's address, and the node's address and interface."""
    head, address, interface = where
    args = {flag: value for flag, value in server.args.items() if not (rank and flag in _NOT_FOR_WORKERS)}
    args |= {"nnodes": server.nodes, "node-rank": rank, "master-addr": head}
    args |= ({"master-port": port} if port else {}) | ({"headless": True} if rank else {})
    variables = server.env | {"VLLM_HOST_IP": address} | dict.fromkeys(_INTERFACES, interface) | dict(env)
    # A restart would bring back one member without the others.
    container = server.container.model_copy(update={"network_mode": "host", "restart": None})
    return server.model_copy(update={"args": args, "env": variables, "container": container})


class Members(Instance):
    """The `Instance` for one boot over several nodes. It has ended once any member has."""

    def __init__(self, head: Instance, workers: Sequence[Worker], launch: Launch | str) -> None:
        self._head, self._workers, self.launch = head, workers, launch

    @property
    def url(self) -> str:
        return self._head.url

    def handle(self) -> Handle:
        """Return the head's handle. The others are found by the boot's mark."""
        return self._head.handle()

    def is_listening(self) -> bool:
        """Return True once the head listens."""
        return self._head.is_listening()

    def state(self) -> ProcessState:
        """Return the state of the member that has ended. One that a signal ended may have taken the head with it."""
        head, ended = self._head.state(), [state for each in self._workers if not (state := each.state()).running]
        signalled = [state for state in ended if (state.exit_code or 0) < 0]
        return next(iter([*signalled, *(ended if head.running or head.exit_code == 0 else ())]), head)

    def news(self, seconds: float, waiting: Callable[[str], None]) -> NodeNews:
        """Ask each other node what has happened to it."""
        deadline = time.monotonic() + seconds
        found = [each.news(max(deadline - time.monotonic(), 0), waiting) for each in self._workers]
        first = {name: next(filter(None, (getattr(each, name) for each in found)), None) for name in _KINDS_OF_NEWS}
        return NodeNews(**first, xids=tuple(code for each in found for code in each.xids))

    def stacks(self) -> str:
        """Return the head's stacks, and then those of each node that gives any."""
        others = ((rank, each.stacks()) for rank, each in enumerate(self._workers, 1))
        return "\n\n".join([self._head.stacks(), *(f"On node {rank}:\n{text}" for rank, text in others if text)])

    def read_file(self, path: str) -> str:
        """Return the text of a file on the head."""
        return self._head.read_file(path)

    def kill(self) -> None:
        """End every member at once."""
        self._head.kill()
        for each in self._workers:
            each.kill()

    def stop(self) -> None:
        """End and remove every member, even if one of them cannot be reached."""
        with ExitStack() as stops:
            for worker in self._workers:
                worker.kill()
                stops.callback(worker.stop)
            self._head.stop()
