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
_COMMIT_DIGITS = 40


@dataclass(frozen=True)
class BuildRange:
    """Every build from a ladder's first rung to its last."""

    names: list[str]
    rungs: Sequence[int]  # the positions of those that the scenario names
    note: str | None = None


class Catalog:
    """Names and orders vLLM's builds. Its subclasses also get them; by itself it suits a runtime that takes none."""

    def __init__(self, mirrors: Mirrors, runtime: Runtime, pins: MutableMapping[str, str]) -> None:
        """`mirrors` says where builds come from. `pins` has the exact image or commit for each name that can move.

        Today's `nightly` is added to `pins` when it is first needed.
        """
        self._mirrors, self._runtime, self._pins = mirrors, runtime, pins
        self._repository = Repository(mirrors)
        self._full_commits: dict[str, str] = {}  # the full hash of each short commit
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
        """Return every release or commit from the first of `rungs` to the last, so that they can be bisected.

        The rungs are the values of `vllm` that a scenario's ladder names. Raises UntestableError.
        """
        if not versions.is_by_commits(rungs):
            releases = self._releases_between(rungs, server)
            return BuildRange(releases, [releases.index(name) for name in rungs])
        return self._commits_between(rungs, server, say)

    def _commits_between(self, rungs: Sequence[str], server: Server, say: Say) -> BuildRange:
        """Return every commit from the oldest rung to the newest, along first parents. Raises UntestableError.

        The rungs are the releases, commits or range that a scenario's ladder names. If the oldest is on another branch,
        the commits start where the branches part, and the result has a note that says so.
        """
        names = versions.revisions(rungs)
        if all(map(versions.is_release, names)):
            names.sort(key=versions.release_order)
        name_of: dict[str, str] = {}  # each rung's name, by its commit
        for name in names:
            revision = self._nightly_commit(self._variant(server)) if name == NIGHTLY else name
            name_of[self._repository.commit(revision, say)] = name
        rung_commits = list(name_of)
        # `first_parents` gives a single commit if the last rung is in the history of the first.
        newest_came_first = len(self._repository.first_parents(rung_commits[0], rung_commits[-1])) == 1
        if newest_came_first:
            rung_commits.reverse()
        oldest, newest = rung_commits[0], rung_commits[-1]
        commits = self._repository.first_parents(oldest, newest)
        if outside := next((commit for commit in rung_commits[1:] if commit not in commits), None):
            raise UntestableError(f"{name_of[outside]} does not lie between {name_of[oldest]} and {name_of[newest]}")
        note = None
        if commits[0] != oldest:
            note = f"{name_of[oldest]} is on another branch, so the ladder starts at {commits[0][:12]}, where they part"
        # The oldest rung counts as position 0, even if it is on another branch and so not among the commits.
        rung_positions = sorted({0, *map(commits.index, rung_commits[1:])})
        return BuildRange(names=commits, rungs=rung_positions, note=note)

    def _releases_between(self, rungs: Sequence[str], server: Server) -> list[str]:
        """Return every release from the first of `rungs` to the last, in order. The rungs are those of a ladder.

        Raises UntestableError if a rung is no known release. `nightly` and release candidates are taken as they are.
        """
        if len(rungs) == 1:
            return list(rungs)
        known = self._known_releases(rungs, server)
        if unknown := [name for name in rungs if name != NIGHTLY and "rc" not in name and name not in known]:
            where = self._mirrors.checkout or self._mirrors.repository
            raise UntestableError(f"{where} has no tag v{unknown[0]}", cure="correct the release, or fetch the tags")
        ordered = sorted({*known, *rungs}, key=versions.release_order)
        return ordered[ordered.index(rungs[0]) : ordered.index(rungs[-1]) + 1]

    def _known_releases(self, rungs: Sequence[str], server: Server) -> Sequence[str]:
        """Return the releases that a ladder with these rungs may use."""
        return self._repository.releases()

    def _variant(self, server: Server) -> str | None:
        return CPU if server.is_for_cpu else self._mirrors.variant

    def _resolve_name(self, name: str, server: Server, say: Say) -> None:
        """If the name of a build is `nightly` or a short commit, find and remember which build it stands for."""
        if name == NIGHTLY:
            self.pin_nightly(server, say)
        elif versions.is_commit(name) and len(name) < _COMMIT_DIGITS:
            self._full_commits[name] = self._repository.commit(name, say)

    def _nightly_key(self, server: Server) -> str:
        """Return the name under which the server's `nightly` is pinned."""
        return " ".join(filter(None, ["vllm", NIGHTLY, self._variant(server)]))

    def _nightly_commit(self, variant: str | None) -> str:
        """Return the commit of the latest nightly wheel of a variant, such as `cpu`, or of the default one for None.

        Raises MissingBuildError if there is none, or if the variant's is at another commit than the default one's.
        """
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
        """Return the commit of a variant's latest nightly wheel, read from its URL, or None if there is none."""
        url = find_wheel(self._mirrors.wheels, NIGHTLY, variant)
        match = re.search(rf"/([0-9a-f]{{{_COMMIT_DIGITS}}})/[^/]+$", url or "")
        return match[1] if match else None


class ImageCatalog(Catalog):
    """Gets each build as one of vLLM's published images."""

    def located(self, server: Server) -> Server:
        """Return the server with the name of an image in place of `vllm`. Nothing is fetched.

        An image from vLLM's CI also gets the variables with which it behaves as a release does.
        """
        if not server.vllm:
            return server
        image = self._mirrors.image(self._full_commits.get(server.vllm, server.vllm), self._variant(server))
        is_ci_image = self._mirrors.commit_images and versions.is_commit(server.vllm)
        env = self._runtime.variables_for_ci_image() | server.env if is_ci_image else server.env
        return server.model_copy(update={"vllm": None, "image": image, "env": env})

    def fetch(self, server: Server, say: Say) -> None:
        if server.vllm:
            self._require_published(server)
            self._resolve_name(server.vllm, server, say)

    def missing_image(self, server: Server) -> str | None:
        return self._mirrors.missing_image(server.vllm, self._variant(server)) if server.vllm else None

    def pin_nightly(self, server: Server, say: Say, *, by_engine: bool = True) -> None:
        """Find the exact image that the `nightly` tag means now, and keep it in the pins, unless it is there already.

        `by_engine` says that only this machine will run it, so the local engine may be asked. Raises UntestableError.
        """
        if (tag := self._nightly_key(server)) in self._pins:
            return
        self._require_published(server)
        if exact := self._runtime.pin_image(tag, server.container.platform, say, refresh=True, here=by_engine):
            self._pins[tag] = exact

    def facts(self, server: Server) -> dict[str, str | None]:
        if not server.vllm:
            return {}
        return {"vllm": server.vllm, "commit": Build.named(self._full_commits.get(server.vllm, server.vllm)).commit}

    def _require_published(self, server: Server) -> None:
        if missing := self.missing_image(server):
            raise UntestableError(missing)

    def _nightly_key(self, server: Server) -> str:
        return self._mirrors.image(NIGHTLY, self._variant(server))


class WheelCatalog(Catalog):
    """Gets each build as a virtual environment in crashladder's cache."""

    def __init__(self, mirrors: Mirrors, runtime: Runtime, pins: MutableMapping[str, str]) -> None:
        super().__init__(mirrors, runtime, pins)
        self._wheel_urls: dict[Venv, str | None] = {}  # the URL of each that was looked up
        self._bases: list[Venv] = []  # commits' builds from their own wheels, from which others may be made

    def located(self, server: Server) -> Server:
        if not server.vllm:
            return server
        return with_host_paths(server).model_copy(update={"vllm": None, "venv": str(self._venv(server).folder)})

    def is_installed(self, server: Server) -> bool:
        return not server.vllm or self._venv(server).is_complete

    def fetch(self, server: Server, say: Say) -> None:
        """Find out exactly which build the server's `vllm` means, and install it. Raises UntestableError."""
        if server.vllm:
            self._resolve_name(server.vllm, server, say)
            hub.require_local(with_host_paths(server))  # before an install, which takes minutes
            self._install(self._venv(server), say)

    def pin_nightly(self, server: Server, say: Say, *, by_engine: bool = True) -> None:
        if (key := self._nightly_key(server)) not in self._pins:
            self._pins[key] = self._nightly_commit(self._variant(server))

    def facts(self, server: Server) -> dict[str, str | None]:
        """Return the fields of an `Environment` that say which build the server's `vllm` was.

        `laid_over` is the other commit from whose wheel it was made, if it was not installed from its own.
        """
        if not server.vllm:
            return {}
        venv = self._venv(server)
        return {"vllm": server.vllm, "commit": venv.build.commit, "laid_over": venv.laid_over}

    def other_differences(self, before: Server, after: Server) -> list[str]:
        """Name each package beside vLLM whose version differs between two servers' builds, as "NAME OLD to NEW".

        The list is empty unless both are installed.
        """
        if not (self.is_installed(before) and self.is_installed(after)):
            return []
        old, new = (self._venv(server).packages() for server in (before, after))
        differing = (name for name in sorted(old | new) if old.get(name) != new.get(name))
        return [f"{name} {old.get(name, 'absent')} to {new.get(name, 'absent')}" for name in differing]

    def _known_releases(self, rungs: Sequence[str], server: Server) -> Sequence[str]:
        """Return the community's CPU builds if they have every rung, and otherwise all of vLLM's releases."""
        if self._variant(server) == CPU and {*rungs} <= {*community.IN_A_ROW}:
            return list(community.IN_A_ROW)
        return self._repository.releases()

    def _venv(self, server: Server) -> Venv:
        """Return the virtual environment for the server's `vllm`, by the full commit if that has been looked up."""
        name = server.vllm or ""
        if name == NIGHTLY:
            name = self._pins.get(self._nightly_key(server), name)
        return self._venv_for(Build.named(self._full_commits.get(name, name)), self._variant(server))

    def _venv_for(self, build: Build, variant: str | None) -> Venv:
        """Return the virtual environment for a build, whether or not it has been installed.

        When builds are compared, one installed half a day before may differ in any other package. It is then replaced
        by one for the day of the comparison, unless it is a release of the community's CPU build.
        """
        venv = Venv(build, variant, index=self._mirrors.packages)
        compared_at = self._compared_at  # None unless builds are being compared
        is_stale = compared_at and not venv.is_community_build and venv.was_made_before(compared_at - _SAME_DAY)
        return replace(venv, day=f"{compared_at:%F}") if is_stale else venv

    def _install(self, venv: Venv, say: Say) -> None:
        """Install a build in the cheapest way that works, unless it is there. Raises MissingBuildError if none does.

        First, try to copy a build that this run uses, and change its Python files. Then try the build's own wheel.
        Last, install an earlier commit's wheel, and change the Python files of a copy of that.
        """
        bases = (base for base in self._bases if base.variant == venv.variant)
        is_installed = venv.is_complete or any(self._derive_from(venv, base, say) for base in bases)
        if not is_installed and not self._install_own_wheel(venv, say):
            base = self._earlier_build_with_wheel(venv)
            if not (base and self._install_own_wheel(base, say) and self._derive_from(venv, base, say)):
                kind = " ".join(filter(None, [venv.variant, "wheel"]))
                raise MissingBuildError(f"vLLM's index has no {kind} of {venv.build.name} for this machine")
        self._note_use(venv)

    def _note_use(self, venv: Venv) -> None:
        """Mark a build as used now. If it is a commit's own wheel, other commits' builds may be made from it."""
        venv.note_use()
        if venv.build.commit and venv not in self._bases and not venv.laid_over:
            self._bases.append(venv)

    def _install_own_wheel(self, venv: Venv, say: Say) -> bool:
        """Install a build from its own wheel, on PyPI or in vLLM's index. Return False if it has none."""
        is_on_pypi = venv.is_community_build or (venv.build.version and not venv.variant)
        needs_no_url = is_on_pypi or venv.is_complete  # for a complete one, `install` below does nothing
        requirement = f"vllm=={venv.build.key}" if needs_no_url else self._wheel_url(venv)
        if requirement:
            venv.install(requirement, say)
            self._note_use(venv)
        return bool(requirement)

    def _wheel_url(self, venv: Venv) -> str | None:
        if venv not in self._wheel_urls:
            self._wheel_urls[venv] = find_wheel(self._mirrors.wheels, venv.build.key, venv.variant)
        return self._wheel_urls[venv]

    def _earlier_build_with_wheel(self, venv: Venv) -> Venv | None:
        """Return the build of the nearest earlier commit that has a wheel, and differs from this one only in Python.

        Return None if there is none among the last few commits, or if this build is no commit that git has here.
        """
        commit = venv.build.commit
        if not (commit and self._repository.has(commit)):
            return None
        for earlier in self._repository.before(commit, _LOOK_BACK):
            if python_only.changed_python(self._repository, earlier, venv.build.key) is None:
                break  # more than Python differs, or too many files do, so look no further back
            if self._wheel_url(base := self._venv_for(Build(commit=earlier), venv.variant)):
                return base
        return None

    def _derive_from(self, venv: Venv, base: Venv, say: Say) -> bool:
        """Make a commit's build by copying the installed build `base`, and changing the Python files that differ.

        Return False if that cannot be done, as when compiled code differs too.
        """
        # git may lack either commit, and Linux may refuse a link to another user's file.
        with suppress(UntestableError, OSError):
            files = python_only.files_to_lay(self._repository, base, venv.build.commit) if venv.build.commit else None
            if files is not None:
                say(f"laying {venv.build.name} over {base.build.name}, from which it differs only in Python")
                venv.lay_over(base, files)
        return venv.is_complete


def catalog_for(runtime: Runtime, mirrors: Mirrors, pins: MutableMapping[str, str]) -> Catalog:
    """Return the catalog that gets builds in the form which a runtime takes: images, or environments from wheels.

    A runtime that ignores `server.vllm` gets the plain catalog, which fetches nothing.
    """
    if runtime.ignores(("server", "vllm")):
        return Catalog(mirrors, runtime, pins)
    return ImageCatalog(mirrors, runtime, pins) if runtime.takes_image else WheelCatalog(mirrors, runtime, pins)
