"""Finds every launch in a paste, and chooses one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from harness.errors import UsageError
from harness.scenario.pasted import flags, logline, manifests
from harness.scenario.pasted.found import UNKNOWN, Launch, Paste
from harness.scenario.pasted.script import Script
from harness.scenario.pasted.text import blocks


@dataclass(frozen=True)
class Candidate:
    launch: Launch
    flags: dict[str, Any]
    stray: list[str]

    @property
    def is_prose(self) -> bool:
        """As in "vllm serve crashes on long prompts"."""
        bare = len(self.flags) == 1 and "/" not in str(self.flags.get("model"))
        return bare and bool(self.stray or self.launch.doubtful)

    @property
    def weakness(self) -> tuple[bool, ...]:
        unnamed = bool(UNKNOWN.search(str(self.flags["model"])))
        mention = self.launch.doubtful and len(self.flags) == 1
        # A command has the image and the variables too, which a log lacks.
        return (
            mention,
            "headless" in self.flags,
            self.launch.doubtful,
            len(self.stray) > 2,
            unnamed,
            not self.launch.words,
        )


def choose(text: str, paste: Paste) -> Candidate:
    script = Script(paste)
    for block in blocks(text):
        script.read("\n".join(manifests.read(block, script)), block.line)
    logline.read(text, paste)
    read = [_candidate(launch, paste) for launch in paste.launches]
    read += [Candidate(config, dict(config.flags), []) for config in paste.configs]
    named = [each for each in read if each.flags.get("model") not in (None, "", True) and not each.is_prose]
    if not named:
        raise UsageError(_why_none(text, paste, read))
    best = min(named, key=lambda each: each.weakness)
    left_out = best.launch.left_out
    if best.stray:
        left_out.append(f"words that belong to no flag: {' '.join(best.stray)}")
    if others := sorted({each.launch.line for each in named if each is not best}):
        lines = ", ".join(map(str, others))
        left_out.append(f"other launches (line {lines}); the one on line {best.launch.line} was imported")
    left_out += paste.problems
    return best


def _candidate(launch: Launch, paste: Paste) -> Candidate:
    given, stray = flags.read(launch)
    if (file := given.pop("config", None)) is not None:
        if any(word.startswith("--config=") for word in launch.words):
            launch.left_out.append(f"--config={file}: vLLM loads the file only when a space follows --config")
        elif paste.configs:
            config = paste.configs.pop(0)
            launch.flags = config.flags
            launch.cautions.append(f"the YAML on line {config.line} was read as {file}")
            launch.cautions += config.cautions
            launch.left_out += [*config.left_out, *_replaced(config.flags, given)]
        elif "model" in given:
            launch.left_out.append(f"--config {file}: the file is not in the paste; add it below the command")
        else:
            paste.problems.append(f"line {launch.line}: the model is in {file}; add that file below the command")
    return Candidate(launch, launch.flags | given, stray)


def _replaced(config: dict[str, Any], given: dict[str, Any]) -> Iterator[str]:
    for name, value in config.items():
        if given.get(name, value) != value:
            whole = ", all of whose keys the command replaces" if isinstance(given[name], dict) else ""
            yield f"the config file's {name}{whole}: the command wins, as in vLLM"


def _why_none(text: str, paste: Paste, read: list[Candidate]) -> str:
    if paste.problems:
        return paste.problems[0]
    if unnamed := [each for each in read if not each.is_prose]:
        return f"line {unnamed[0].launch.line}: this launch names no model; add one"
    if not text.strip():
        return "there is no launch here: the input is empty"
    if re.search(r"\bLLM\(|vllm bench", text):
        return "there is no launch of a server here, only a benchmark or Python code; write it as `vllm serve ...`"
    return (
        "there is no launch here; expected `vllm serve`, `python -m vllm.entrypoints.openai.api_server`, "
        "`docker run`, a compose, Kubernetes or --config file, or a log's `non-default args` line"
    )
