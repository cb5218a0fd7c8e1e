"""The importer's entry point, which converts a paste into the YAML of a scenario."""

import io
import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedSeq

from harness.base.credentials import is_secret
from harness.base.decoding import text_stream
from harness.base.errors import UsageError
from harness.base.redact import MASK, Redactor
from harness.base.text import shortened
from harness.importer import environment, legacy_flags
from harness.importer.choose import choose
from harness.importer.hazards import hazards
from harness.importer.launch import CLOSE, OPEN, UNRESOLVED, Paste
from harness.importer.requests import choose as requests, dumps
from harness.importer.requests.choose import Reported
from harness.importer.server import Builder, texts
from harness.importer.text import read_text
from harness.scenario.axes import map_text
from harness.scenario.load import escaped, quoted
from harness.scenario.yaml_reader import parse_document

_LONGEST_NOTE = 300
_MOST_SECRETS = 200  # each is looked for in every value


@dataclass(frozen=True)
class Imported:
    """An imported scenario, with notes on what was left out and on what the user should check."""

    yaml: str  # the scenario, with the notes as comments at its top
    left_out: tuple[str, ...]
    cautions: tuple[str, ...]


def convert(raw: bytes, reported: Reported, line: int | None) -> Imported:
    """Convert a paste into a scenario. `line` chooses one of several launches. Raise UsageError if it has none."""
    paste = Paste()
    try:
        return _convert(raw, reported, paste, line)
    except UsageError as error:
        raise UsageError(*_printable_notes([str(error)], Redactor(paste.named[:_MOST_SECRETS]))) from None
    except RecursionError:
        raise UsageError("a value in this launch is nested too deeply") from None


def _convert(raw: bytes, reported: Reported, paste: Paste, line: int | None) -> Imported:
    """Choose a launch in the text, and build its scenario and notes."""
    text = paste.text = read_text(io.BytesIO(raw))
    chosen = choose(text, paste, line)
    launch, flags = chosen.launch, chosen.flags
    environment.reconcile(text, launch, paste)
    redactor = _redactor_for([*paste.named, *texts(flags)])
    legacy_flags.update(flags, launch)
    server = Builder(launch, redactor).server(flags)
    with text_stream(io.BytesIO(raw), "replace") as as_pasted:
        sent, unread = requests.choose(as_pasted.read(), text)
    if sent:
        requests.address_adapter(sent, flags.get("lora-modules"))
    dumped, not_taken = dumps.request_of(reported, sent)
    unread += not_taken
    rest = requests.blocks(sent, dumped, reported, server.get("max_model_len"))
    if redactor.data([block for _, block in rest]) != [block for _, block in rest]:
        launch.cautions.append("a secret in the request was masked; put it back if it matters")
    left_out = _printable_notes([*launch.left_out, *(sent.left_out if sent else ()), *unread], redactor)
    own = [*(sent.cautions if sent else ()), *requests.failure_cautions(reported, text)]
    cautions = _printable_notes([*hazards(server), *launch.cautions, *own], redactor)
    name = re.sub(r"[^a-z\d.]+", "-", PurePosixPath(server["model"]).name.lower()).strip("-.")[:60]
    body = _dump({"name": name or "imported", "server": server})
    body += "".join(f"# {comment}\n{_dump(redactor.data(block))}" for comment, block in rest)
    header = _comments("Caution", cautions) + _comments("Left out", left_out)
    return Imported(header + body, left_out, cautions)


def _redactor_for(named_values: list[tuple[str, str]]) -> Redactor:
    """Return a redactor that masks the secrets among these values. Raise UsageError if there are too many."""
    secrets = {(name, value) for name, value in named_values if is_secret(name, value) and not UNRESOLVED.search(value)}
    if len(secrets) > _MOST_SECRETS:
        raise UsageError("this holds too many secrets", cure="paste only the launch")
    return Redactor(sorted(secrets))


def _dump(data: dict[str, Any]) -> str:
    """Return the data as YAML, with each unresolved variable written as `${NAME}`."""

    def written(references: str) -> str:
        """Return the data as YAML. `references` is what replaces each unresolved variable, with its name as group 1."""
        yaml = YAML()
        text = io.StringIO()
        yaml.width = 2**20
        yaml.indent(sequence=4, offset=2)
        filled = map_text(escaped(data), lambda value: UNRESOLVED.sub(references, value))
        yaml.dump(_inline_lists(quoted(filled)), text)
        return text.getvalue()

    parse_document(written(r"\1"), "the imported scenario", {})  # checks the size limits of a scenario file
    return written(r"${\1}")


def _inline_lists(data: Any, key: str = "") -> Any:
    """Mark each list, except volumes and lists of mappings, to be written on one line."""
    if isinstance(data, dict):
        return {name: _inline_lists(value, name) for name, value in data.items()}
    if isinstance(data, list) and key != "volumes" and not any(isinstance(item, dict) for item in data):
        data = CommentedSeq(data)
        data.fa.set_flow_style()
    return data


def _printable_notes(notes: Iterable[str], redactor: Redactor) -> tuple[str, ...]:
    """Return each note once, as one printable line without secrets."""

    def masked(match: re.Match[str]) -> str:
        return match[1] + match[2] + MASK if is_secret(match[1], match[3]) else match[0]

    shown = []
    for note in dict.fromkeys(notes):
        text = UNRESOLVED.sub(lambda match: f"${match[1] or '(...)'}", note)
        text = redactor.text(text)[: 4 * _LONGEST_NOTE].replace(OPEN, "").replace(CLOSE, "")
        text = re.sub(r"(--[\w-]+(?= )|\b[\w-]+(?==))([ =])([^\s`-][^\s`]*)", masked, text)
        text = "".join(char if char.isprintable() else " " for char in text)
        shown.append(shortened(text, _LONGEST_NOTE))
    return tuple(dict.fromkeys(shown))


def _comments(title: str, notes: tuple[str, ...]) -> str:
    """Format notes as a block of YAML comments under a title."""
    wrapper = textwrap.TextWrapper(120, "# - ", "#   ", break_long_words=False, break_on_hyphens=False)
    return "".join(f"{line}\n" for line in [f"# {title}:", *map(wrapper.fill, notes)]) if notes else ""
