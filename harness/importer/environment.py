"""Handles the variables that a paste names outside its launch."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from harness.base.credentials import is_secret
from harness.base.redact import MASK
from harness.importer import captions, prose
from harness.importer.launch import Paste, PastedLaunch

_SETTING = re.compile(r"""(?<![\w${])([A-Z][A-Z\d_]*+)=("[^"]*+"|'[^']*+'|[^\s`"';]*+)""")
# The same setting as Python, Kubernetes and other YAML write it.
_OTHER_SPELLING = re.compile(
    r"""(?:environ\[["'](?P<python>\w++)["']\] *="""
    r"""|name: ["']?(?P<kubernetes>\w++)["']?\n[ \t]*+value:"""
    r"|^[ \t]*+(?P<yaml>[A-Z]++_[A-Z\d_]++):) *"
)
_AFFECTS_VLLM = re.compile(
    r"(?:VLLM|CUDA|CUBLAS|CUDNN|NCCL|(?:PY)?TORCH[A-Z]*|TRITON|FLASHINFER|OMP|MKL|GLOO|RAY|HF|HIP|HSA|ROCR|NVIDIA"
    r"|UCX|NVSHMEM|LMCACHE|ASCEND|HCCL)_\w+|LD_PRELOAD"
)
# collect_env prints the variables under a heading or, in older releases, just at its end.
_COLLECT_ENV_SECTION = re.compile(
    r"(?:Environment Variables\s*\n[> ]*=+\s*|vLLM Build Flags(?:[^`\n]*+\n){1,80}?)\n((?:[> ]*\w+=.*\n?)+)"
)
MACHINE_SPECIFIC = re.compile(r"VLLM_\w*(?:HOST|IP|PORT|ROOT|DIR|USAGE_SOURCE)")
_MOST_NOTES = 300


@dataclass(frozen=True)
class _Setting:
    """A NAME=value in the paste, with its line number."""

    name: str
    value: str
    line: int
    is_printed: bool = False  # by a program, so it may be only advice


def reconcile(launches: list[PastedLaunch], paste: Paste) -> None:
    """Compare the variables of a launch, or of both halves of a pair, with those that the rest of the paste names.

    Remove those that read as a workaround, and add those of a separate `env` block and of collect_env's output. Note
    each other variable that may affect vLLM and that no launch has.
    """
    lines = paste.text.split("\n")
    settings = list(_find_settings(lines))
    paste.named += [(each.name, each.value) for each in settings]
    for launch in launches:
        _review_earlier_blocks(settings, lines, launch)
        _add_fragments(lines, launch, paste)
        in_collect_env = _read_collect_env(paste.text, launch)
    already_noted = set(re.findall(r"\w+", " ".join(paste.left_out)))
    relevant = [each for each in settings if _AFFECTS_VLLM.fullmatch(each.name) and each.name not in already_noted]
    missing = [
        each
        for each in relevant
        if not each.is_printed
        if (each.name, each.value) not in in_collect_env and not any(_launch_has(one, each) for one in launches)
    ]
    launch.left_out += [
        f"{_masked(each.name, each.value)} (line {each.line}): the launch does not set it; add it to env if it matters"
        for each in missing[:_MOST_NOTES]
    ]
    if missing[_MOST_NOTES:]:
        launch.left_out.append(f"{len(missing) - _MOST_NOTES} more variables")


def _masked(name: str, value: str) -> str:
    return f"{name}={MASK if is_secret(name, value) else value}"


def _find_settings(lines: list[str]) -> Iterator[_Setting]:
    """Yield each distinct environment variable and value in the lines once, with the first line that has it.

    It may be written as NAME=value, as Python's `environ[...] =`, as a YAML key, or as Kubernetes' `name:` with
    `value:` on the next line. The value loses its quotes, or else the punctuation of a sentence after it.
    A line that a program printed counts apart, so that it does not hide the same setting in a person's words.
    """
    seen = set()
    for number, (line, following) in enumerate(pairwise([*lines, ""]), 1):
        line = f"{line}\n{following}" if "name:" in line and following.lstrip().startswith("value:") else line
        line = _OTHER_SPELLING.sub(lambda match: f" {match['python'] or match['kubernetes'] or match['yaml']}=", line)
        found = _SETTING.findall(line)
        is_printed = bool(found) and prose.is_printed(line)
        for name, written in found:
            value = written[1:-1] if written[:1] in "\"'" else re.sub(r"(?<=\w)[.,:)\]*\\]+$", "", written)
            if (name, value, is_printed) not in seen:
                seen.add((name, value, is_printed))
                yield _Setting(name, value, number, is_printed)


def _launch_has(launch: PastedLaunch, setting: _Setting) -> bool:
    """Return True if the launch sets this variable to this value, or to an expansion of it."""
    value = launch.env.get(setting.name)
    return value is not None and (value.strip("\"'") == setting.value or bool(re.search(r"[$\\{]", setting.value)))


def _review_earlier_blocks(settings: list[_Setting], lines: list[str], launch: PastedLaunch) -> None:
    """Add a caution for each variable that the launch has inherited from an earlier part of the paste.

    That is one that is set before the launch's own code block or section, and is not named in that. If the text around
    it says that it "works", it reads as a workaround, and is removed from the launch. `settings` has every NAME=value
    in the paste.
    """
    launch_passage = captions.passage(lines, min(launch.line, len(lines)))
    # A use such as `$NAME` or `${NAME}` does not count. The passage numbers its lines from 1.
    words_in_passage = set(
        re.findall(r"(?<![\w${])\w+", "\n".join(lines[launch_passage.start - 1 : launch_passage.stop - 1]))
    )
    for setting in reversed(settings):
        if (
            setting.line < launch_passage.start
            and setting.name not in words_in_passage
            and setting.name not in launch.guesses
            and _launch_has(launch, setting)
        ):
            if captions.claim_about(lines, setting.line) == "works":
                del launch.env[setting.name]
                launch.cautions.append(f"{setting.name} (line {setting.line}) reads as a workaround, and was left out")
            else:
                launch.cautions.append(
                    f"{setting.name} comes from another block (line {setting.line}); check that it belongs"
                )


def _add_fragments(lines: list[str], launch: PastedLaunch, paste: Paste) -> None:
    """Give the launch the variables that it lacks from each YAML `env` block that was pasted without a command.

    If the text around a block says that it "works", it reads as a workaround, and is only noted.
    """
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
    """Copy the VLLM_ variables from the output of vLLM's collect_env script, if the paste has it, into the launch.

    Those that the launch sets, and those about the reporter's machine, are not copied. Return the name and the value
    of every variable in that output.
    """
    section = _COLLECT_ENV_SECTION.search(text)
    listed = {each.name: each.value for each in _find_settings(section[1].split("\n") if section else [])}
    copied = {
        name: value
        for name, value in listed.items()
        if name.startswith("VLLM_") and name not in launch.env and not MACHINE_SPECIFIC.fullmatch(name)
    }
    launch.env |= copied
    if copied:
        launch.cautions.append(f"taken from collect_env's output, perhaps of another shell: {', '.join(copied)}")
    return set(listed.items())
