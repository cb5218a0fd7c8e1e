"""The sizes of a server's batch and KV cache, and the sums that compare a workload with them.

Nothing has to fail at these sizes. But beyond each one vLLM takes another path through its code, so bugs often start
there. The arithmetic follows vLLM's scheduler.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import ceil
from typing import Any

from harness.models.configs import ServerLimits
from harness.models.rules import Rule, Sum, Terms
from harness.releases.facts import Behaviour
from harness.scenario.schema import Point, Server
from harness.scenario.values import dig
from harness.scenario.workload import Request, leaves

_WITHOUT_KV_CACHE = {None, "ngram", "ngram_gpu", "suffix", "medusa", "mlp_speculator"}  # speculative methods
_BUDGET = "the token budget of {} (max-num-batched-tokens)"
_GRAPH = "the largest CUDA graph's {} tokens"
_BLOCK = "one KV block of {} tokens"


@dataclass(frozen=True)
class Capacity:
    """The sizes of one server. A size that is not known is None."""

    max_model_len: int | None
    token_budget: int | None  # the most tokens in one step
    max_requests: int | None  # in one step
    largest_graph: int | None  # in tokens; a larger batch runs without a CUDA graph
    block_size: int | None
    blocks: int | None  # in the KV pool, with the null block


def capacity_of(server: Server, limits: ServerLimits, resolved: Mapping[str, Any]) -> Capacity:
    """Return a server's sizes. What a live server has `resolved` goes before the scenario's flags."""
    args = server.args
    served = resolved.get("max_model_len") or limits.served
    block_size = resolved.get("block_size") or _whole(args.get("block-size"))
    blocks = _whole(args.get("num-gpu-blocks-override"))
    if served and block_size and (tokens := resolved.get("kv_cache_tokens")):
        # vLLM logs how many requests of the greatest length fit, times that length.
        blocks = round(tokens / served * ceil(served / block_size))
    return Capacity(
        max_model_len=served,
        token_budget=resolved.get("max_num_batched_tokens") or _whole(args.get("max-num-batched-tokens")),
        max_requests=_whole(args.get("max-num-seqs")),
        largest_graph=resolved.get("max_cudagraph_capture_size") or _largest_graph(args),
        block_size=block_size,
        blocks=blocks,
    )


def capacity_sums(point: Point, limits: ServerLimits, capacity: Capacity) -> Iterator[Sum]:
    """Yield the sums that compare each part of a point's workload with the server's sizes."""
    for request, workload in leaves(point.request, point.workload):
        sent = ceil(workload.concurrency / (point.server.data_parallel_size or 1))  # to each engine
        running = min(sent, capacity.max_requests or sent)
        if request.length and not workload.replay:
            yield from _prefill_sums(request.length, _drafting_slots(point.server, limits), capacity)
            yield from _cache_sums(request, running, limits, capacity)
        if request.generated > 1:
            yield from _decode_sums(running, limits.k, _drafting_slots(point.server, limits), capacity)
        if capacity.max_requests:
            yield Sum(Rule.BATCH_SIZE, ((sent, "requests"),), capacity.max_requests, "the max-num-seqs of {}")


def _prefill_sums(prompt: int, slots: int, capacity: Capacity) -> Iterator[Sum]:
    """Yield the sums for the step that reads a prompt. Beyond the budget it is split, or is never scheduled."""
    tokens = ((prompt, "prompt"), (slots, "for drafting"))
    if capacity.token_budget:
        yield Sum(Rule.PREFILL_BUDGET, tokens, capacity.token_budget, _BUDGET)
    if capacity.largest_graph:
        yield Sum(Rule.PREFILL_GRAPH, tokens[:1], capacity.largest_graph, _GRAPH)


def _decode_sums(running: int, k: int, slots: int, capacity: Capacity) -> Iterator[Sum]:
    """Yield the sums for a step in which each running request has one new token and k drafted ones."""
    tokens = ((running, "decoding"), (running * k, "speculative"), (running * slots, "for drafting"))
    if capacity.token_budget:
        yield Sum(Rule.DECODE_BUDGET, tokens, capacity.token_budget, _BUDGET)
    if capacity.largest_graph:
        yield Sum(Rule.DECODE_GRAPH, tokens[:2], capacity.largest_graph, _GRAPH)


def _cache_sums(request: Request, running: int, limits: ServerLimits, capacity: Capacity) -> Iterator[Sum]:
    """Yield the sums for the room that a request takes in the KV cache."""
    block = capacity.block_size
    served = capacity.max_model_len
    held = _tokens_held(request, limits)
    shares_blocks = running > 1 and (request.shared_prefix or request.repeat_prompt)
    if block and capacity.blocks and not shares_blocks:
        # No request can use the null block, and none is given room beyond max_model_len.
        room = (capacity.blocks - 1) // running * block
        whom = "a request" if running == 1 else f"each of {running} requests"
        name = f"the {{}} tokens that the KV pool has for {whom} ({capacity.blocks} blocks of {block}, one reserved)"
        if served is None or room < served:
            yield Sum(Rule.KV_POOL, held, room, name)
    if block:
        yield Sum(Rule.SEQUENCE_BLOCK, held, block, _BLOCK)
        yield Sum(Rule.PROMPT_BLOCK, held[:1], block, _BLOCK)
    if served:
        whole = (held[0], (request.generated, "generated"))
        yield Sum(Rule.FULL_LENGTH, whole, served - 1, "{} tokens, which is one less than max_model_len")


def _tokens_held(request: Request, limits: ServerLimits) -> Terms:
    """Return the tokens that the scheduler finds room for in a request's last step, if no draft is accepted."""
    fed_back = max(request.generated - 1, 0)
    verified = limits.k if fed_back else 0
    lookahead = 0 if limits.method in _WITHOUT_KV_CACHE else limits.k
    if limits.method == "dflash":
        lookahead += 1
    own = ((request.length or 0, "prompt"), (fed_back, "generated before the last"))
    return (*own, (verified + lookahead, "speculative"))


def _drafting_slots(server: Server, limits: ServerLimits) -> int:
    """Return how much of the token budget the scheduler keeps back for the draft, for each request."""
    if limits.method in {"dflash", "dspark"} and limits.build.surely_does(Behaviour.DRAFTS_APART):
        return 0
    if limits.method == "dflash":
        return limits.k
    parallel = limits.method == "dspark" or (server.draft or {}).get("parallel_drafting")
    masked = limits.k - 1 if parallel else 0
    return masked + 1 if limits.method == "draft_model" else masked


def _largest_graph(args: Mapping[str, Any]) -> int | None:
    """Return the largest CUDA graph that the flags ask for, or None if they leave that to vLLM."""
    if args.get("enforce-eager"):
        return None
    sizes = args.get("cudagraph-capture-sizes") or dig(args, "compilation-config", "cudagraph_capture_sizes")
    if isinstance(sizes, list):
        return max(filter(None, map(_whole, sizes)), default=None)
    largest = args.get("max-cudagraph-capture-size") or dig(args, "compilation-config", "max_cudagraph_capture_size")
    return _whole(largest)


def _whole(value: Any) -> int | None:
    """Return a flag's value if it is a positive whole number, and otherwise None."""
    return value if type(value) is int and value > 0 else None
