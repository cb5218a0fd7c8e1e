"""`--minimize`: which settings the failure needs. Each trial costs a boot, so they are dropped in groups."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.base.redact import is_secret
from harness.base.text import show_value
from harness.probe.logs.resolved import has_one_runner
from harness.records.followups import Effect, Minimized, Retest, Setting
from harness.records.result import Finding
from harness.runtime.node import memory_cap
from harness.scenario.load import to_yaml
from harness.scenario.schema import OWN_KEYS, Scenario, Server
from harness.scenario.speculative import K
from harness.workflows.retest import Retester

Item = tuple[str, ...]  # a path under `server`

_RUNNER = "VLLM_USE_V2_MODEL_RUNNER"
# Without these a server could listen beyond loopback, or fetch a model again.
_KEPT = re.compile(r"VLLM_HOST_IP|.*_SOCKET_IFNAME|HF_.*|download-dir|revision")
_CHOOSES_DEVICE = {"CUDA_VISIBLE_DEVICES", "VLLM_TARGET_DEVICE"}
# These matter often enough to spoil any group that they are in, so each is tried alone.
_SUSPECTS = re.compile(
    rf"speculative|max_model_len|patch|.*_config|{_RUNNER}|VLLM_ALLOW_LONG_MAX_MODEL_LEN|.*parallel_size"
    r"|compilation-config.*|enforce-eager|hf-overrides.*|trust-remote-code|attention-backend|kv-cache-dtype"
)


def minimize(retester: Retester, finding: Finding) -> Minimized:
    """Find which of the server's settings the failure needs, and what the usual workarounds do to it."""
    server = retester.point(retester.case.failing, {}).server
    controls = {name: retester.retest(name, changes) for name, changes in _controls(server, finding)}
    dropper = _Dropper(retester, server)
    for item in _items(server):
        if reason := _why_kept(item, server, retester):
            dropper.found[item] = Retest(effect=Effect.UNTESTED, detail=reason)
    # Where a control is the same as leaving a setting out, it has answered for that too.
    for name, item in (("no speculation", ("speculative",)), ("TP 1", ("tensor_parallel_size",))):
        if name in controls and controls[name].effect != Effect.SAME_FAILURE:
            dropper.found[item] = controls[name]

    left = [item for item in _items(server) if item not in dropper.found]
    dropper.reduce([item for item in left if not _SUSPECTS.fullmatch(item[-1])])
    for item in left:
        if item not in dropper.found:
            dropper.reduce([item])
    return Minimized(
        controls=[Setting(name=name, **dict(found)) for name, found in controls.items()],
        settings=[Setting(name=_name(item, server), **dict(dropper.found[item])) for item in _items(server)],
        scenario=_smallest(retester, _without(server, dropper.dropped)),
    )


@dataclass
class _Dropper:
    """Drops groups of settings for as long as the failure stays."""

    retester: Retester
    server: Server
    dropped: list[Item] = field(default_factory=list)
    found: dict[Item, Retest] = field(default_factory=dict)

    def reduce(self, group: Sequence[Item]) -> None:
        """Drop the whole group if the failure stays without it, and otherwise try each half."""
        if not group:
            return
        more = f" and {len(group) - 1} more" if len(group) > 1 else ""
        label = f"without {_name(group[0], self.server)}{more}"
        # Nothing is claimed of a group that is served, so one boot is enough for it.
        tried = self.retester.retest(
            label, _without(self.server, [*self.dropped, *group]), boots=1 if len(group) > 1 else None
        )
        if tried.effect == Effect.SAME_FAILURE:
            self.dropped += group
        if tried.effect == Effect.SAME_FAILURE or len(group) == 1:
            self.found |= dict.fromkeys(group, tried)
        else:
            # If all of the first half goes, the second is the trial just made, and is not sent again.
            self.reduce(group[: len(group) // 2])
            self.reduce(group[len(group) // 2 :])


def _controls(server: Server, finding: Finding) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the usual workarounds, such as no speculation, that would change something on this server."""
    if server.draft:
        yield "no speculation", {"speculative": None}
    if server.prefix_caching is not False and finding.resolved.get("prefix_caching") is not False:
        args = {flag: value for flag, value in server.args.items() if OWN_KEYS.get(flag) != "prefix_caching"}
        yield "no prefix caching", {"prefix_caching": False, "args": args}
    if (server.tensor_parallel_size or 1) > 1:
        draft = {key: value for key, value in (server.draft or {}).items() if key != "draft_tensor_parallel_size"}
        yield "TP 1", {"tensor_parallel_size": None, "speculative": draft or None}
    if server.args.get("enforce-eager") is not True:
        yield "eager mode", {"server.args.enforce-eager": True, "server.args.no-enforce-eager": None}
    if has_one_runner(str(finding.resolved.get("vllm"))):
        return
    for runner, value in (("V1", "0"), ("V2", "1")):
        if server.env.get(_RUNNER) != value and finding.resolved.get("model_runner") != runner:
            yield f"the {runner} model runner", {f"server.env.{_RUNNER}": value}


def _items(server: Server) -> list[Item]:
    """Return every setting of the server that could be left out."""
    own = [key for key in dict.fromkeys(OWN_KEYS.values()) if key != "model" and getattr(server, key) is not None]
    own += [key for key in ("patch", "target_config", "draft_config") if getattr(server, key)]
    return [
        *((key,) for key in own),
        *(("speculative", key) for key in server.draft or () if key not in {"method", "model", K}),
        *(("args", flag) for flag in server.args),
        *(("env", name) for name in server.env),
    ]


def _why_kept(item: Item, server: Server, retester: Retester) -> str | None:
    """Return why it is not safe or not possible to try without a setting, or None if it is."""
    name, job = item[-1], retester.runner.job
    if _KEPT.fullmatch(name) or is_secret(name, str(_value(item, server))):
        return "kept, since it says where the server listens, or how it gets its models"
    if name in _CHOOSES_DEVICE and job.gpus is not None:
        return "kept, since the server might otherwise take a GPU that it was not given"
    gpus = retester.runner.gpus
    if memory_cap.SETS_A_CAP.search(name) and (not gpus or any(gpu.unified for gpu in gpus)):
        return "kept, since the server would otherwise take nearly all of the host's memory"
    if item[0] == "env" and name in os.environ and job.runtime.traits.inherits_variables:
        return "your own environment sets it too, so the server would inherit it"
    return None


def _without(server: Server, items: Sequence[Item]) -> dict[str, Any]:
    """Return the changes that remove these settings. They replace whole blocks, since a flag may contain a dot."""
    data = server.model_dump(mode="json")
    for block, *key in sorted(items, key=len, reverse=True):
        if key:
            del data[block][key[0]]
        else:
            data[block] = Server.model_fields[block].default
    return {block: data[block] for block, *_ in items}


def _value(item: Item, server: Server) -> Any:
    value = getattr(server, item[0])
    return value[item[1]] if len(item) > 1 else value


def _name(item: Item, server: Server) -> str:
    """Return a setting as the report shows it."""
    value = _value(item, server)
    if item[0] == "args":
        return f"--{item[1]}" if value is True else f"--{item[1]} {show_value(value)}"
    name = item[1] if item[0] == "env" else ".".join(item)
    return name if item == ("speculative",) else f"{name}={show_value(value)}"


def _smallest(retester: Retester, changes: dict[str, Any]) -> str:
    """Return, as YAML, the scenario of the last trial that failed the same way."""
    scenario, case = retester.runner.job.scenario, retester.case
    repeats = max(scenario.repeats, len(case.history) + 1, case.trials if case.by_chance else 0)
    kept = {name: getattr(scenario, name) for name in ("issue", "look_for", "timeouts", "needs")}
    smallest = Scenario(
        name=f"{scenario.name}-minimal", repeats=repeats, **kept, **dict(retester.point(case.failing, changes))
    )
    return to_yaml(smallest, retester.runner.redactor)
