"""The steps that make a server cheap to get and to boot: dummy weights, fewer layers and experts, and fewer GPUs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from harness.commands.reduce.candidate import Candidate, Place, Step, Try
from harness.models import cuts
from harness.models.configs import Configs
from harness.models.limits import overridden
from harness.scenario.schema import Server
from harness.scenario.speculative import K

_OVERRIDES = "hf-overrides"
_PARALLEL = {"tensor_parallel_size": "TP", "pipeline_parallel_size": "PP", "data_parallel_size": "DP", "nodes": "nodes"}


@dataclass(frozen=True)
class ModelSteps:
    configs: Configs
    judges_output: bool  # the failure is a wrong output, which only real weights can show
    farthest: int | None  # the value of the axis that lies deepest on its failing side

    def steps(self) -> list[Step]:
        """Return the steps in the order in which they are safest: a small model fits on fewer GPUs."""
        tensor, pipeline, *others = (partial(_fewer_ranks, key) for key in _PARALLEL)
        return [self._dummy_weights, pipeline, self._fewer_layers, self._fewer_experts, tensor, *others]

    def _dummy_weights(self, candidate: Candidate) -> Iterator[Try]:
        """Load no weights. No check of the output means anything then, so the checks go too.

        Other weights generate other tokens, which can move the edge. So the milder way looks further for it.
        """
        if self.judges_output or has_dummy_weights(candidate.point.server):
            return
        dummy = candidate.changed({("server", "args", "load-format"): "dummy"}, [("checks",)])
        yield "dummy weights", dummy
        if dummy and self.farthest not in {None, dummy.fails_at}:
            yield f"dummy weights at {dummy.axis} {self.farthest}", dummy.between(dummy.passes_at, self.farthest or 0)

    def _fewer_layers(self, candidate: Candidate) -> Iterator[Try]:
        """Cut layers from the models' configs. Real weights would not fit a cut model."""
        server = candidate.point.server
        target, draft = self.configs.of(server)
        if target and has_dummy_weights(server):
            method, stages = (server.draft or {}).get("method"), server.pipeline_parallel_size or 1
            for cut in cuts.layer_cuts(target, draft, method, stages):
                yield cut.label, candidate.changed(overriding(server, cut.target, cut.draft))

    def _fewer_experts(self, candidate: Candidate) -> Iterator[Try]:
        """Cut experts from the models' configs. Real weights would not fit a cut model."""
        server = candidate.point.server
        target, draft = self.configs.of(server)
        if target and has_dummy_weights(server):
            ranks = (server.tensor_parallel_size or 1) * (server.data_parallel_size or 1)
            for cut in cuts.expert_cuts(target, draft, ranks):
                yield cut.label, candidate.changed(overriding(server, cut.target, cut.draft))


def has_dummy_weights(server: Server) -> bool:
    return server.args.get("load-format") == "dummy"


def overriding(server: Server, target: dict[str, Any], draft: dict[str, Any]) -> dict[Place, Any]:
    """Return the settings that change these keys of the target's and the draft's config.

    The target's go in --hf-overrides, which anyone can paste. But those do not reach a draft that is part of the
    target, cannot set every key, and do not merge with dotted flags. Then they go in a changed copy of the config.
    """
    changes: dict[Place, Any] = {("server", "draft_config"): overridden(server.draft_config, draft)}
    shares_config = str((server.draft or {}).get("method")).endswith("mtp")
    if shares_config or cuts.needs_file(target) or any(flag.startswith(f"{_OVERRIDES}.") for flag in server.args):
        changes["server", "target_config"] = overridden(server.target_config, target)
    elif target:
        given = server.args.get(_OVERRIDES)
        changes["server", "args", _OVERRIDES] = overridden(given if isinstance(given, dict) else {}, target)
    return changes


def _fewer_ranks(key: str, candidate: Candidate) -> Iterator[Try]:
    """Lower one kind of parallelism to 1, or else to 2. What depends on its size goes with it."""
    server = candidate.point.server
    gone: list[Place] = []
    if (server.container.gpus or "").isdecimal():
        gone.append(("server", "container", "gpus"))
    if key == "tensor_parallel_size":
        if "draft_tensor_parallel_size" in (server.draft or {}):
            gone.append(("server", "speculative", "draft_tensor_parallel_size"))
        if "decode-context-parallel-size" in server.args:
            gone.append(("server", "args", "decode-context-parallel-size"))
    for size in (1, 2):
        if size < (getattr(server, key) or 1):
            yield f"{_PARALLEL[key]} {size}", candidate.changed({("server", key): size if size > 1 else None}, gone)


def lower_k(candidate: Candidate) -> Iterator[Try]:
    """Lower the number of speculative tokens to 1, or else to half."""
    k = (candidate.point.server.draft or {}).get(K) or 0
    for lower in dict.fromkeys((1, k // 2)):
        if 0 < lower < k:
            yield f"k {lower}", candidate.changed({("server", "speculative", K): lower})
