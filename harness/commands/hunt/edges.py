"""The edges of a server: the lengths and the batches at which vLLM takes another path through its code."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from harness.commands.hunt.options import Settings
from harness.models.capacity import capacity_of
from harness.models.configs import Configs
from harness.scenario.schema import Server

SHORT_OUTPUT = 4  # tokens. The first comes from the prefill, so fewer would hardly decode
_LONG_OUTPUT = 64  # long enough for the requests of a batch to overlap
_ACROSS = 8  # tokens that are decoded on each side of a limit
_ASSUMED_LENGTH, _ASSUMED_BLOCK = 2048, 16  # for a server that does not say
_BATCHES = (2, 3, 4, 5, 6, 7, 8, 9, 17, 33)  # CUDA graphs are captured for 1, 2, 4 and then each multiple of 8
_LARGEST_BATCH = 257


@dataclass(frozen=True)
class Limits:
    """What a live server has resolved. A size that is not known is None."""

    served: int
    k: int = 0
    block: int = _ASSUMED_BLOCK
    draft: int | None = None  # positions
    target: int | None = None
    budget: int | None = None  # tokens in one step
    largest_graph: int | None = None
    pool: int | None = None  # tokens in the KV cache
    most_running: int | None = None

    @classmethod
    def of(cls, server: Server, configs: Configs, resolved: Mapping[str, Any]) -> "Limits":
        """Work out the limits from a server's settings, its models' configs, and what it said as it came up."""
        known = configs.limits(server)
        sizes = capacity_of(server, known, resolved)
        return cls(
            served=sizes.max_model_len or _ASSUMED_LENGTH,
            k=resolved.get("num_speculative_tokens") or known.k,
            block=sizes.block_size or _ASSUMED_BLOCK,
            draft=known.draft.length if known.draft else None,
            target=known.target.length if known.target else None,
            budget=sizes.token_budget,
            largest_graph=sizes.largest_graph,
            pool=(sizes.blocks - 1) * sizes.block_size if sizes.blocks and sizes.block_size else None,
            most_running=sizes.max_requests,
        )


@dataclass(frozen=True)
class Edge:
    """The shape of some traffic, without its options. A `prompt` of None is any short one."""

    prompt: int | None
    output: int
    more: tuple[tuple[str, Any], ...] = ()  # other settings, such as the concurrency

    @property
    def name(self) -> str:
        """The settings as `key=value`, by which goals and reports know this edge."""
        settings = {"prompt_tokens": self.prompt, "max_tokens": self.output, **dict(self.more)}
        # A client can hang up after 0 tokens. Elsewhere 0 means that the setting plays no part.
        shown = {key: value for key, value in settings.items() if value or key == "hang_up_after"}
        return " ".join(f"{key}={value}" for key, value in shown.items())

    @property
    def settings(self) -> Settings:
        return dict(self.more)


def edges(limits: Limits, *, generates: bool) -> Iterator[Edge]:
    """Yield a server's edges. A server that `generates` nothing makes embeddings. Some may not fit its length."""
    for prompt in _prompts(limits):
        yield Edge(prompt, max(min(SHORT_OUTPUT, limits.served - prompt), 1) if generates else 0)
    output = _LONG_OUTPUT if generates else 0
    for size in _batch_sizes(limits):
        yield Edge(None, output, (("concurrency", size),))
    yield from _cache_hits(limits, SHORT_OUTPUT if generates else 0)
    if generates:
        yield from _outputs(limits)
        yield from _hang_ups(limits)
        yield from _preemption(limits)


def _lengths(limits: Limits) -> list[int]:
    """Return each limit on a request's length, and the first multiples of those that repeat."""
    step = limits.k + 1 if limits.k else None
    repeating = (size * times for size in (limits.block, limits.budget, step) if size for times in (1, 2, 3))
    single = (limits.served, limits.draft, limits.target, limits.largest_graph, limits.pool)
    return sorted({size for size in (*repeating, *single) if size and size <= limits.served})


def _prompts(limits: Limits) -> list[int]:
    """Return the lengths on each limit and either side of it, and those from which a draft reads up to it."""
    found = {1, 2} | {length + offset for length in _lengths(limits) for offset in (-1, 0, 1)}
    if limits.k:
        for end in filter(None, (limits.served, limits.draft)):
            found |= {end - limits.k - offset for offset in (SHORT_OUTPUT, 1, 0)}
        if limits.budget:
            found |= {limits.budget + limits.k + 1, limits.budget - limits.k}
    return sorted(length for length in found if length > 0)


def _outputs(limits: Limits) -> Iterator[Edge]:
    """Yield one token of output, a long output, and outputs that decode across each limit or up to the last."""
    yield from (Edge(None, output) for output in (1, _LONG_OUTPUT))
    for length in _lengths(limits):
        if (prompt := length - _ACROSS - limits.k) > 0:
            yield Edge(prompt, min(2 * _ACROSS + limits.k, limits.served - prompt))


def _batch_sizes(limits: Limits) -> list[int]:
    """Return the numbers of requests at once: between the captured sizes, past the largest, and past the most."""
    sizes, largest = set(_BATCHES), _LARGEST_BATCH
    if most := limits.most_running:
        sizes |= {most, most + 1}
        largest = min(most + 1, _LARGEST_BATCH)
    if limits.largest_graph:
        sizes.add(limits.largest_graph // (limits.k + 1) + 1)
    return sorted(size for size in sizes if 1 < size <= largest)


def _cache_hits(limits: Limits, output: int) -> Iterator[Edge]:
    """Yield a prompt that is sent twice, and prompts that share their start, each around whole blocks."""
    for offset in (-1, 0, 1):
        shared = 2 * limits.block + offset
        yield Edge(shared, output, (("requests", 2), ("repeat_prompt", True)))
        yield Edge(shared + limits.block // 2, output, (("requests", 4), ("concurrency", 2), ("shared_prefix", shared)))
    if limits.budget:
        yield Edge(limits.budget + limits.block, output, (("requests", 2), ("repeat_prompt", True)))


def _hang_ups(limits: Limits) -> Iterator[Edge]:
    """Yield clients that leave before their first token and while decoding, alone and in a batch."""
    output = min(4 * _LONG_OUTPUT, limits.served // 2)
    for after, concurrency in ((0, 1), (2, 1), (2, 3)):
        yield Edge(None, output, (("hang_up_after", after), ("stream", True), ("concurrency", concurrency)))


def _preemption(limits: Limits) -> Iterator[Edge]:
    """Yield requests whose prompts fit in the KV cache together, and whose outputs do not."""
    if not limits.pool or limits.served <= limits.block:
        return
    count = max(limits.pool // (limits.served - limits.block) + 1, 2)
    tokens_each = limits.pool // count // limits.block * limits.block  # in whole blocks
    can_all_run = count <= min(limits.most_running or _LARGEST_BATCH, _LARGEST_BATCH)
    if can_all_run and tokens_each > 2 * _ACROSS:
        yield Edge(tokens_each - _ACROSS, limits.block + 2 * _ACROSS, (("concurrency", count),))
