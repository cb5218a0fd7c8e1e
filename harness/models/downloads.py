"""Fetches what a server loads before any boot is timed, and tells the server where to find it."""

from collections.abc import Iterable, Iterator
from concurrent.futures import wait
from pathlib import Path

from harness.base.errors import UntestableError
from harness.base.terms import Say
from harness.models import configs, hub, mirror
from harness.models.sources import Source, has_weights, is_weights, needed_files, sources
from harness.scenario.schema import Server


class Downloads:
    """The models of one run. It remembers which caches needed a mirror, and whether the Hub was out of reach."""

    def __init__(self) -> None:
        self._mirrored_caches: set[Path] = set()
        self.offline = False

    def fetch(self, server: Server, cache: Path | None, say: Say) -> None:
        """Download the models that a server loads from the Hub into `cache`. If `cache` is None, only check access.

        If this user cannot write to `cache`, they go into its mirror, a writable cache that links to its files. If the
        Hub cannot be reached, `offline` is set and the models must be cached already. That does not apply to a server
        with a proxy of its own, which may still reach the Hub. Raise UntestableError if a model cannot be had.
        """
        if server.env.get("VLLM_USE_MODELSCOPE"):  # its models come from ModelScope, and not from the Hub
            return
        # Check access to every model first, so that a gated draft is found before 60 GB of the target are downloaded.
        files_by_source = {source: _files_to_fetch(server, source, say) for source in hub_sources(server)}
        may_go_offline = not hub.is_offline(server) and not _has_own_proxy(server)
        hub_gave_no_listing = None in files_by_source.values()
        self.offline |= may_go_offline and hub_gave_no_listing
        if cache is None:
            return
        # --download-dir names the folder to vLLM itself, so no other folder can stand in for it.
        may_mirror = "download-dir" not in server.args
        for source, files in files_by_source.items():
            assert source.repo
            folder = mirror.writable_cache(cache, source.repo) if may_mirror else cache
            if files is not None:
                _download(server, source, files, folder, say)
            elif may_go_offline:
                _require_cached(server, source, folder)
                say(f"the Hub cannot be reached, so vLLM will load {source.name} from the cache")
        # A cache that cannot be written gives way to its mirror for the rest of the run. Link all its models there.
        if cache in self._mirrored_caches or (may_mirror and not _is_writable(cache, files_by_source)):
            self._mirrored_caches.add(cache)
            mirror.update(cache)

    def mirror(self, cache: Path | None) -> Path | None:
        """Return the mirror that a server must use in place of `cache`, or None."""
        return mirror.mirror_of(cache) if cache and cache in self._mirrored_caches else None

    def variables(self, server: Server, cache: Path | None) -> dict[str, str]:
        """Return the environment variables with which a server finds what was fetched. They override its own."""
        variables = {}
        if folder := self.mirror(cache):
            variables["HF_HUB_CACHE"] = str(folder)
        # Unless it is told that it is offline, vLLM asks the Hub for optional files, and fails if it gets no answer.
        if self.offline and not _has_own_proxy(server):
            variables["HF_HUB_OFFLINE"] = "1"
        return variables


def hub_sources(server: Server) -> Iterator[Source]:
    """Yield what a server loads from the Hub, including the target that a speculators checkpoint names."""
    yield from (source for source in sources(server) if source.repo)
    if (name := configs.verifier(server)) and Source(name).repo:
        yield Source(name)


def sizes(server: Server, source: Source) -> dict[str, int] | None:
    """Return the size of each file that vLLM reads, or None if the Hub cannot be reached. Raise UntestableError."""
    assert source.repo
    listed = hub.listing(server, source.repo, source.revision)
    return None if listed is None else {name: listed[name] for name in needed_files(server, source, listed)}


def _files_to_fetch(server: Server, source: Source, say: Say) -> dict[str, int] | None:
    """Check access to a source, and return the size of each file to fetch. Return None if offline or unreachable."""
    if hub.is_offline(server):
        return None
    say(f"checking access to {source.name}")
    return sizes(server, source)


def _is_writable(cache: Path, wanted: Iterable[Source]) -> bool:
    """Return True if this user can write to a cache, and to the folder of each wanted model in it."""
    # The cache itself counts, since the server may also fetch a model that the launch does not name.
    return mirror.can_write(cache) and all(mirror.can_write(cache, str(source.repo)) for source in wanted)


def _has_own_proxy(server: Server) -> bool:
    """Return True if the scenario gives the server a proxy, through which it may reach a Hub that we cannot."""
    return any(name.lower() in {"https_proxy", "all_proxy"} for name in server.env)


def _require_cached(server: Server, source: Source, cache: Path) -> None:
    """Raise UntestableError unless the cache has the source, with weights if the server loads any."""
    assert source.repo
    snapshot = hub.cached_snapshot(server, source.repo, source.revision, cache)
    if not snapshot or (has_weights(server, source) and not any(is_weights(file.name) for file in snapshot.rglob("*"))):
        raise UntestableError(
            f"the Hub cannot be reached, and {cache} does not have {source.name}",
            cure=f"set HTTPS_PROXY, or run `hf download {source.repo}` on a machine that shares the cache",
        )


def _download(server: Server, source: Source, files: dict[str, int], cache: Path, say: Say) -> None:
    """Download a source's `files` into `cache`, and show the progress meanwhile. Raise UntestableError if that fails.

    `files` has each file's size in bytes. The download runs in a thread, while this one measures what is on disk.
    """
    repo = source.repo
    assert repo

    download = hub.in_background(lambda: hub.download(server, repo, source.revision, list(files), cache))
    blobs = cache / mirror.repo_folder(repo) / "blobs"
    total_bytes = sum(files.values())
    while not wait([download], timeout=0.5).done:
        say(
            f"fetching {source.name}: {min(_bytes_on_disk(blobs), total_bytes) / 1e9:.1f} of {total_bytes / 1e9:.1f} GB"
        )
    if error := download.exception():
        raise UntestableError(f"could not fetch {source.name} into {cache}: {error}")


def _bytes_on_disk(folder: Path) -> int:
    """Return the disk space that the files in a folder take, or 0 if they change while they are counted."""
    try:
        return sum(file.stat().st_blocks * 512 for file in folder.iterdir())
    except OSError:  # a file was renamed as it finished
        return 0
