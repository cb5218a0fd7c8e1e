"""Gets the vLLM that `server.vllm` names: as an image where the runtime runs images, and else from a wheel."""

import re
from collections.abc import MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from harness.base.errors import MissingBuildError, UntestableError
from harness.base.terms import Say
from harness.builds import community, python_only
from harness.builds.index import find_wheel
from harness.builds.mirrors import CPU, Mirrors
from harness.builds.repository import Repository
from harness.builds.venvs import Venv
from harness.models import hub
from harness.records.build import Build
from harness.records.environment import Environment
from harness.runtime.protocol import Runtime
from harness.scenario import versions
from harness.scenario.local_paths import with_host_paths
from harness.scenario.schema import Server
from harness.scenario.versions import NIGHTLY

_LOOK_BACK = 20  # commits, for a wheel to lay one without a wheel over. Wheels lag the main branch by 5 to 10
_SAME_DAY = timedelta(hours=12)
_FULL = 40  # digits of a commit


@dataclass(frozen=True)
class BuildRange:
    """Every build from a ladder's first rung to its last."""

    names: list[str]
    rungs: Sequence[int]  # the positions of those that the scenario names
    note: str | None = None


class Catalog:
    """Names and orders vLLM's builds. Its subclasses also get them; by itself it suits a runtime that takes none."""

    def __init__(self, mirrors: Mirrors, runtime: Runtime, pins: MutableMapping[str, str]) -> None:
        """`pins` has what each name that moves stands for. `nightly` is added to it when it is first needed."""
        self._mirrors, self._runtime, self._pins = mirrors, runtime, pins
        self._repository = Repository(mirrors)
        self._commits: dict[str, str] = {}  # all the digits of each short one
        self._compared_at: datetime | None = None

    def compare_as_of(self, moment: datetime) -> None:
        """Install again any build that is much older than this, since builds of two days may differ in any package."""
        self._compared_at = moment

    def located(self, server: Server) -> Server:
        """Return the server with an image or an environment in place of `vllm`. Nothing is fetched."""
        return server

    def is_installed(self, server: Server) -> bool:
        """Return False if the server's vLLM is a wheel that a run has yet to install."""
        return True

    def fetch(self, server: Server, say: Say) -> None:
        """Decide which build the server's `vllm` means, and install it if it is a wheel. Raises UntestableError."""

    def missing_image(self, server: Server) -> str | None:
        """Say so if the server needs an image that vLLM does not publish."""
        return None

    def pin_nightly(self, server: Server, say: Say, *, by_engine: bool = True) -> None:
        """Find today's `nightly`, unless it is pinned already. Raises UntestableError."""

    def keep_nightly(self, server: Server, ran: Environment) -> None:
        """Pin `nightly` to what an earlier boot of the same run had."""
        if exact := ran.digest or ran.commit:
            self._pins.setdefault(self._nightly_key(server), exact)

    def facts(self, server: Server) -> dict[str, str | None]:
        """Return the fields of an `Environment` that say which build the server's `vllm` was."""
        return {}

    def other_differences(self, before: Server, after: Server) -> list[str]:
        """Name the packages beside vLLM that differ between two installed builds."""
        return []

    def described(self, name: str) -> Build:
        """Return the build for a value of a ladder, with its subject if it is a commit."""
        build = Build.named(name)
        return build.model_copy(update={"subject": self._repository.subject(name)}) if build.commit else build

    def between(self, rungs: Sequence[str], server: Server, say: Say) -> BuildRange:
        """Return every release or commit from a ladder's first rung to its last. Raises UntestableError."""
        if not versions.is_by_commits(rungs):
            releases = self._releases(rungs, server)
            return BuildRange(releases, [releases.index(name) for name in rungs])
        return self._commits_between(rungs, server, say)

    def _commits_between(self, rungs: Sequence[str], server: Server, say: Say) -> BuildRange:
        """Return every commit from the oldest rung to the newest, along first parents. Raises UntestableError."""
        names = versions.revisions(rungs)
        if all(map(versions.is_release, names)):
            names.sort(key=versions.release_order)
        exact = (self._nightly_commit(self._variant(server)) if name == NIGHTLY else name for name in names)
        named = {self._repository.commit(each, say): name for each, name in zip(exact, names, strict=True)}
        ends = list(named)
        if len(self._repository.first_parents(ends[0], ends[-1])) == 1:  # the newer one came first
            ends.reverse()
        commits = self._repository.first_parents(ends[0], ends[-1])
        if outside := next((end for end in ends[1:] if end not in commits), None):
            raise UntestableError(f"{named[outside]} does not lie between {named[ends[0]]} and {named[ends[-1]]}")
        branched = f"{named[ends[0]]} is on another branch, so the ladder starts at {commits[0][:12]}, where they part"
        return BuildRange(
            commits, sorted({0, *map(commits.index, ends[1:])}), branched if commits[0] != ends[0] else None
        )

    def _releases(self, rungs: Sequence[str], server: Server) -> list[str]:
        if len(rungs) == 1:
            return list(rungs)
        known = self._known_releases(rungs, server)
        if lacking := [name for name in rungs if name != NIGHTLY and "rc" not in name and name not in known]:
            where = self._mirrors.checkout or self._mirrors.repository
            raise UntestableError(f"{where} has no tag v{lacking[0]}", cure="correct the release, or fetch the tags")
        ordered = sorted({*known, *rungs}, key=versions.release_order)
        return ordered[ordered.index(rungs[0]) : ordered.index(rungs[-1]) + 1]

    def _known_releases(self, rungs: Sequence[str], server: Server) -> Sequence[str]:
        """Return the releases that a ladder with these rungs may use."""
        return self._repository.releases()

    def _variant(self, server: Server) -> str | None:
        return CPU if server.is_for_cpu else self._mirrors.variant

    def _make_exact(self, name: str, server: Server, say: Say) -> None:
        """Find what `nightly` or a short commit stands for."""
        if name == NIGHTLY:
            self.pin_nightly(server, say)
        elif versions.is_commit(name) and len(name) < _FULL:
            self._commits[name] = self._repository.commit(name, say)

    def _nightly_key(self, server: Server) -> str:
        """Return the name under which the server's `nightly` is pinned."""
        return " ".join(filter(None, ["vllm", NIGHTLY, self._variant(server)]))

    def _nightly_commit(self, variant: str | None) -> str:
        """Return the commit of the latest wheel. Raises MissingBuildError if its variant has been left behind."""
        if not (commit := self._listed_as_nightly(variant)):
            raise MissingBuildError(f"{self._mirrors.wheels} has no nightly wheel of a commit for this machine")
        # The index keeps the last wheel of a variant that is no longer built.
        if variant and (latest := self._listed_as_nightly(None)) not in {None, commit}:
            raise MissingBuildError(
                f"the {variant} variant of nightly has stayed at {commit[:12]}, and nightly is at {str(latest)[:12]}",
                cure=f"choose a variant that vLLM still builds, or test that old commit with vllm: {commit[:12]}",
            )
        return commit

    def _listed_as_nightly(self, variant: str | None) -> str | None:
        """Return the commit in whose folder the index's latest wheel lies."""
        url = find_wheel(self._mirrors.wheels, NIGHTLY, variant)
        match = re.search(rf"/([0-9a-f]{{{_FULL}}})/[^/]+$", url or "")
        return match[1] if match else None


class ImageCatalog(Catalog):
    """Gets each build as one of vLLM's published images."""

    def located(self, server: Server) -> Server:
        if not server.vllm:
            return server
        image = self._mirrors.image(self._commits.get(server.vllm, server.vllm), self._variant(server))
        is_of_ci = self._mirrors.commit_images and versions.is_commit(server.vllm)
        env = self._runtime.variables_for_ci_image() | server.env if is_of_ci else server.env
        return server.model_copy(update={"vllm": None, "image": image, "env": env})

    def fetch(self, server: Server, say: Say) -> None:
        if server.vllm:
            self._require_published(server)
            self._make_exact(server.vllm, server, say)

    def missing_image(self, server: Server) -> str | None:
        return self._mirrors.missing_image(server.vllm, self._variant(server)) if server.vllm else None

    def pin_nightly(self, server: Server, say: Say, *, by_engine: bool = True) -> None:
        if (tag := self._nightly_key(server)) in self._pins:
            return
        self._require_published(server)
        if exact := self._runtime.pin_image(tag, server.container.platform, say, refresh=True, here=by_engine):
            self._pins[tag] = exact

    def facts(self, server: Server) -> dict[str, str | None]:
        if not server.vllm:
            return {}
        return {"vllm": server.vllm, "commit": Build.named(self._commits.get(server.vllm, server.vllm)).commit}

    def _require_published(self, server: Server) -> None:
        if missing := self.missing_image(server):
            raise UntestableError(missing)

    def _nightly_key(self, server: Server) -> str:
        return self._mirrors.image(NIGHTLY, self._variant(server))


class WheelCatalog(Catalog):
    """Gets each build as a virtual environment in crashladder's cache."""

    def __init__(self, mirrors: Mirrors, runtime: Runtime, pins: MutableMapping[str, str]) -> None:
        super().__init__(mirrors, runtime, pins)
        self._wheels: dict[Venv, str | None] = {}  # the URL of each that was looked up
        self._used: list[Venv] = []

    def located(self, server: Server) -> Server:
        if not server.vllm:
            return server
        return with_host_paths(server).model_copy(update={"vllm": None, "venv": str(self._venv(server).folder)})

    def is_installed(self, server: Server) -> bool:
        return not server.vllm or self._venv(server).is_complete

    def fetch(self, server: Server, say: Say) -> None:
        if server.vllm:
            self._make_exact(server.vllm, server, say)
            hub.require_local(with_host_paths(server))  # before an install, which takes minutes
            self._install(self._venv(server), say)

    def pin_nightly(self, server: Server, say: Say, *, by_engine: bool = True) -> None:
        if (key := self._nightly_key(server)) not in self._pins:
            self._pins[key] = self._nightly_commit(self._variant(server))

    def facts(self, server: Server) -> dict[str, str | None]:
        if not server.vllm:
            return {}
        venv = self._venv(server)
        return {"vllm": server.vllm, "commit": venv.build.commit, "laid_over": venv.laid_over}

    def other_differences(self, before: Server, after: Server) -> list[str]:
        if not (self.is_installed(before) and self.is_installed(after)):
            return []
        old, new = (self._venv(server).packages() for server in (before, after))
        differing = (name for name in sorted(old | new) if old.get(name) != new.get(name))
        return [f"{name} {old.get(name, 'absent')} to {new.get(name, 'absent')}" for name in differing]

    def _known_releases(self, rungs: Sequence[str], server: Server) -> Sequence[str]:
        """Return the community's CPU builds if they have every rung, and otherwise all of vLLM's releases."""
        if self._variant(server) == CPU and {*rungs} <= {*community.RELEASES}:
            return list(community.RELEASES)
        return self._repository.releases()

    def _venv(self, server: Server) -> Venv:
        name = server.vllm or ""
        if name == NIGHTLY:
            name = self._pins.get(self._nightly_key(server), name)
        return self._place_of(Build.named(self._commits.get(name, name)), self._variant(server))

    def _place_of(self, build: Build, variant: str | None) -> Venv:
        venv, now = Venv(build, variant, self._mirrors.packages), self._compared_at
        is_stale = now and not venv.is_community_build and venv.was_made_before(now - _SAME_DAY)
        return replace(venv, day=f"{now:%F}") if is_stale else venv

    def _install(self, venv: Venv, say: Say) -> None:
        """Make a build in the cheapest way: from one that is in use, from its own wheel, or from an earlier wheel."""
        bases = (base for base in self._used if base.variant == venv.variant)
        if not (venv.is_complete or any(self._lay(venv, base, say) for base in bases) or self._from_wheel(venv, say)):
            base = self._earlier_wheel(venv)
            if not (base and self._from_wheel(base, say) and self._lay(venv, base, say)):
                kind = " ".join(filter(None, [venv.variant, "wheel"]))
                raise MissingBuildError(f"vLLM's index has no {kind} of {venv.build.name} for this machine")
        self._use(venv)

    def _use(self, venv: Venv) -> None:
        venv.note_use()
        if venv.build.commit and venv not in self._used and not venv.laid_over:
            self._used.append(venv)

    def _from_wheel(self, venv: Venv, say: Say) -> bool:
        """Install a build from its own wheel. Return False if it has none."""
        is_on_pypi = venv.is_community_build or (venv.build.version and not venv.variant)
        if requirement := f"vllm=={venv.build.key}" if is_on_pypi or venv.is_complete else self._wheel(venv):
            venv.install(requirement, say)
            self._use(venv)
        return bool(requirement)

    def _wheel(self, venv: Venv) -> str | None:
        if venv not in self._wheels:
            self._wheels[venv] = find_wheel(self._mirrors.wheels, venv.build.key, venv.variant)
        return self._wheels[venv]

    def _earlier_wheel(self, venv: Venv) -> Venv | None:
        """Return the nearest build before a commit that has a wheel, if only Python files have changed since."""
        commit = venv.build.commit
        for earlier in self._repository.before(commit, _LOOK_BACK) if commit and self._repository.has(commit) else ():
            if python_only.changed_python(self._repository, earlier, venv.build.key) is None:
                break
            if self._wheel(base := self._place_of(Build(commit=earlier), venv.variant)):
                return base
        return None

    def _lay(self, venv: Venv, base: Venv, say: Say) -> bool:
        """Make a commit's build from another's. Return False if it needs a wheel."""
        # git may lack either commit, and Linux may refuse a link to another user's file.
        with suppress(UntestableError, OSError):
            files = python_only.files_to_lay(self._repository, base, venv.build.commit) if venv.build.commit else None
            if files is not None:
                say(f"laying {venv.build.name} over {base.build.name}, from which it differs only in Python")
                venv.lay_over(base, files)
        return venv.is_complete


def catalog_for(runtime: Runtime, mirrors: Mirrors, pins: MutableMapping[str, str]) -> Catalog:
    """Return the catalog that gets builds in the form which a runtime takes."""
    if runtime.ignores(("server", "vllm")):
        return Catalog(mirrors, runtime, pins)
    return ImageCatalog(mirrors, runtime, pins) if runtime.takes_image else WheelCatalog(mirrors, runtime, pins)
