"""Finds every launch in a paste, and chooses one."""

import re
from collections.abc import Iterator
from typing import Any

from harness.base.errors import UsageError
from harness.importer import (
    captions,
    described,
    dockerfile,
    engineline,
    flags,
    inspect,
    logline,
    manifests,
    mentions,
    nodes,
    offline,
    pair,
)
from harness.importer.launch import UNRESOLVED, Candidate, Paste, PastedLaunch
from harness.importer.script import Script
from harness.importer.server import is_placeholder
from harness.importer.text import blocks


def choose(paste: Paste, line: int | None) -> list[Candidate]:
    """Return the launch that most likely shows the bug, or the one on `line`, with notes on the paste's others.

    If it is half of a prefill and decode pair, return both halves. Raise UsageError if there is no such launch.
    """
    candidates = _find_candidates(paste)
    if not (eligible := [each for each in candidates if line in (None, each.launch.line)]):
        starts = ", ".join(str(each.launch.line) for each in candidates)
        raise UsageError(f"no launch starts on line {line}", cure=f"choose from {starts}")
    lines = paste.text.split("\n")
    # A launch in a nested script may be numbered past the end of the paste, hence the `min`.
    claim_by_line = {
        each.launch.line: captions.claim_about(lines, min(each.launch.line, len(lines))) for each in eligible
    }
    has_log = any(each.launch.logged for each in candidates)
    best = min(eligible, key=lambda each: _sort_key(each, claim_by_line[each.launch.line], has_log))
    launch = best.launch
    halves = pair.halves(best, candidates, lines)
    others = [each for each in candidates if all(each is not half for half in halves)]
    if claim_by_line[launch.line] == "works" and "model" not in launch.guesses:
        launch.cautions.append(f"the paste seems to say that the launch on line {launch.line} works")
    if launch.untaken:
        launch.cautions.append("the launch is in a branch that the script's defaults do not take")
    _note_others(best, others)
    launch.left_out += paste.left_out + paste.problems
    for half in halves:
        _name_model(half, paste)
        dockerfile.apply(paste, half.launch)
        if half.loose:
            launch.left_out.append(f"words on line {half.launch.line} that belong to no flag: {' '.join(half.loose)}")
        nodes.set_count(paste, half.launch, half.flags)
    mentions.reconcile(lines, launch, halves[0].flags | halves[-1].flags, [each.launch for each in others])
    return halves


def _sort_key(candidate: Candidate, claim: captions.Claim, has_log: bool) -> tuple[bool, ...]:
    """Return the reasons not to import a launch, the strongest first. The launch with the lowest key is chosen.

    `claim` is what the text around it says: that it "works" or "crashes". `has_log` says that the paste also has a
    launch that was read from vLLM's log. A `doubtful` launch was found in a sentence or a comment.
    """
    return (
        candidate.launch.doubtful and len(candidate.flags) == 1 and claim != "crashes",  # a mention of only a model
        candidate.launch.untaken,  # in a branch that the script's defaults do not take
        "headless" in candidate.flags,  # a node that serves no API
        claim == "works",
        has_log and candidate.is_incomplete,  # the log has the values that this lacks
        candidate.launch.doubtful,
        len(candidate.loose) > 2,  # words that belong to no flag
        bool(UNRESOLVED.search(str(candidate.flags["model"]))),
        candidate.launch.logged,  # a command has the image and the variables too, which a log lacks
        claim != "crashes",
        not candidate.launch.words,  # it was not written as a command
        candidate.is_incomplete,
    )


def _find_candidates(paste: Paste) -> list[Candidate]:
    """Run the readers over a paste, and return the launches that name a model, in the order of their lines.

    The readers know `docker inspect`, YAML, shell, Python and vLLM's log. If none finds a launch, one is guessed from
    the model and the settings that the paste names. Raise UsageError if it names no model.
    """
    script = Script(paste)
    paste.blocks = list(blocks(inspect.read(paste.text, script)))
    for at, block in enumerate(paste.blocks):
        script.read("\n".join(manifests.read(block, script)), block.line)
        offline.read(block, paste.blocks[max(0, at - 10) : at], script)
    logline.read(paste.text, paste)
    candidates = [_read_candidate(launch, paste) for launch in paste.launches]
    candidates += [Candidate(config, flags=dict(config.flags), loose=[]) for config in paste.configs]
    with_model = [each for each in candidates if _has_model(each) and not each.is_prose]
    # The engine's `with config:` log line gives only some settings, so it is the last resort.
    if all(each.is_incomplete or (each.launch.doubtful and len(each.flags) == 1) for each in with_model):
        with_model += [Candidate(each, dict(each.flags), loose=[]) for each in engineline.read(paste.text, paste)]
    with_model = with_model or _guessed(candidates, script)
    paste.accounted -= {each.launch.line for each in candidates} - {each.launch.line for each in with_model}
    for name in {name for each in with_model for name in each.launch.env}:
        paste.use(name)
    return sorted(with_model, key=lambda each: each.launch.line)


def _has_model(candidate: Candidate) -> bool:
    return candidate.flags.get("model") not in (None, "", True)


def _guessed(rejected: list[Candidate], script: Script) -> list[Candidate]:
    """Return the launches that lack only a model which the paste names elsewhere, or else one from its description."""
    paste = script.paste
    if not (model := described.model(paste)):
        raise UsageError(_no_launch_message(paste.text, paste, rejected))
    if without_model := [each for each in rejected if each.flags and not _has_model(each)]:
        for each in without_model:
            _name_model(each, paste)
        return without_model
    if paste.problems and not paste.idle:
        raise UsageError(paste.problems[0])  # a damaged launch is better mended than guessed
    launch = script.launch_here(model[1])
    launch.words = [model[0]]
    launch.guesses = {"model": model[1]}
    launch.cautions.append("the paste has no command, so the launch is put together from what it names")
    described.launch_of(paste, launch)
    return [_read_candidate(launch, paste)]


def _name_model(candidate: Candidate, paste: Paste) -> None:
    """If a launch has no model, or only a variable or a placeholder, give it the one that the paste names elsewhere."""
    written = str(candidate.flags.get("model"))
    is_missing = not _has_model(candidate) or UNRESOLVED.fullmatch(written) or is_placeholder(written)
    if is_missing and (model := described.model(paste)):
        candidate.flags["model"], candidate.launch.guesses["model"] = model
    if "model" in candidate.launch.guesses and "/" not in str(candidate.flags["model"]):
        candidate.launch.cautions.append("the paste does not say whose model this is; put its organisation before it")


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
        "a log's `non-default args` or `with config:` line, or at least a model such as org/name"
    )
