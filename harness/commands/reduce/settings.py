"""The pass that drops the server's flags and variables."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.base.credentials import is_secret
from harness.base.text import show_value
from harness.commands.reduce.candidate import Candidate, Step, Try
from harness.commands.reduce.reducer import Reducer
from harness.records.followups import Retest
from harness.runner.options import Job
from harness.runtime import inherited
from harness.runtime.machine import memory_cap
from harness.runtime.machine.gpus import Gpu
from harness.scenario.schema import OWN_KEYS, Server
from harness.scenario.speculative import K

MODEL_RUNNER = "VLLM_USE_V2_MODEL_RUNNER"
# Without these a server could listen beyond loopback, or fetch a model again.
_KEPT = re.compile(r"VLLM_HOST_IP|.*_SOCKET_IFNAME|HF_.*|download-dir|revision")
_CHOOSES_DEVICE = {"CUDA_VISIBLE_DEVICES", "VLLM_TARGET_DEVICE"}
# These matter often enough to spoil any group that they are in, so each is tried alone.
_SUSPECTS = re.compile(
    rf"speculative|max_model_len|patch|.*_config|{MODEL_RUNNER}|VLLM_ALLOW_LONG_MAX_MODEL_LEN|.*parallel_size"
    r"|compilation-config.*|enforce-eager|hf-overrides.*|trust-remote-code|attention-backend|kv-cache-dtype"
)
# `reduce` keeps these. They make a server cheaper to boot, or say which device and processors it runs on.
_HELPFUL = re.compile(
    r"load-format|max_model_len|enforce-eager|TORCHDYNAMO_DISABLE|.*parallel_size|nodes"
    rf"|{'|'.join(_CHOOSES_DEVICE)}|TRITON_INTERPRET|VLLM_CPU_.*|OMP_.*"
)


@dataclass(frozen=True)
class ServerSetting:
    """One flag, variable or key that a server could go without. Two are equal if their paths are."""

    path: tuple[str, ...]  # under `server`
    value: Any = field(default=None, compare=False)

    @property
    def key(self) -> str:
        return self.path[-1]

    @property
    def name(self) -> str:
        """The setting as the report shows it."""
        match self.path:
            case ("speculative",):
                return "speculative"
            case ("args", flag):
                return f"--{flag}" if self.value is True else f"--{flag} {show_value(self.value)}"
            case ("env", variable):
                return f"{variable}={show_value(self.value)}"
        return f"{'.'.join(self.path)}={show_value(self.value)}"

    @property
    def label_without(self) -> str:
        """The label of the test that leaves out only this setting."""
        return f"without {self.name}"

    def leave_out(self, candidate: Candidate) -> Iterator[Try]:
        """Yield a case without this setting, unless it has gone already."""
        if self in settings_of(candidate.point.server):
            yield self.label_without, candidate.changed({}, [("server", *self.path)])


def settings_of(server: Server) -> list[ServerSetting]:
    """Return every setting that a server could be tried without: its own keys, speculative keys, flags and variables.

    The model is not among them. Nor are the draft's method, model and k, which go only with all of `speculative`.
    """
    own_keys = [key for key in dict.fromkeys(OWN_KEYS.values()) if key != "model" and getattr(server, key) is not None]
    own_keys += [key for key in ("patch", "target_config", "draft_config") if getattr(server, key)]
    settings = [ServerSetting((key,), getattr(server, key)) for key in own_keys]
    draft = {key: value for key, value in (server.draft or {}).items() if key not in {"method", "model", K}}
    for block, values in (("speculative", draft), ("args", server.args), ("env", server.env)):
        settings += [ServerSetting((block, key), value) for key, value in values.items()]
    return settings


def worth_dropping(original: Server, reduced: Server) -> list[ServerSetting]:
    """Return the settings of the `original` server that the `reduced` one still has, and should be tried without.

    Those that make a server cheaper to boot or choose its device are kept, and so are those that reducing has changed.
    `speculative` as a whole is tried even if something inside it has changed.
    """
    present_values = {setting: setting.value for setting in settings_of(reduced)}
    settings = []
    for setting in settings_of(original):
        if setting not in present_values or _HELPFUL.fullmatch(setting.key):
            continue
        if setting.path == ("speculative",) or present_values[setting] == setting.value:
            settings.append(setting)
    return settings


def drop(reducer: Reducer, settings: Sequence[ServerSetting], *also: Step) -> dict[ServerSetting, Retest]:
    """Drop from the best case each of these settings that the failure does not need. Return the test of each one tried.

    Those that seldom matter are dropped as one group, which is halved if the failure goes. Those that often matter are
    tried one by one. The steps `also` are taken with the group, which saves them a boot of their own.
    """
    suspects = [setting for setting in settings if _SUSPECTS.fullmatch(setting.key)]
    group_steps = [setting.leave_out for setting in settings if setting not in suspects]
    results = reducer.together([*group_steps, *also])
    for setting in suspects:
        results |= reducer.together([setting.leave_out])
    return {setting: results[setting.leave_out] for setting in settings if setting.leave_out in results}


def needed(reducer: Reducer, settings: Sequence[ServerSetting]) -> list[str]:
    """Name each of these settings without which the failure has been seen to go."""
    served_labels = {test.name for _, test in reducer.cures()}
    return [setting.name for setting in settings if setting.label_without in served_labels]


def why_kept(setting: ServerSetting, job: Job, gpus: Sequence[Gpu]) -> str | None:
    """Return why a setting must not be left out of the server, or None if it may be. `gpus` are the server's own."""
    name = setting.key
    if _KEPT.fullmatch(name) or is_secret(name, str(setting.value)):
        return "kept, since it says where the server listens, or how it gets its models"
    if name in _CHOOSES_DEVICE and job.gpus is not None:
        return "kept, since the server might otherwise take a GPU that it was not given"
    uses_host_memory = not gpus or any(gpu.unified for gpu in gpus)
    if memory_cap.SETS_A_CAP.search(name) and uses_host_memory:
        return "kept, since the server would otherwise take nearly all of the host's memory"
    if setting.path[0] == "env" and name in inherited.passed_on(job.runtime.shell_variables()):
        return "your own environment sets it too, so the server would inherit it"
    return None
