"""Accounts for the variables, and the release, that a paste names outside its launch."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from harness.base.redact import MASK, is_secret
from harness.scenario.importer import captions
from harness.scenario.importer.launch import Paste, PastedLaunch

_SETTING = re.compile(r"""(?<![\w${])([A-Z][A-Z\d_]*+)=("[^"]*+"|'[^']*+'|[^\s`"';]*+)""")
_MATTERS = re.compile(
    r"(?:VLLM|CUDA|CUBLAS|CUDNN|NCCL|(?:PY)?TORCH[A-Z]*|TRITON|FLASHINFER|OMP|MKL|GLOO|RAY|HF|HIP|HSA|ROCR|NVIDIA"
    r"|UCX|NVSHMEM|LMCACHE|ASCEND|HCCL)_\w+|LD_PRELOAD"
)
# collect_env prints the variables under a heading or, in older releases, after the legend of the GPU topology.
_COLLECTED = re.compile(r"(?:Environment Variables\s*\n[> ]*=+|NV# += Connection.*)\s*\n((?:[> ]*\w+=.*\n?)+)")
_REPORTERS_OWN = re.compile(r"VLLM_\w*(?:HOST|IP|PORT|ROOT|DIR)")
_PIN = re.compile(r"(?<![\w/-])vllm(?:\[[\w,]+\])?(?:==|@)(\d[\w.+]*\w)")
_MOST = 300


@dataclass(frozen=True)
class _Setting:
    name: str
    value: str
    line: int


def account(text: str, launch: PastedLaunch, paste: Paste) -> None:
    lines = text.split("\n")
    settings = list(_settings(lines))
    paste.named += [(each.name, each.value) for each in settings]
    _from_elsewhere(settings, lines, launch)
    listed = _collected(text, launch)
    missing = [
        each
        for each in settings
        if _MATTERS.fullmatch(each.name) and (each.name, each.value) not in listed and not _has(launch, each)
    ]
    launch.left_out += [
        f"{_shown(each.name, each.value)} (line {each.line}): the launch is not given it; add it to env if it matters"
        for each in missing[:_MOST]
    ]
    if missing[_MOST:]:
        launch.left_out.append(f"{len(missing) - _MOST} more variables")
    if pins := dict.fromkeys(_PIN.findall(text)):
        launch.cautions.append(f"the paste pins vLLM {', '.join(pins)}; the scenario installs nothing")


def _shown(name: str, value: str) -> str:
    return f"{name}={MASK if is_secret(name, value) else value}"


def _settings(lines: list[str]) -> Iterator[_Setting]:
    """Each NAME=value once, with the first line that has it."""
    seen = set()
    for number, line in enumerate(lines, 1):
        for name, written in _SETTING.findall(line):
            value = written[1:-1] if written[:1] in "\"'" else re.sub(r"(?<=\w)[.,:)\]*\\]+$", "", written)
            if (name, value) not in seen:
                seen.add((name, value))
                yield _Setting(name, value, number)


def _has(launch: PastedLaunch, setting: _Setting) -> bool:
    value = launch.env.get(setting.name)
    return value is not None and (value.strip("\"'") == setting.value or bool(re.search(r"[$\\{]", setting.value)))


def _from_elsewhere(settings: list[_Setting], lines: list[str], launch: PastedLaunch) -> None:
    passage = captions.passage(lines, min(launch.line, len(lines)))
    own = set(re.findall(r"(?<![\w${])\w+", "\n".join(lines[passage.start - 1 : passage.stop - 1])))
    for each in reversed(settings):
        if each.line < passage.start and each.name not in own and _has(launch, each):
            if captions.claim_about(lines, each.line) == "works":
                del launch.env[each.name]
                launch.cautions.append(f"{each.name} (line {each.line}) reads as a workaround, and was left out")
            else:
                launch.cautions.append(
                    f"{each.name} comes from another block (line {each.line}); check that it belongs"
                )


def _collected(text: str, launch: PastedLaunch) -> set[tuple[str, str]]:
    """Carries over vLLM's variables from collect_env's output. Returns all that the output has."""
    section = _COLLECTED.search(text)
    found = {each.name: each.value for each in _settings(section[1].split("\n") if section else [])}
    carried = {
        name: value
        for name, value in found.items()
        if name.startswith("VLLM_") and name not in launch.env and not _REPORTERS_OWN.fullmatch(name)
    }
    launch.env |= carried
    if carried:
        launch.cautions.append(f"taken from collect_env's output, perhaps of another shell: {', '.join(carried)}")
    others = [_shown(name, value) for name, value in found.items() if launch.env.get(name) != value]
    launch.left_out += [f"of collect_env's output: {' '.join(others[at : at + 4])}" for at in range(0, len(others), 4)]
    return set(found.items())
