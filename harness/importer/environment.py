"""Handles the variables and the vLLM release that a paste names outside its launch."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from harness.base.credentials import is_secret
from harness.base.redact import MASK
from harness.importer import captions
from harness.importer.launch import Paste, PastedLaunch

_SETTING = re.compile(r"""(?<![\w${])([A-Z][A-Z\d_]*+)=("[^"]*+"|'[^']*+'|[^\s`"';]*+)""")
# The same setting as Python, Kubernetes and other YAML write it.
_OTHER_SPELLING = re.compile(
    r"""(?:environ\[["'](\w++)["']\] *=|name: ["']?(\w++)["']?\n[ \t]*+value:|^[ \t]*+([A-Z]++_[A-Z\d_]++):) *"""
)
_AFFECTS_VLLM = re.compile(
    r"(?:VLLM|CUDA|CUBLAS|CUDNN|NCCL|(?:PY)?TORCH[A-Z]*|TRITON|FLASHINFER|OMP|MKL|GLOO|RAY|HF|HIP|HSA|ROCR|NVIDIA"
    r"|UCX|NVSHMEM|LMCACHE|ASCEND|HCCL)_\w+|LD_PRELOAD"
)
# collect_env prints the variables under a heading or, in older releases, after the legend of the GPU topology.
_COLLECTED = re.compile(r"(?:Environment Variables\s*\n[> ]*=+|NV# += Connection.*)\s*\n((?:[> ]*\w+=.*\n?)+)")
_MACHINE_SPECIFIC = re.compile(r"VLLM_\w*(?:HOST|IP|PORT|ROOT|DIR)")
_PIN = re.compile(r"(?<![\w/-])vllm(?:\[[\w,]+\])?(?:==|@)(\d[\w.+]*\w)")
_MOST_NOTES = 300


@dataclass(frozen=True)
class _Setting:
    """A NAME=value in the paste, with its line number."""

    name: str
    value: str
    line: int


def reconcile(text: str, launch: PastedLaunch, paste: Paste) -> None:
    """Compare the launch's variables with those in the rest of the paste. Adjust them, and note each difference."""
    lines = text.split("\n")
    settings = list(_find_settings(lines))
    paste.named += [(each.name, each.value) for each in settings]
    _review_earlier_blocks(settings, lines, launch)
    _add_fragments(lines, launch, paste)
    listed = _read_collect_env(text, launch)
    in_branches = set(re.findall(r"\w+", " ".join(paste.left_out)))  # these have a note already
    relevant = [each for each in settings if _AFFECTS_VLLM.fullmatch(each.name) and each.name not in in_branches]
    missing = [each for each in relevant if (each.name, each.value) not in listed and not _launch_has(launch, each)]
    launch.left_out += [
        f"{_masked(each.name, each.value)} (line {each.line}): the launch does not set it; add it to env if it matters"
        for each in missing[:_MOST_NOTES]
    ]
    if missing[_MOST_NOTES:]:
        launch.left_out.append(f"{len(missing) - _MOST_NOTES} more variables")
    if pins := dict.fromkeys(_PIN.findall(text)):
        launch.cautions.append(f"the paste pins vLLM {', '.join(pins)}; to run that build, name it in server.vllm")


def _masked(name: str, value: str) -> str:
    return f"{name}={MASK if is_secret(name, value) else value}"


def _find_settings(lines: list[str]) -> Iterator[_Setting]:
    """Yield each distinct NAME=value once, with the first line that has it."""
    seen = set()
    for number, (line, following) in enumerate(pairwise([*lines, ""]), 1):
        line = f"{line}\n{following}" if "name:" in line and following.lstrip().startswith("value:") else line
        line = _OTHER_SPELLING.sub(lambda match: f" {match[1] or match[2] or match[3]}=", line)
        for name, written in _SETTING.findall(line):
            value = written[1:-1] if written[:1] in "\"'" else re.sub(r"(?<=\w)[.,:)\]*\\]+$", "", written)
            if (name, value) not in seen:
                seen.add((name, value))
                yield _Setting(name, value, number)


def _launch_has(launch: PastedLaunch, setting: _Setting) -> bool:
    """Return True if the launch sets this variable to this value, or to an expansion of it."""
    value = launch.env.get(setting.name)
    return value is not None and (value.strip("\"'") == setting.value or bool(re.search(r"[$\\{]", setting.value)))


def _review_earlier_blocks(settings: list[_Setting], lines: list[str], launch: PastedLaunch) -> None:
    """Warn of each variable that the launch got from an earlier block. Remove it if it reads as a workaround."""
    passage = captions.passage(lines, min(launch.line, len(lines)))
    own = set(re.findall(r"(?<![\w${])\w+", "\n".join(lines[passage.start - 1 : passage.stop - 1])))
    for each in reversed(settings):
        if each.line < passage.start and each.name not in own and _launch_has(launch, each):
            if captions.claim_about(lines, each.line) == "works":
                del launch.env[each.name]
                launch.cautions.append(f"{each.name} (line {each.line}) reads as a workaround, and was left out")
            else:
                launch.cautions.append(
                    f"{each.name} comes from another block (line {each.line}); check that it belongs"
                )


def _add_fragments(lines: list[str], launch: PastedLaunch, paste: Paste) -> None:
    """Give the launch the variables of each `env` block that has no command, unless it is a workaround."""
    for fragment in paste.fragments:
        paste.named += fragment.env.items()
        if not (added := {name: value for name, value in fragment.env.items() if name not in launch.env}):
            continue
        if captions.claim_about(lines, min(fragment.line, len(lines))) == "works":
            launch.left_out.append(f"{', '.join(added)} (line {fragment.line} on): they read as a workaround")
        else:
            launch.env |= added
            launch.left_out += fragment.left_out
            launch.cautions.append(f"the variables from line {fragment.line} on were taken to belong to the launch")


def _read_collect_env(text: str, launch: PastedLaunch) -> set[tuple[str, str]]:
    """Copy vLLM's variables from collect_env's output into the launch. Return every variable in that output."""
    section = _COLLECTED.search(text)
    found = {each.name: each.value for each in _find_settings(section[1].split("\n") if section else [])}
    carried = {
        name: value
        for name, value in found.items()
        if name.startswith("VLLM_") and name not in launch.env and not _MACHINE_SPECIFIC.fullmatch(name)
    }
    launch.env |= carried
    if carried:
        launch.cautions.append(f"taken from collect_env's output, perhaps of another shell: {', '.join(carried)}")
    others = [_masked(name, value) for name, value in found.items() if launch.env.get(name) != value]
    launch.left_out += [f"of collect_env's output: {' '.join(others[at : at + 4])}" for at in range(0, len(others), 4)]
    return set(found.items())
