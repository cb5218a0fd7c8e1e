"""`crashladder check`."""

import json
import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import harness
from harness.base.errors import UsageError
from harness.base.text import count_of, show_settings, show_value
from harness.cli.options import MAIN, AsJson, Launcher, RuntimeName, Scenarios, Settings
from harness.cli.shared import apply_site, load, parse_settings, require_honoured
from harness.cli.terminal import out

if TYPE_CHECKING:
    from harness.commands.check import CheckedLaunch

Strict = Annotated[bool, MAIN.switch("--strict", "Exit with 1 on a warning, and 125 if a model's config is unread.")]


def check(
    paths: Scenarios,
    settings: Settings = None,
    strict: Strict = False,
    as_json: AsJson = False,
    runtime: RuntimeName = None,
    launcher: Launcher = None,
) -> None:
    """Find a scenario's mistakes and show its launch, without starting a server.

    It also warns of flags and limits that do not fit.
    With a folder or several files, a mistake in one does not stop the others, and the JSON is a list.
    """
    site = apply_site()
    from harness.rulings.status import exit_status, of_check

    require_honoured(settings, runtime)
    examine = partial(harness.check, runtime=runtime, launcher=launcher or site.launcher)
    if len(paths) == 1 and not paths[0].is_dir():
        checks = [examine(load(paths[0], settings))]
        out(checks[0].model_dump_json(indent=2) if as_json else render_check(checks[0]))
    else:
        checks, mistakes = _check_each(paths, settings, examine)
        out(_as_json_list(checks) if as_json else _render_several(checks, len(mistakes)))
        if mistakes:
            raise UsageError("\n".join(mistakes))
    if strict:
        warnings = sum(len(each.warnings) for each in checks)
        unread = sum(len(each.unread) for each in checks)
        raise typer.Exit(exit_status(of_check(warnings, unread)))


def render_check(check: "harness.Check") -> str:
    """Return what `check` prints: each launch with its limits, then the warnings and notes."""
    opening = f"{check.scenario} is valid."
    for axis, rungs in check.ladder.items():
        opening += f" Its ladder is {axis}: {', '.join(map(show_value, rungs))}."
    paragraphs = [opening, *map(_render_launch, check.launches)]
    for warning in check.warnings:
        message = textwrap.fill(f"warning: {warning.message} Ways out:", 100)
        paragraphs.append("\n  - ".join([message, *warning.ways_out]))
    paragraphs += [f"not checked: could not read the config of {model}: {why}" for model, why in check.unread.items()]
    paragraphs += [f"note: {note}" for note in check.notes]
    return "\n\n".join(paragraphs)


def _render_launch(launch: "CheckedLaunch") -> str:
    """Return the text that `check` prints for one launch: its command, and its limits on a request's length.

    The limits are those of the server, the target model and the draft, each with its source, where that is known.
    """
    heading = f"Launch with {show_settings(launch.variant)}:" if launch.variant else "Launch:"
    lines = [heading, launch.command]
    limits = {"served": launch.served_limit, "target": launch.target_limit, "draft": launch.draft_limit}
    for name, limit in limits.items():
        if limit:
            source = f" ({launch.derived_from[name]})" if name in launch.derived_from else ""
            lines.append(f"{name} limit: {limit}{source}")
    return "\n  ".join(lines)


def _as_json_list(checks: list["harness.Check"]) -> str:
    return json.dumps([each.model_dump(mode="json") for each in checks], indent=2)


def _check_each(
    paths: list[Path], settings: list[str] | None, examine: Callable[["harness.Scenario"], "harness.Check"]
) -> tuple[list["harness.Check"], list[str]]:
    """Check each scenario in some files and folders. Return the results of the valid ones, and the others' errors.

    `settings` are the values of `--set`, and `examine` checks one loaded scenario.
    """
    from harness.commands.suite.selection import select

    checks, mistakes = [], []
    # Load the scenarios as a suite would. Shard 1 of 1 is all of them.
    for file in select(paths, parse_settings(settings), tags=(), skip=(), shard=(1, 1)):
        if file.scenario is None:
            mistakes.append(file.error)
            continue
        try:
            checks.append(examine(file.scenario))
        except UsageError as error:
            mistakes.append(f"{file.name}: {str(error).removeprefix(f'{file.name}: ')}")
    return checks, mistakes


def _render_several(checks: list["harness.Check"], invalid: int) -> str:
    warned = sum(bool(each.warnings) for each in checks)
    total = f"{count_of(len(checks) + invalid, 'scenario')}: {invalid} not valid, {warned} with warnings."
    return "\n\n".join([*map(render_check, checks), total])
