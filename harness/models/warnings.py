"""Warnings about settings that do not fit the models' configs, each with its possible fixes."""

import re
from collections.abc import Iterator

from pydantic import BaseModel

from harness.models.configs import ServerLimits
from harness.models.limits import ModelLimits
from harness.models.rules import Rule, allows_long, sums
from harness.releases import facts
from harness.releases.facts import Behaviour
from harness.scenario import lengths
from harness.scenario.schema import Point
from harness.scenario.workload import leaves
from harness.traffic.checks import Checks


class ConfigWarning(BaseModel, frozen=True):
    """A problem that the configs predict. `ways_out` lists the possible fixes."""

    code: str
    message: str
    ways_out: tuple[str, ...]
    first_length: int | None = None  # of an overrun: the shortest prompt that reaches it

    def __str__(self) -> str:
        return f"{self.message} Ways out: {'; '.join(self.ways_out)}."


def config_warnings(point: Point, limits: ServerLimits) -> Iterator[ConfigWarning]:
    """Yield every warning for one point."""
    yield from _overrun_warnings(point, limits)
    yield from _refused_length_warnings(point, limits)
    yield from _below_one_warnings(point, limits.served)
    yield from _k_warnings(point, limits)
    is_random = point.request.prompt_tokens and not point.request.text and point.checks == Checks()
    if is_random and not point.request.ignore_eos:
        yield ConfigWarning(
            code="ends-early",
            message="With ignore_eos off, a reply to random tokens may end before max_tokens, and so pass by luck.",
            ways_out=("remove request.ignore_eos",),
        )
    if point.server.draft and re.search(r"position|seq_len|max_length", str(point.server.draft_config)):
        yield ConfigWarning(
            code="config-override",
            message="A longer position table does not make every draft safe. It keeps reads within bounds, but a draft "
            "that was not trained that far may propose badly there, and one with learned positions cannot be extended.",
            ways_out=(
                "check acceptance at the longest prompts",
                "keep server.max_model_len within the draft's own limit",
            ),
        )
    yield from _tensor_parallel_warnings(point, limits)


def _tensor_parallel_warnings(point: Point, limits: ServerLimits) -> Iterator[ConfigWarning]:
    """Yield warnings about a tensor-parallel size that the target or the draft cannot have."""
    size = point.server.tensor_parallel_size or point.server.args.get("tensor-parallel-size") or 1
    draft_size = (point.server.draft or {}).get("draft_tensor_parallel_size") or size
    if isinstance(size, int):
        yield from _head_warnings("target", limits.target, size, "tensor_parallel_size")
        yield from _head_warnings("draft", limits.draft, draft_size, "draft_tensor_parallel_size")
    if draft_size not in (1, size):
        message = f"vLLM will refuse draft_tensor_parallel_size {draft_size}: it must be 1 or the target's {size}."
        ways_out = (f"set it to 1 or {size}", "leave it out")
        yield ConfigWarning(code="tensor-parallel", message=message, ways_out=ways_out)


def _overrun_warnings(point: Point, limits: ServerLimits) -> Iterator[ConfigWarning]:
    """Yield a warning for the draft, and for the target, if the server accepts more tokens than it has positions."""
    request = point.request
    served = limits.served
    target = limits.target.length if limits.target else None
    draft = limits.short_draft
    if served and draft:
        guarded = facts.first_that(Behaviour.FITS_SHORT_DRAFT).release
        first = max(draft - request.generated - limits.k + 1, 1)
        yield ConfigWarning(
            code=Rule.DRAFT_OVERRUN,
            message=f"The draft has {draft} positions, and the target serves {served}. With {request.generated} "
            f"generated and k {limits.k}, the draft would first overrun at {first} prompt tokens. "
            f"Before vLLM {guarded}, the V2 model runner has no guard against that (vLLM #57941); "
            "a GPU may only fault further on.",
            ways_out=(
                f"set server.max_model_len to {draft} or less",
                "send long requests to a server without speculation",
                f"use vLLM {guarded} or later",
                "raise max_position_embeddings in server.draft_config, which is not safe for every draft",
            ),
            first_length=first,
        )
    if target and served and target < served and allows_long(point.server):
        first = max(target - max(request.generated, 1) + 2, 1)
        yield ConfigWarning(
            code=Rule.TARGET_OVERRUN,
            message=f"The target has {target} positions, and is told to serve {served}. VLLM_ALLOW_LONG_MAX_MODEL_LEN "
            f"does not enlarge its tables, so it would first overrun at {first} prompt tokens.",
            ways_out=(f"set server.max_model_len to {target} or less", "raise the limit with hf-overrides"),
            first_length=first,
        )


def _refused_length_warnings(point: Point, limits: ServerLimits) -> Iterator[ConfigWarning]:
    """Yield warnings about lengths that vLLM will refuse: a server's when it starts, and a request's later."""
    request = point.request
    served = limits.served
    for each in sums(point, limits):
        ways_out = {
            Rule.TARGET_LENGTH: (
                f"set server.max_model_len to {each.limit} or less",
                "raise max_position_embeddings, or scale the RoPE, with hf-overrides",
            ),
            Rule.SPECULATIVE_LENGTH: (
                f"set server.speculative.max_model_len to {each.limit} or less",
                "leave it out, for the smaller of the two models' limits",
            ),
        }.get(each.rule)
        if ways_out and each.exceeded:
            yield ConfigWarning(code=each.rule, message=f"vLLM will refuse to start: {each}.", ways_out=ways_out)
    if served and request.length and request.length + request.generated > served:
        yield ConfigWarning(
            code="beyond-served-limit",
            message=f"{request.length} prompt + {request.generated} generated tokens are beyond the served limit of "
            f"{served}, so that length will be rejected or cut short, and cannot count.",
            ways_out=(
                f"keep prompt_tokens to {served - request.generated} or less, or use `max`",
                "lower max_tokens",
                "raise server.max_model_len",
            ),
        )


def _below_one_warnings(point: Point, served: int | None) -> Iterator[ConfigWarning]:
    """Yield a warning for each length `max-N` whose N leaves no prompt."""
    if not served:
        return
    for request, _ in leaves(point.request, point.workload):
        given = request.prompt_tokens
        longest = served - request.generated
        for length in (given.min, given.max) if isinstance(given, lengths.Lengths) else (given,):
            if (below := lengths.below_longest(length)) and below >= longest:
                yield ConfigWarning(
                    code="below-one-token",
                    message=f"{length} leaves no prompt: with the served limit of {served} and {request.generated} "
                    f"generated tokens, max is {longest}. A prompt of 1 token would be sent.",
                    ways_out=("subtract less from max", "raise server.max_model_len"),
                )


def _k_warnings(point: Point, limits: ServerLimits) -> Iterator[ConfigWarning]:
    """Yield warnings about a number of speculative tokens that does not fit the draft or the batch size."""
    k, draft = limits.k, limits.draft
    each = draft.n_predict if draft else None
    if each and k > each and k % each:
        message = f"vLLM will refuse k {k}: the draft's n_predict is {each}, and a larger k must be a multiple of it."
        yield ConfigWarning(code="k", message=message, ways_out=(f"use k {k - k % each} or {k - k % each + each}",))
    if limits.method != "dflash":
        return
    if draft and draft.block_size and k >= draft.block_size:
        message = f"k {k} does not fit the draft's block_size of {draft.block_size}, and vLLM does not check that."
        yield ConfigWarning(code="k", message=message, ways_out=(f"use k {draft.block_size - 1} or less",))
    budget = point.server.args.get("max-num-batched-tokens")
    if isinstance(budget, int) and budget <= k + 1:
        message = f"vLLM will refuse k {k} with max-num-batched-tokens {budget}, which DFlash needs to exceed k + 1."
        yield ConfigWarning(code="k", message=message, ways_out=(f"raise it above {k + 1}", "lower k"))


def _head_warnings(whose: str, model: ModelLimits | None, size: int, setting: str) -> Iterator[ConfigWarning]:
    """Yield a warning if a model's attention heads cannot be split among `size` GPUs."""
    if not (model and model.heads and model.kv_heads):
        return
    heads, kv_heads = model.heads, model.kv_heads
    fitting = [n for n in range(1, min(heads, 1024) + 1) if heads % n == 0 and not (kv_heads % n and n % kv_heads)]
    if size not in fitting:
        yield ConfigWarning(
            code="tensor-parallel",
            message=f"The {whose}'s {heads} attention heads and {kv_heads} KV heads cannot be split {size} ways.",
            ways_out=(f"set {setting} to one of {', '.join(map(str, fitting))}", "use pipeline parallelism instead"),
        )
