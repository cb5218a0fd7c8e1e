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
        """Yield the case with dummy weights and without its checks, since the output means nothing then.

        Other weights generate other tokens, which can move the boundary. So a second case fails at `farthest`, the
        value of the axis that lies deepest on the failing side. Nothing is yielded if the failure is itself a wrong
        output.
        """
        if self.judges_output or has_dummy_weights(candidate.point.server):
            return
        dummy = candidate.changed({("server", "args", "load-format"): "dummy"}, [("checks",)])
        yield "dummy weights", dummy
        if dummy and self.farthest is not None and self.farthest != dummy.fails_at:
            yield f"dummy weights at {dummy.axis} {self.farthest}", dummy.between(dummy.passes_at, self.farthest)

    def _fewer_layers(self, candidate: Candidate) -> Iterator[Try]:
        """Yield the case with fewer layers, if it has dummy weights. Real ones would not fit a cut model."""
        server = candidate.point.server
        target, draft = self.configs.of(server)
        if target and has_dummy_weights(server):
            method, stages = (server.draft or {}).get("method"), server.pipeline_parallel_size or 1
            for cut in cuts.layer_cuts(target, draft, method, stages):
                yield cut.label, candidate.changed(overriding(server, cut.target, cut.draft))

    def _fewer_experts(self, candidate: Candidate) -> Iterator[Try]:
        """Yield the case with fewer experts, if it has dummy weights. Real ones would not fit a cut model."""
        server = candidate.point.server
        target, draft = self.configs.of(server)
        if target and has_dummy_weights(server):
            ranks = (server.tensor_parallel_size or 1) * (server.data_parallel_size or 1)
            for cut in cuts.expert_cuts(target, draft, ranks):
                yield cut.label, candidate.changed(overriding(server, cut.target, cut.draft))


def has_dummy_weights(server: Server) -> bool:
    return server.args.get("load-format") == "dummy"


def overriding(server: Server, target: dict[str, Any], draft: dict[str, Any]) -> dict[Place, Any]:
    """Return the changes to a server that set the keys in `target` and `draft` in those two models' configs.

    The target's keys go in --hf-overrides where possible, since anyone can paste that. It is not possible if the draft
    is part of the target (MTP), if the flag cannot set a key, or if the server has dotted flags such as
    --hf-overrides.x. Then they go in `target_config`, a changed copy of the config.
    """
    changes: dict[Place, Any] = {("server", "draft_config"): overridden(server.draft_config, draft)}
    shares_config = str((server.draft or {}).get("method")).endswith("mtp")
    if shares_config or cuts.needs_file(target) or any(flag.startswith(f"{_OVERRIDES}.") for flag in server.args):
        changes["server", "target_config"] = overridden(server.target_config, target)
    elif target:
        old_overrides = server.args.get(_OVERRIDES)
        changes["server", "args", _OVERRIDES] = overridden(
            old_overrides if isinstance(old_overrides, dict) else {}, target
        )
    return changes


def _fewer_ranks(key: str, candidate: Candidate) -> Iterator[Try]:
    """Yield the case with one kind of parallelism, the server's field `key`, lowered to 1 and then to 2.

    Settings that depend on its size, such as the container's count of GPUs, are left out. For 1, the field is unset.
    """
    server = candidate.point.server
    dependent_settings: list[Place] = []
    if (server.container.gpus or "").isdecimal():
        dependent_settings.append(("server", "container", "gpus"))
    if key == "tensor_parallel_size":
        if "draft_tensor_parallel_size" in (server.draft or {}):
            dependent_settings.append(("server", "speculative", "draft_tensor_parallel_size"))
        if "decode-context-parallel-size" in server.args:
            dependent_settings.append(("server", "args", "decode-context-parallel-size"))
    for size in (1, 2):
        if size < (getattr(server, key) or 1):
            yield (
                f"{_PARALLEL[key]} {size}",
                candidate.changed({("server", key): size if size > 1 else None}, dependent_settings),
            )


def lower_k(candidate: Candidate) -> Iterator[Try]:
    """Yield the case with k, the number of speculative tokens, lowered to 1 and then to half."""
    k = candidate.point.server.k
    for lower in dict.fromkeys((1, k // 2)):
        if 0 < lower < k:
            yield f"k {lower}", candidate.changed({("server", "speculative", K): lower})
