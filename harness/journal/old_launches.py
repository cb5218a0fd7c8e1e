"""Takes apart the launch of an old journal, which saved a whole command and no parts. Only `upgrade.py` uses this."""

import re
import shlex
from itertools import pairwise, takewhile
from typing import Any

from harness.records.deployment import name_for_node

Json = dict[str, Any]

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


def from_shell_line(text: str, runtime: str) -> Json:
    """Parse the shell line that started a server, which is all that the first release saved of a launch.

    Return its `command` and its `env`, and for Docker also its `image` and its other `options`, each with its value.
    """
    words = shlex.split(text)
    if runtime != "docker":
        variables = list(takewhile(_ASSIGNMENT.match, words))
        return {"command": words[len(variables) :], "env": _variables(variables)}
    # docker run OPTIONS --entrypoint PROGRAM IMAGE ARGUMENTS
    entrypoint_at = words.index("--entrypoint")
    option_starts = [place for place in range(2, entrypoint_at + 1) if words[place].startswith("-")]
    options = [words[start:after] for start, after in pairwise(option_starts)]
    program, image, *arguments = words[entrypoint_at + 1 :]
    return {
        "command": [program, *arguments],
        "env": _variables([option[1] for option in options if option[0] == "-e"]),
        "image": image,
        "options": [option for option in options if option[0] != "-e"],
    }


def as_deployment(old: Json, runtime: str, last_word: str) -> Json:
    """Return today's deployment for an old launch: one member named `server`, or one for each node if it has workers.

    `last_word` is the last word of `server.command` in the run's scenario, which helps to find the model.
    """
    launches = [_taken_apart(each, runtime, last_word) for each in (old, *old.get("workers", ()))]
    if len(launches) == 1:
        return {"members": [{"name": "server", "launch": launches[0]}]}
    members = [{"name": name_for_node(node), "node": node, "launch": each} for node, each in enumerate(launches)]
    return {"members": members}


def _taken_apart(old: Json, runtime: str, last_word: str) -> Json:
    """Split the whole command of an old launch into today's parts: program, model, flags, variables and wrapper.

    The wrapper is what ran the command: nothing, Docker, or a launcher such as Apptainer. `last_word` is the last word
    of `server.command`, which the model follows.
    """
    words, env = list(old["command"]), old.get("env", {})
    wrapper: Json = {"kind": "direct"}
    if old.get("image") is not None:
        wrapper = {"kind": "docker", "image": old["image"], "options": old.get("options", [])}
        if words[-1].startswith("exec "):  # as in: bash -c "exec COMMAND"
            wrapper["shell"], words = words[:-1], shlex.split(words[-1])[1:]
    program, model, flags = _around_the_model(words, last_word)
    if runtime == "launcher" and "env" in program[1:]:  # LAUNCHER env VARIABLES PROGRAM
        end = max(place for place, word in enumerate(program) if word == "env")
        variables = list(takewhile(_ASSIGNMENT.match, program[end + 1 :]))
        wrapper, env = {"kind": "prefix", "launcher": program[:end]}, _variables(variables)
        program = program[end + 1 + len(variables) :]
    return {"program": program, "model": model, "flags": _grouped(flags), "env": env, "wrapper": wrapper}


def _around_the_model(words: list[str], last_word: str) -> tuple[list[str], str | None, list[str]]:
    """Split a command into the words before its model, the model, and the flags after it.

    The model follows `--model`, or else `last_word`, which ends `server.command`, or else `serve`. Folders are ignored
    in that comparison. If none is found, the model is None, and the flags are the last two words: the port.
    """
    names = [word.rpartition("/")[2] for word in words[:-1]]  # no model can follow the last word
    for before_model in ("--model", last_word.rpartition("/")[2], "serve"):
        if before_model in names:
            place = names.index(before_model) + 1
            return words[:place], words[place], words[place + 1 :]
    return words[:-2], None, words[-2:]


def _grouped(words: list[str]) -> list[list[str]]:
    """Split a command's words into lists, each a flag and its values. `-O` is vLLM's short flag, as in `-O3`."""
    flags: list[list[str]] = []
    for word in words:
        if word.startswith(("--", "-O")) or not flags:
            flags.append([])
        flags[-1].append(word)
    return flags


def _variables(words: list[str]) -> dict[str, str | None]:
    """Read words such as `NAME=value`. A name alone passes on the caller's value, and is saved as None."""
    return {name: value if equals else None for name, equals, value in (word.partition("=") for word in words)}
