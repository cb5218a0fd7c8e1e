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
    """Convert a pasted bug report into a scenario. `reported` is the failure that its log shows, if any.

    `line` chooses one of several launches. Raise UsageError, with secrets masked, if there is no usable launch.
    """
    paste = Paste()
    try:
        return _convert(raw, reported, paste, line)
    except UsageError as error:
        raise UsageError(*_printable_notes([str(error)], Redactor(paste.named[:_MOST_SECRETS]))) from None
    except RecursionError:
        raise UsageError("a value in this launch is nested too deeply") from None


def _convert(raw: bytes, reported: Reported, paste: Paste, line: int | None) -> Imported:
    """Choose a launch and a request in a paste, and write them as a scenario's YAML, with notes as comments on top.

    `reported` is the failure that the paste shows. `paste` starts empty, and collects all that is found, so that the
    caller can mask its secrets in an error. `line` chooses one of several launches. Secrets are masked.
    """
    text = paste.text = read_text(io.BytesIO(raw))
    chosen = choose(text, paste, line)
    launch, flags = chosen.launch, chosen.flags
    environment.reconcile(text, launch, paste)
    redactor = _redactor_for([*paste.named, *texts(flags)])
    legacy_flags.update(flags, launch)
    server = Builder(launch, redactor).server(flags)
    # Decode the paste again, since `text` has had its punctuation tidied, which would change a prompt.
    with text_stream(io.BytesIO(raw), "replace") as as_pasted:
        request, request_notes = requests.choose(as_pasted.read(), text)
    if request:
        requests.address_adapter(request, flags.get("lora-modules"))
    request_from_dump, dump_notes = dumps.request_of(reported, request)
    request_notes += dump_notes
    commented_blocks = requests.blocks(request, request_from_dump, reported, server.get("max_model_len"))
    blocks = [block for _, block in commented_blocks]
    if redactor.data(blocks) != blocks:
        launch.cautions.append("a secret in the request was masked; put it back if it matters")
    left_out = _printable_notes([*launch.left_out, *(request.left_out if request else ()), *request_notes], redactor)
    request_cautions = [*(request.cautions if request else ()), *requests.failure_cautions(reported, text)]
    cautions = _printable_notes([*hazards(server), *launch.cautions, *request_cautions], redactor)
    # The scenario is named after the last part of the model.
    name = re.sub(r"[^a-z\d.]+", "-", PurePosixPath(server["model"]).name.lower()).strip("-.")[:60]
    body = _dump({"name": name or "imported", "server": server})
    body += "".join(f"# {comment}\n{_dump(redactor.data(block))}" for comment, block in commented_blocks)
    header = _comments("Caution", cautions) + _comments("Left out", left_out)
    return Imported(yaml=header + body, left_out=left_out, cautions=cautions)


def _redactor_for(named_values: list[tuple[str, str]]) -> Redactor:
    """Return a redactor that masks the secrets among these values. Raise UsageError if there are too many."""
    secrets = {(name, value) for name, value in named_values if is_secret(name, value) and not UNRESOLVED.search(value)}
    if len(secrets) > _MOST_SECRETS:
        raise UsageError("this holds too many secrets", cure="paste only the launch")
    return Redactor(sorted(secrets))


def _dump(data: dict[str, Any]) -> str:
    """Return the data as YAML, with each variable that the paste does not set written as `${NAME}`.

    Raise an error if it exceeds the size limits of a scenario file.
    """

    def written(replacement: str) -> str:
        """Return the data as YAML, with the marker of each unset variable replaced by `replacement`.

        That is a template for `re.sub`, in which group 1 is the variable's name.
        """
        yaml = YAML()
        text = io.StringIO()
        yaml.width = 2**20
        yaml.indent(sequence=4, offset=2)
        filled = map_text(escaped(data), lambda value: UNRESOLVED.sub(replacement, value))
        yaml.dump(_inline_lists(quoted(filled)), text)
        return text.getvalue()

    # Check the limits with the bare names, since the parser would want a value for each `${NAME}`.
    parse_document(written(r"\1"), "the imported scenario", {})
    return written(r"${\1}")


def _inline_lists(data: Any, key: str = "") -> Any:
    """Return the data with its lists marked to be written on one line of YAML, except volumes and lists of mappings.

    `key` is the key that the data is under.
    """
    if isinstance(data, dict):
        return {name: _inline_lists(value, name) for name, value in data.items()}
    if isinstance(data, list) and key != "volumes" and not any(isinstance(item, dict) for item in data):
        data = CommentedSeq(data)
        data.fa.set_flow_style()
    return data


def _printable_notes(notes: Iterable[str], redactor: Redactor) -> tuple[str, ...]:
    """Return each note once, as one short printable line without secrets.

    The marker of an unset variable is shown as `$NAME`, and that of a command's output as `$(...)`.
    """

    def masked(match: re.Match[str]) -> str:
        """Return a match of `--flag value` or `NAME=value`, with the value masked if it is a secret."""
        name, separator, value = match.groups()
        return name + separator + MASK if is_secret(name, value) else match[0]

    shown = []
    for note in dict.fromkeys(notes):
        text = UNRESOLVED.sub(lambda match: f"${match[1] or '(...)'}", note)
        # This first, generous cut only bounds the work below. OPEN and CLOSE are what is left of a broken marker.
        text = redactor.text(text)[: 4 * _LONGEST_NOTE].replace(OPEN, "").replace(CLOSE, "")
        text = re.sub(r"(--[\w-]+(?= )|\b[\w-]+(?==))([ =])([^\s`-][^\s`]*)", masked, text)
        text = "".join(char if char.isprintable() else " " for char in text)
        shown.append(shortened(text, _LONGEST_NOTE))
    return tuple(dict.fromkeys(shown))


def _comments(title: str, notes: tuple[str, ...]) -> str:
    """Format notes as a block of YAML comments under a title."""
    wrapper = textwrap.TextWrapper(120, "# - ", "#   ", break_long_words=False, break_on_hyphens=False)
    return "".join(f"{line}\n" for line in [f"# {title}:", *map(wrapper.fill, notes)]) if notes else ""
