"""Turns a server with a patch or changed model configs into a plain one that points at altered copies."""

from pathlib import Path

from harness.base.errors import UntestableError
from harness.models import hub
from harness.models.overlay import changed_copy
from harness.runtime.builds import patches
from harness.runtime.protocol import Runtime
from harness.scenario.container import Volume
from harness.scenario.schema import Server


class Alterations:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._patched: dict[str, tuple[Path, str]] = {}

    def of(self, server: Server) -> Server:
        """Its models must have been fetched. Raises UntestableError."""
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
            raise UntestableError("the server's Python would not load the patched vLLM; is it run from its checkout?")
        self._patched[key] = folder, search_path
        return altered


def _mounting(server: Server, *folders: Path) -> Server:
    """In a container, at the paths that they have on the host."""
    there = {volume.target for volume in server.container.volumes}
    added = [Volume(source=str(each), target=str(each), mode="ro") for each in folders if str(each) not in there]
    container = server.container.model_copy(update={"volumes": (*server.container.volumes, *added)})
    return server.model_copy(update={"container": container})
