"""What it takes to run a case, for the table of before and after."""

from contextlib import suppress
from pathlib import Path

from harness.base.errors import UntestableError
from harness.commands.reduce.candidate import Candidate
from harness.models import cuts, downloads, hub
from harness.models.configs import Configs, config_path
from harness.models.sources import Source, needed_files, sources
from harness.records.followups import Size
from harness.scenario import gpu_count
from harness.scenario.schema import Server


def size_of(candidate: Candidate, configs: Configs) -> Size:
    """Return the size of a case, apart from the time that it takes to boot."""
    server = candidate.point.server
    layers, experts = cuts.shape_of(configs.of(server)[0] or {})
    each = [_bytes_of(server, source) for source in dict.fromkeys(sources(server))]
    return Size(
        gpus=gpu_count.ranks(server) if gpu_count.uses_gpus(server) else 0,
        ranks=gpu_count.ranks(server),
        download_bytes=None if None in each else sum(filter(None, each)),
        layers=layers,
        experts=experts,
        prompt_tokens=candidate.longest_prompt,
    )


def _bytes_of(server: Server, source: Source) -> int | None:
    """Return the size of the files that a server reads from a source, or None if neither the Hub nor a folder says."""
    with suppress(UntestableError, OSError):
        if source.repo and not hub.is_offline(server) and (listed := downloads.sizes(server, source)):
            return sum(listed.values()) or None  # a mirror of the Hub may give no sizes
        folder: Path = config_path(server, source.name, source.revision).parent
        names = [file.name for file in folder.iterdir() if file.is_file()]
        return sum((folder / name).stat().st_size for name in needed_files(server, source, names))
    return None
