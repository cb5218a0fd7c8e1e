"""The importer's entry point, which converts a paste into the YAML of a scenario."""

import io
import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from pydantic import ValidationError

from harness.base.credentials import is_secret
from harness.base.decoding import text_stream
from harness.base.errors import UsageError
from harness.base.redact import Redactor
from harness.importer import account, environment, failure, legacy_flags, output, pair, prose, version
from harness.importer.choose import choose
from harness.importer.commands import first_words, may_hold_a_credential
from harness.importer.hazards import hazards
from harness.importer.launch import UNRESOLVED, Candidate, Command, Paste, PastedLaunch, texts
from harness.importer.proposal import Proposal
from harness.importer.requests import choose as requests, clients, dumps
from harness.importer.requests.found import FoundRequest
from harness.importer.server import Builder
from harness.importer.text import in_lists_of, read_text
from harness.scenario.schema import OWN_KEYS, Server
from harness.scenario.section import first_cause

_MOST_SECRETS = 200  # each is looked for in every value


@dataclass(frozen=True)
class Imported:
    """An imported scenario, with notes on what was left out and on what the user should check."""

    yaml: str  # the scenario, with the notes as comments at its top
    left_out: tuple[str, ...]
    cautions: tuple[str, ...]


def convert(raw: bytes, line: int | None) -> Imported:
    """Convert a pasted bug report into a scenario. `line` chooses one of several launches.

    Raise UsageError, with secrets masked, if there is no usable launch.
    """
    paste = Paste()
    try:
        return _convert(raw, paste, line)
    except UsageError as error:
        raise UsageError(*output.printable([str(error)], Redactor(paste.named[:_MOST_SECRETS]))) from None
    except RecursionError:
        raise UsageError("a value in this launch is nested too deeply") from None


def _convert(raw: bytes, paste: Paste, line: int | None) -> Imported:
    """Write the launch, the request and the failure in a paste as a scenario, with notes on all the rest.

    `paste` starts empty, and collects all that is found, so that the caller can mask its secrets in an error.
    """
    text = paste.text = read_text(io.BytesIO(raw))
    halves = choose(paste, line)
    launch = halves[-1].launch
    version.choose(paste, launch)
    environment.reconcile([half.launch for half in halves], paste)
    redactor = _redactor_for([*paste.named, *texts([half.flags for half in halves])])
    server = server_of(halves, redactor)
    # Decode the paste again, since `text` has had its punctuation tidied, which would change a prompt.
    with text_stream(io.BytesIO(raw), "replace") as as_pasted:
        request, request_notes = requests.choose(as_pasted.read(), paste, halves[-1].flags.get("lora-modules"))
    setup = [command for half in halves for command in half.launch.setup] + version.installs(paste)
    commands = _unused_commands(paste, setup)
    client = clients.among(commands, launch)
    reported = failure.read(raw, paste, halves[-1].flags)
    from_dump, dump_notes = dumps.request_of(reported, request)
    proposal = Proposal(_checked(server), [*clients.cues(None if request else client), *prose.cues(paste)])
    proposal.fill(request, from_dump, reported, text)

    guesses = proposal.guesses | _server_guesses(launch, server)
    body = output.as_yaml({"name": name_after(server["model"]), "server": server}, guesses)
    body += (
        _setup(setup, launch, redactor) + _blocks(proposal, launch, redactor) + clients.offer(client, launch, redactor)
    )
    unused = [each for each in commands if each is not client]
    notes: list[PastedLaunch | FoundRequest] = [*(half.launch for half in halves), *filter(None, [request])]
    left_out = [note for each in notes for note in each.left_out] + request_notes + dump_notes + proposal.left_out()
    cautions = [*hazards(server), *(note for each in notes for note in each.cautions), *proposal.cautions]
    guessed = [f"{key[-1]} (line {at})" for key, at in guesses.items()]
    cautions += [f"these are guesses: {each}" for each in in_lists_of(6, guessed)]
    return with_notes(body, [*left_out, *account.notes(paste, unused)], cautions, redactor)


def with_notes(body: str, left_out: list[str], cautions: list[str], redactor: Redactor) -> Imported:
    """Return a scenario's YAML below its notes, which lose their secrets."""
    shown_left_out = output.printable(left_out, redactor)
    shown_cautions = output.printable(cautions, redactor)
    header = output.note_list("Caution", shown_cautions) + output.note_list("Left out", shown_left_out)
    return Imported(yaml=header + body, left_out=shown_left_out, cautions=shown_cautions)


def _unused_commands(paste: Paste, setup: list[Command]) -> list[Command]:
    """Return the commands of a paste that are neither in `setup`, nor a request, nor a line of an imported call."""
    in_setup = {(each.line, *each.words) for each in setup}
    return [
        each
        for each in paste.commands
        if not (each.line in paste.python or (each.line, *each.words) in in_setup or requests.sends(each))
    ]


def _redactor_for(named_values: list[tuple[str, str]]) -> Redactor:
    """Return a redactor that masks the secrets among these values. Raise UsageError if there are too many."""
    secrets = {(name, value) for name, value in named_values if is_secret(name, value) and not UNRESOLVED.search(value)}
    if len(secrets) > _MOST_SECRETS:
        raise UsageError("this holds too many secrets", cure="paste only the launch")
    return Redactor(sorted(secrets))


def server_of(halves: list[Candidate], redactor: Redactor) -> dict[str, Any]:
    """Return the `server` block of one launch, or of the two of a pair."""
    servers = []
    for half in halves:
        half.launch.version, half.launch.stated_version = halves[-1].launch.version, halves[-1].launch.stated_version
        legacy_flags.update(half.flags, half.launch)
        servers.append(Builder(half.launch, redactor).server(half.flags))
    return pair.joined(servers[0], servers[1], halves[0].launch.left_out) if servers[1:] else servers[0]


def _checked(server: dict[str, Any]) -> Server:
    try:
        return Server.model_validate(server)
    except ValidationError as error:
        raise UsageError(f"the settings of this launch do not go together: {first_cause(error)}") from None


def _server_guesses(launch: PastedLaunch, server: dict[str, Any]) -> dict[tuple[str, ...], int]:
    """Return the line of each guess that the `server` block has kept, by its path of keys."""
    guesses: dict[tuple[str, ...], int] = {}
    for name, line in launch.guesses.items():
        flag = name.partition(".")[0]
        if (key := OWN_KEYS.get(flag, flag)) in server:
            guesses["server", key] = line
        guesses |= {("server", block, flag): line for block in ("args", "env") if flag in server.get(block, ())}
    return guesses


def name_after(model: str) -> str:
    return re.sub(r"[^a-z\d.]+", "-", PurePosixPath(model).name.lower()).strip("-.")[:60] or "imported"


def _setup(commands: list[Command], launch: PastedLaunch, redactor: Redactor) -> str:
    """Return `server.setup` as a comment, since its commands are a stranger's."""
    if not commands:
        return ""
    named = ", ".join(dict.fromkeys(f"`{first_words(each.words)}` (line {each.line})" for each in commands))
    launch.cautions.append(f"server.setup is commented out; read it and turn it on, or the server lacks {named}")
    sources = list(dict.fromkeys(_as_setup(each, redactor) for each in commands))
    where = "" if launch.image or launch.version else " It needs server.image or server.vllm."
    intro = f"The paste runs this before the server. Read it, and remove the # from `setup` on.{where}\n"
    return output.commented(intro + output.as_yaml({"setup": sources}, {}), indent="  ")


def _as_setup(command: Command, redactor: Redactor) -> str:
    """Return a command without its secrets. One that may have any of an unknown form becomes one that fails."""
    if may_hold_a_credential(command.source):
        return f"false # line {command.line} may hold a credential; copy it from the paste"
    return output.masked(command.source, redactor)


def _blocks(proposal: Proposal, launch: PastedLaunch, redactor: Redactor) -> str:
    """Return the YAML of the blocks after `server`, each below its comment."""
    blocks = redactor.data(proposal.blocks)
    if blocks != proposal.blocks:
        launch.cautions.append("a secret in the request was masked; put it back if it matters")
    parts = []
    for name, block in blocks.items():
        if block or name == "ladder":
            parts.append(output.commented(proposal.comments.get(name, "")))
        if block:
            parts.append(output.as_yaml({name: block}, proposal.guesses))
    return "".join(parts)
