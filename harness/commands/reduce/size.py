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
    """Return what it takes to run a case: its GPUs, downloads, layers, experts and longest prompt."""
    server = candidate.point.server
    target_config, _ = configs.of(server)
    layers, experts = cuts.shape_of(target_config or {})
    bytes_by_source = [_bytes_of(server, source) for source in dict.fromkeys(sources(server))]
    return Size(
        gpus=gpu_count.ranks(server) if gpu_count.uses_gpus(server) else 0,
        ranks=gpu_count.ranks(server),
        download_bytes=None if None in bytes_by_source else sum(filter(None, bytes_by_source)),
        layers=layers,
        experts=experts,
        prompt_tokens=candidate.longest_prompt,
    )


def _bytes_of(server: Server, source: Source) -> int | None:
    """Return how many bytes a server reads from one model, tokenizer or adapter, or None if that is not known.

    The Hugging Face Hub is asked first. Otherwise the files in the local folder are measured.
    """
    with suppress(UntestableError, OSError):
        if source.repo and not hub.is_offline(server) and (file_sizes := downloads.sizes(server, source)):
            return sum(file_sizes.values()) or None  # a mirror of the Hub may give no sizes
        folder: Path = config_path(server, source.name, source.revision).parent
        names = [file.name for file in folder.iterdir() if file.is_file()]
        return sum((folder / name).stat().st_size for name in needed_files(server, source, names))
    return None
