"""The names of all the rules, and the rules that come from the models' configs.

Each rule is a sum with a limit. For example, prompt + generated + k must not exceed the draft's positions.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from harness.models.configs import ServerLimits
from harness.scenario.schema import Point, Server

Terms = tuple[tuple[int, str], ...]  # the numbers that are added, each with its name


class Rule(StrEnum):
    """The name of a rule. An overrun reads past a model's positions; vLLM checks the two lengths at start-up."""

    DRAFT_OVERRUN = "draft-overrun"
    DRAFT_PROMPT_OVERRUN = "draft-prompt-overrun"
    TARGET_OVERRUN = "target-overrun"
    SPECULATIVE_LENGTH = "speculative-length"
    TARGET_LENGTH = "target-length"
    # The rest are the server's own sizes. Their sums are in `capacity.py`.
    PREFILL_BUDGET = "prefill-budget"
    DECODE_BUDGET = "decode-budget"
    PREFILL_GRAPH = "prefill-graph"
    DECODE_GRAPH = "decode-graph"
    KV_POOL = "kv-pool"
    SEQUENCE_BLOCK = "sequence-block"
    PROMPT_BLOCK = "prompt-block"
    BATCH_SIZE = "batch-size"
    FULL_LENGTH = "full-length"


@dataclass(frozen=True)
class Sum:
    """One rule applied to one point: the numbers that are added, each with its name, and their limit."""

    rule: Rule
    terms: Terms
    limit: int
    limit_name: str  # with {} for the number

    @property
    def total(self) -> int:
        """Return what the terms add up to."""
        return sum(number for number, _ in self.terms)

    @property
    def exceeded(self) -> bool:
        """Return True if the terms add up to more than the limit."""
        return self.total > self.limit

    def __str__(self) -> str:
        terms = " + ".join(f"{number} {name}" for number, name in self.terms if number)
        return f"{terms} > {self.limit_name.format(self.limit)}"


def sums(point: Point, limits: ServerLimits) -> Iterator[Sum]:
    """Yield the sums that apply to a point. The one most likely to explain a boundary comes first."""
    prompt, generated, served = point.request.length, point.request.generated, limits.served
    target = limits.target.length if limits.target else None
    draft = limits.draft.length if limits.draft else None

    if prompt and (short := limits.short_draft):
        # Drafting follows every step, the last one too, and reads k positions ahead.
        ahead = ((prompt, "prompt"), (generated, "generated"), (limits.k, "speculative"))
        yield Sum(Rule.DRAFT_OVERRUN, ahead, short, "the draft's {} positions")
        yield Sum(Rule.DRAFT_PROMPT_OVERRUN, ahead[:1], short, "the draft's {} positions")
    if target and served and not allows_long(point.server):
        yield Sum(Rule.TARGET_LENGTH, ((served, "max_model_len"),), target, "the target's limit of {}")
    elif prompt and target and served and target < served:
        # The last token is never fed back in.
        read = ((prompt, "prompt"), (max(generated - 1, 0), "generated before the last"))
        yield Sum(Rule.TARGET_OVERRUN, read, target, "the target's {} positions")
    ceilings = [(n, name) for n, name in ((draft, "the draft's"), (served, "the target's")) if n]
    if ceilings and (asked := (point.server.draft or {}).get("max_model_len")):
        limit, whose = min(ceilings)
        yield Sum(Rule.SPECULATIVE_LENGTH, ((asked, "speculative max_model_len"),), limit, whose + " limit of {}")


def allows_long(server: Server) -> bool:
    """Return True if vLLM is told to accept a max_model_len above the model's own limit."""
    return server.env.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").lower() in {"1", "true"}
