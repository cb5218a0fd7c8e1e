"""`crashladder check`."""

import json
import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import harness
from harness.base.errors import UsageError
from harness.base.text import count_of, show_settings, show_value
from harness.cli.shared import (
    AsJson,
    Launcher,
    RuntimeName,
    Scenarios,
    Settings,
    apply_site,
    load,
    option,
    parse_settings,
    require_honoured,
)
from harness.cli.terminal import out


def render_check(check: "harness.Check") -> str:
    """Return what `check` prints: each launch with its limits, then the warnings and notes."""
    paragraphs = [f"{check.scenario} is valid."]
    for axis, rungs in check.ladder.items():
        paragraphs[0] += f" Its ladder is {axis}: {', '.join(map(show_value, rungs))}."
    for launch in check.launches:
        lines = [f"Launch{' with ' + show_settings(launch.variant) if launch.variant else ''}:", launch.command]
        limits = {"served": launch.served_limit, "target": launch.target_limit, "draft": launch.draft_limit}
        for name, limit in limits.items():
            source = f" ({launch.derived_from[name]})" if name in launch.derived_from else ""
            lines += [f"{name} limit: {limit}{source}"] if limit else []
        paragraphs.append("\n  ".join(lines))
    for warning in check.warnings:
        ways_out = [f"  - {way}" for way in warning.ways_out]
        paragraphs.append("\n".join([textwrap.fill(f"warning: {warning.message} Ways out:", 100), *ways_out]))
    paragraphs += [f"not checked: could not read the config of {model}: {why}" for model, why in check.unread.items()]
    return "\n\n".join(paragraphs + [f"note: {note}" for note in check.notes])


def check(
    paths: Scenarios,
    runtime: RuntimeName = None,
    settings: Settings = None,
    launcher: Launcher = None,
    strict: Annotated[bool, option("Exit with 1 on a warning, and 125 without a config.", None, "--strict")] = False,
    as_json: AsJson = False,
) -> None:
    """Validate scenarios, show the exact launch, and warn of flags and limits that do not fit. Starts nothing.

    With a folder or several files, a mistake in one does not stop the others, and the JSON is a list.
    """
    site = apply_site()
    from harness.rulings.status import exit_status, of_check

    require_honoured(settings, runtime)
    examine = partial(harness.check, runtime=runtime, launcher=launcher or site.launcher)
    mistakes: list[str] = []
    if len(paths) == 1 and not paths[0].is_dir():
        checks = [examine(load(paths[0], settings))]
        out(checks[0].model_dump_json(indent=2) if as_json else render_check(checks[0]))
    else:
        checks, mistakes = _check_each(paths, settings, examine)
        as_data = [each.model_dump(mode="json") for each in checks]
        out(json.dumps(as_data, indent=2) if as_json else _render_several(checks, len(mistakes)))
    if mistakes:
        raise UsageError("\n".join(mistakes))
    if strict:
        warnings, unread = sum(len(each.warnings) for each in checks), sum(len(each.unread) for each in checks)
        raise typer.Exit(exit_status(of_check(warnings, unread)))


def _check_each(
    paths: list[Path], settings: list[str] | None, examine: Callable[["harness.Scenario"], "harness.Check"]
) -> tuple[list["harness.Check"], list[str]]:
    """Return the check of each valid scenario of a suite, and the mistakes of the others."""
    from harness.commands.suite.selection import select

    checks, mistakes = [], []
    for file in select(paths, parse_settings(settings), (), (), (1, 1)):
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
