"""Gets a server ready to boot: fetches what it needs, and makes the patched vLLM and the changed model configs."""

from contextlib import suppress
from pathlib import Path

from harness.base.errors import MissingBuildError, OutOfReachError, UntestableError
from harness.base.terms import Say
from harness.builds import installed, patches
from harness.builds.catalog import Catalog
from harness.models import hub
from harness.models.overlay import changed_copy
from harness.models.sources import sources
from harness.runtime.protocol import Runtime
from harness.runtime.trial_start import try_start
from harness.scenario import gpu_count
from harness.scenario.container import Volume
from harness.scenario.schema import Server


class Preparer:
    def __init__(self, runtime: Runtime, catalog: Catalog, say: Say) -> None:
        self._runtime, self._catalog, self._say = runtime, catalog, say
        self._obstacles: dict[str, str | None] = {}
        self._absent: set[str | None] = set()
        self._fetched: set[str] = set()
        self._installed: dict[str, str] = {}
        self._defects: dict[str, str | None] = {}  # of each environment that has been tried
        self._versions: dict[str, str | None] = {}  # that each has reported
        self._patched: dict[str, tuple[Path, str]] = {}

    def obstacle(self, server: Server) -> str | None:
        """Check and fetch what a server needs, once. Return why it cannot boot, or None if it can.

        Raises OutOfReachError if no other build could be fetched either.
        """
        needs = _build(server) + repr((server.container, server.target_config, server.draft_config))
        needs += repr((server.args.get("load-format"), hub.own_cache(server)))
        needs += repr((server.nodes, gpu_count.ranks(server))) if server.nodes else ""
        if needs not in self._obstacles:
            try:
                self._catalog.fetch(server, self._say)
                self._runtime.prepare(self._catalog.located(server), self._say)
                self.prepared(server)
                self._obstacles[needs] = None
                self._fetched.add(_build(server))
            except OutOfReachError:
                raise
            except UntestableError as error:
                self._obstacles[needs] = str(error)
                self._absent |= {server.vllm} if isinstance(error, MissingBuildError) else set()
        return self._obstacles[needs] or self._defects.get(_environment(server))

    def note_served(self, server: Server, version: str | None) -> None:
        """Note that a server came up, which shows that its environment works."""
        self._defects[_environment(server)], self._versions[_environment(server)] = None, version

    def version(self, server: Server) -> str | None:
        """Return the version that a server's environment has reported, or None if it has not served yet."""
        return self._versions.get(_environment(server))

    def defect(self, server: Server, gpus: tuple[str, ...] | None) -> str | None:
        """Try a server's environment once, unless it has served. Return why it is broken, or None if it is not."""
        if (key := _environment(server)) not in self._defects:
            self._defects[key] = None
            self._say("trying the install")
            with suppress(UntestableError):  # behind a wrapper, its Python is not known
                if found := try_start(self._runtime.python, self.prepared(server), gpus).defect:
                    self._defects[key] = f"the install or the host is broken, since {found}; run `crashladder doctor`"
        return self._defects[key]

    def is_absent(self, server: Server) -> bool:
        """Return True if the server's obstacle is that its vLLM has no wheel."""
        return server.vllm in self._absent

    def is_ready(self, server: Server) -> bool:
        """Return True if a server can boot. An image or a model that was not needed so far is not fetched."""
        return _build(server) in self._fetched and self.obstacle(server) is None

    def installed(self, server: Server) -> str:
        """Return the digest of the files that a server runs from, as they were before its build's first boot."""
        key = repr((server.vllm, server.venv, server.command, server.env.get("PYTHONPATH"), server.container.volumes))
        if key not in self._installed:
            self._installed[key] = installed.digest(self._catalog.located(server), self._runtime)
        return self._installed[key]

    def prepared(self, server: Server) -> Server:
        """Return the server pointed at its build, its patched vLLM and its changed models. Call `obstacle` first."""
        server = self._catalog.located(server)
        if self._runtime.ignores(("server", "patch")):
            return server
        (target, revision), *drafts = hub.models(server)
        if server.target_config:
            copy, shared = changed_copy(server, target, revision, server.target_config)
            args = {flag: value for flag, value in server.args.items() if flag != "revision"}
            server = _mounting(server, copy, *shared).model_copy(update={"model": str(copy), "args": args})
        if server.draft_config and drafts:
            copy, shared = changed_copy(server, *drafts[0], server.draft_config)
            draft = {key: value for key, value in (server.draft or {}).items() if key != "revision"}
            server = _mounting(server, copy, *shared).model_copy(update={"speculative": draft | {"model": str(copy)}})
        return self._with_patch(server) if server.patch else server

    def _with_patch(self, server: Server) -> Server:
        key = repr((server.patch, server.image, server.venv, server.command, server.env.get("PYTHONPATH")))
        folder, search_path = self._patched.get(key) or patches.patched(server, self._runtime)
        altered = _mounting(server, folder).model_copy(update={"env": server.env | {"PYTHONPATH": search_path}})
        if key not in self._patched and patches.look(altered, self._runtime)["root"] != str(folder):
            raise UntestableError(
                "the server's Python would not load the patched vLLM", cure="is it run from its checkout?"
            )
        self._patched[key] = folder, search_path
        return altered


def _environment(server: Server) -> str:
    """Return a key for the files that a server runs from, and the variables that may decide whether they load."""
    return repr((server.vllm, server.image, server.venv, server.command, server.patch, server.container, server.env))


def _build(server: Server) -> str:
    """Return a key for what may take long to fetch or to make."""
    return repr(
        (server.vllm, server.image, server.venv, server.command, server.patch, *hub.models(server), sources(server))
    )


def _mounting(server: Server, *folders: Path) -> Server:
    """Return the server with these folders mounted, read-only, at the paths that they have on the host."""
    there = {volume.target for volume in server.container.volumes}
    added = [Volume(source=str(each), target=str(each), mode="ro") for each in folders if str(each) not in there]
    container = server.container.model_copy(update={"volumes": (*server.container.volumes, *added)})
    return server.model_copy(update={"container": container})
