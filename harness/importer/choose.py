"""Finds every launch in a paste, and chooses one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from harness.base.errors import UsageError
from harness.importer import captions, engineline, flags, inspect, logline, manifests, mentions, nodes, offline
from harness.importer.launch import UNRESOLVED, Paste, PastedLaunch
from harness.importer.script import Script
from harness.importer.server import texts
from harness.importer.text import Block, blocks

_UNIMPORTANT_FLAGS = re.compile(r"host|port|api-key|hf-token|served-model-name|download-dir|ssl-.*")


@dataclass(frozen=True)
class Candidate:
    """A launch in the paste, with its parsed flags and the `loose` words that belong to no flag."""

    launch: PastedLaunch
    flags: dict[str, Any]
    loose: list[str]

    @property
    def is_prose(self) -> bool:
        """Return True if this is only a sentence, such as "vllm serve crashes on long prompts"."""
        has_only_a_plain_name = len(self.flags) == 1 and "/" not in str(self.flags.get("model"))
        return has_only_a_plain_name and bool(self.loose or self.launch.doubtful)

    @property
    def is_incomplete(self) -> bool:
        """Return True if flags, or an important value, come from a variable that the paste does not set."""
        values = [value for name, value in self.flags.items() if not _UNIMPORTANT_FLAGS.fullmatch(name)]
        return any(UNRESOLVED.search(text) for _, text in texts([self.loose, values]))

    @property
    def settings(self) -> dict[str, Any]:
        """Return the flags, variables and image by name, for comparing two launches."""
        named = {f"--{name}": value for name, value in self.flags.items()} | self.launch.env
        return named | ({"the image": self.launch.image} if self.launch.image else {})

    def sort_key(self, claim: captions.Claim, has_log: bool) -> tuple[bool, ...]:
        """Return the reasons not to import this launch, the strongest first. The launch with the lowest key is chosen.

        `claim` is what the text around it says: that it "works" or "crashes". `has_log` says that the paste also has a
        launch that was read from vLLM's log. A `doubtful` launch was found in a sentence or a comment.
        """
        return (
            self.launch.doubtful and len(self.flags) == 1 and claim != "crashes",  # a mention of only a model
            self.launch.untaken,  # in a branch that the script's defaults do not take
            "headless" in self.flags,  # a node that serves no API
            claim == "works",
            has_log and self.is_incomplete,  # the log has the values that this lacks
            self.launch.doubtful,
            len(self.loose) > 2,  # words that belong to no flag
            bool(UNRESOLVED.search(str(self.flags["model"]))),
            self.launch.logged,  # a command has the image and the variables too, which a log lacks
            claim != "crashes",
            not self.launch.words,  # it was not written as a command
            self.is_incomplete,
        )


def choose(text: str, paste: Paste, line: int | None = None) -> Candidate:
    """Return the launch of vLLM in a paste that starts on `line`, or else the one most likely to show the bug.

    Add notes to it on the other launches and on all else that is left out, and work out its number of nodes. `paste`
    collects what is found in `text`. Raise UsageError if there is no such launch.
    """
    candidates = _find_candidates(text, paste)
    if not (eligible := [each for each in candidates if line in (None, each.launch.line)]):
        starts = ", ".join(str(each.launch.line) for each in candidates)
        raise UsageError(f"no launch starts on line {line}", cure=f"choose from {starts}")
    lines = text.split("\n")
    # A launch in a nested script may be numbered past the end of the paste, hence the `min`.
    claim_by_line = {
        each.launch.line: captions.claim_about(lines, min(each.launch.line, len(lines))) for each in eligible
    }
    has_log = any(each.launch.logged for each in candidates)
    best = min(eligible, key=lambda each: each.sort_key(claim_by_line[each.launch.line], has_log))
    launch = best.launch
    others = [each for each in candidates if each is not best]
    if best.loose:
        launch.left_out.append(f"words that belong to no flag: {' '.join(best.loose)}")
    if claim_by_line[launch.line] == "works":
        launch.cautions.append(f"the paste seems to say that the launch on line {launch.line} works")
    if launch.untaken:
        launch.cautions.append("the launch is in a branch that the script's defaults do not take")
    _note_others(best, others)
    launch.left_out += paste.left_out + paste.problems
    mentions.reconcile(lines, launch, best.flags, [each.launch for each in others])
    nodes.set_count(text, launch, best.flags)
    nodes.note_pair(launch, best.flags, [each.flags for each in others])
    return best


def _find_candidates(text: str, paste: Paste) -> list[Candidate]:
    """Run the readers over a paste, and return the launches that name a model, in the order of their lines.

    The readers know `docker inspect`, YAML, shell, Python and vLLM's log. Raise UsageError if none finds one.
    """
    script = Script(paste)
    earlier_blocks: list[Block] = []
    text_without_inspect_output = inspect.read(text, script)
    for block in blocks(text_without_inspect_output):
        lines_without_yaml = manifests.read(block, script)
        script.read("\n".join(lines_without_yaml), block.line, block.continued)
        offline.read(block, earlier_blocks, script)
        earlier_blocks.append(block)
    logline.read(text, paste)
    candidates = [_read_candidate(launch, paste) for launch in paste.launches]
    candidates += [Candidate(config, flags=dict(config.flags), loose=[]) for config in paste.configs]
    with_model = [each for each in candidates if each.flags.get("model") not in (None, "", True) and not each.is_prose]
    # The engine's `with config:` log line gives only some settings, so it is the last resort.
    if all(each.is_incomplete or each.launch.doubtful for each in with_model):
        with_model += [Candidate(launch, flags=dict(launch.flags), loose=[]) for launch in engineline.read(text, paste)]
    if not with_model:
        raise UsageError(_no_launch_message(text, paste, candidates))
    return sorted(with_model, key=lambda each: each.launch.line)


def _note_others(chosen: Candidate, others: list[Candidate]) -> None:
    """Add a note to the chosen launch for each other launch in the paste whose settings differ from it.

    Also say that --line chooses another, unless all of those are in branches that the script does not take.
    """
    launch = chosen.launch
    compared = [(each.launch, _difference(chosen, each)) for each in others]
    differing = [(other, difference) for other, difference in compared if difference]
    if any(not other.untaken for other, _ in differing):
        count = len(differing) + 1  # with the chosen one
        launch.cautions.append(f"of {count} launches, line {launch.line} was imported; --line N chooses another")
    for other, difference in differing:
        where = ", in a branch that the defaults do not take," if other.untaken else ""
        launch.left_out.append(f"the launch on line {other.line}{where} {difference}")


def _difference(chosen: Candidate, other: Candidate) -> str:
    """Describe how another launch differs from the chosen one, as in "adds --seed; lacks --enforce-eager".

    Flags, variables and the image are compared. Return an empty text if nothing differs.
    """
    ours = chosen.settings
    theirs = other.settings
    names_by_verb = {
        "adds": [name for name in theirs if name not in ours] + list(filter(UNRESOLVED.search, other.loose)),
        "changes": [name for name in theirs if str(ours.get(name, theirs[name])) != str(theirs[name])],
        "lacks": [name for name in ours if name not in theirs and not other.launch.logged],  # a log omits defaults
    }
    return "; ".join(f"{verb} {', '.join(names)}" for verb, names in names_by_verb.items() if names)


def _read_candidate(launch: PastedLaunch, paste: Paste) -> Candidate:
    """Parse the flags of a launch, and merge in its --config file if the paste has it. The command's flags win.

    The first YAML in `paste.configs` is taken to be that file, and is removed from there.
    """
    command_flags, loose = flags.read(launch)
    if (file := command_flags.pop("config", None)) is not None:
        if any(word.startswith("--config=") for word in launch.words):
            launch.left_out.append(f"--config={file}: vLLM loads the file only when a space follows --config")
        elif paste.configs:
            config = paste.configs.pop(0)
            launch.flags = config.flags
            launch.cautions.append(f"the YAML on line {config.line} was read as {file}")
            launch.cautions += config.cautions
            launch.left_out += [*config.left_out, *_overridden_notes(config.flags, command_flags)]
        elif "model" in command_flags:
            launch.left_out.append(f"--config {file}: the file is not in the paste; add it below the command")
        else:
            paste.problems.append(f"line {launch.line}: the model is in {file}; add that file below the command")
    return Candidate(launch, launch.flags | command_flags, loose)


def _overridden_notes(config: dict[str, Any], command_flags: dict[str, Any]) -> Iterator[str]:
    """Yield a note for each setting in the config file that the command overrides."""
    for name, value in config.items():
        if command_flags.get(name, value) != value:
            about_keys = ", all of whose keys the command replaces" if isinstance(command_flags[name], dict) else ""
            yield f"the config file's {name}{about_keys}: the command wins, as in vLLM"


def _no_launch_message(text: str, paste: Paste, rejected: list[Candidate]) -> str:
    """Return the message that explains why no launch could be imported from a paste.

    `rejected` has the launches that were found in it, and that name no model or are only a sentence.
    """
    if paste.problems:
        return paste.problems[0]
    if without_model := [each for each in rejected if not each.is_prose]:
        return f"line {without_model[0].launch.line}: this launch names no model; add one"
    if not text.strip():
        return "there is no launch here: the input is empty"
    if re.search(r"run-recipe\.(?:sh|py)|sparkrun run", text):
        return "there is no launch here, only the name of a recipe; paste the recipe's YAML file"
    if "vllm bench" in text:
        return "there is no launch of a server here, only a benchmark; add the `vllm serve ...` that it was sent to"
    return (
        "there is no launch here; expected `vllm serve`, `docker run`, a script with `LLM(...)`, a recipe, "
        "a compose, Kubernetes or --config file, what `docker inspect` prints, "
        "or a log's `non-default args` or `with config:` line"
    )
