"""Finds every launch in a paste, and chooses one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from harness.base.errors import UsageError
from harness.scenario.importer import captions, flags, logline, manifests
from harness.scenario.importer.launch import UNRESOLVED, Paste, PastedLaunch
from harness.scenario.importer.script import Script
from harness.scenario.importer.server import texts
from harness.scenario.importer.text import blocks

_UNIMPORTANT_FLAGS = re.compile(r"host|port|api-key|hf-token|served-model-name|download-dir|ssl-.*")


@dataclass(frozen=True)
class Candidate:
    """A launch in the paste, with its parsed flags and the `stray` words that belong to no flag."""

    launch: PastedLaunch
    flags: dict[str, Any]
    stray: list[str]

    @property
    def is_prose(self) -> bool:
        """Return True if this is only a sentence, such as "vllm serve crashes on long prompts"."""
        bare = len(self.flags) == 1 and "/" not in str(self.flags.get("model"))
        return bare and bool(self.stray or self.launch.doubtful)

    @property
    def is_incomplete(self) -> bool:
        """Return True if flags, or an important value, come from a variable that the paste does not set."""
        values = [value for name, value in self.flags.items() if not _UNIMPORTANT_FLAGS.fullmatch(name)]
        return any(UNRESOLVED.search(text) for _, text in texts([self.stray, values]))

    @property
    def settings(self) -> dict[str, Any]:
        """Return the flags, variables and image by name, for comparing two launches."""
        named = {f"--{name}": value for name, value in self.flags.items()} | self.launch.env
        return named | ({"the image": self.launch.image} if self.launch.image else {})

    def sort_key(self, claim: captions.Claim, has_log: bool) -> tuple[bool, ...]:
        """Return the reasons not to import this launch, the strongest first. The lowest key is chosen."""
        return (
            self.launch.doubtful and len(self.flags) == 1 and claim != "crashes",  # a mere mention
            "headless" in self.flags,
            claim == "works",
            has_log and self.is_incomplete,
            self.launch.doubtful,
            len(self.stray) > 2,
            bool(UNRESOLVED.search(str(self.flags["model"]))),
            not self.launch.words,  # a command has the image and the variables too, which a log lacks
            claim != "crashes",
            self.is_incomplete,
        )


def choose(text: str, paste: Paste, line: int | None = None) -> Candidate:
    """Return the launch that starts on `line`, or else the one most likely to show the bug.

    Add a note to it about each other launch. Raise UsageError if the paste has none.
    """
    script = Script(paste)
    for block in blocks(text):
        script.read("\n".join(manifests.read(block, script)), block.line)
    commands = len(paste.launches)
    logline.read(text, paste)
    read = [_read_candidate(launch, paste) for launch in paste.launches]
    read += [Candidate(config, dict(config.flags), []) for config in paste.configs]
    named = [each for each in read if each.flags.get("model") not in (None, "", True) and not each.is_prose]
    if not named:
        raise UsageError(_no_launch_message(text, paste, read))
    named.sort(key=lambda each: each.launch.line)
    if not (wanted := [each for each in named if line in (None, each.launch.line)]):
        starts = ", ".join(str(each.launch.line) for each in named)
        raise UsageError(f"no launch starts on line {line}; choose from {starts}")
    lines = text.split("\n")
    claim = {each.launch.line: captions.claim_about(lines, min(each.launch.line, len(lines))) for each in wanted}
    best = min(wanted, key=lambda each: each.sort_key(claim[each.launch.line], len(paste.launches) > commands))
    launch = best.launch
    if best.stray:
        launch.left_out.append(f"words that belong to no flag: {' '.join(best.stray)}")
    if claim[launch.line] == "works":
        launch.cautions.append(f"the paste seems to say that the launch on line {launch.line} works")
    if others := [each for each in named if each is not best]:
        launch.cautions.append(f"of {len(named)} launches, line {launch.line} was imported; --line N chooses another")
        launch.left_out += [f"the launch on line {each.launch.line} {_difference(best, each)}" for each in others]
    launch.left_out += paste.problems
    return best


def _difference(chosen: Candidate, other: Candidate) -> str:
    """Describe how another launch differs from the chosen one, by the names of the settings."""
    ours, theirs = chosen.settings, other.settings
    names = {
        "adds": [name for name in theirs if name not in ours] + list(filter(UNRESOLVED.search, other.stray)),
        "changes": [name for name in theirs if str(ours.get(name, theirs[name])) != str(theirs[name])],
        "lacks": [name for name in ours if name not in theirs],
    }
    parts = [f"{verb} {', '.join(found)}" for verb, found in names.items() if found]
    return "; ".join(parts) or "has the same flags and variables"


def _read_candidate(launch: PastedLaunch, paste: Paste) -> Candidate:
    """Parse the flags of a launch, and merge in its --config file if the paste has it."""
    given, stray = flags.read(launch)
    if (file := given.pop("config", None)) is not None:
        if any(word.startswith("--config=") for word in launch.words):
            launch.left_out.append(f"--config={file}: vLLM loads the file only when a space follows --config")
        elif paste.configs:
            config = paste.configs.pop(0)
            launch.flags = config.flags
            launch.cautions.append(f"the YAML on line {config.line} was read as {file}")
            launch.cautions += config.cautions
            launch.left_out += [*config.left_out, *_overridden_notes(config.flags, given)]
        elif "model" in given:
            launch.left_out.append(f"--config {file}: the file is not in the paste; add it below the command")
        else:
            paste.problems.append(f"line {launch.line}: the model is in {file}; add that file below the command")
    return Candidate(launch, launch.flags | given, stray)


def _overridden_notes(config: dict[str, Any], given: dict[str, Any]) -> Iterator[str]:
    """Yield a note for each setting in the config file that the command overrides."""
    for name, value in config.items():
        if given.get(name, value) != value:
            whole = ", all of whose keys the command replaces" if isinstance(given[name], dict) else ""
            yield f"the config file's {name}{whole}: the command wins, as in vLLM"


def _no_launch_message(text: str, paste: Paste, read: list[Candidate]) -> str:
    """Return the message that explains why no launch could be imported."""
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
