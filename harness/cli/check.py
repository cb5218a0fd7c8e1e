"""`crashladder check`."""

import textwrap
from typing import Annotated

import typer

import harness
from harness.base.text import show_settings, show_value
from harness.cli.shared import (
    AsJson,
    Launcher,
    RuntimeName,
    ScenarioFile,
    Settings,
    apply_site,
    load,
    option,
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
    scenario: ScenarioFile,
    runtime: RuntimeName = None,
    settings: Settings = None,
    launcher: Launcher = None,
    strict: Annotated[bool, option("Exit with 1 on a warning, and 125 without a config.", None, "--strict")] = False,
    as_json: AsJson = False,
) -> None:
    """Validate a scenario, show the exact launch, and warn of limits that do not fit. Starts nothing."""
    site = apply_site()
    require_honoured(settings, runtime)
    found = harness.check(load(scenario, settings), runtime=runtime, launcher=launcher or site.launcher)
    out(found.model_dump_json(indent=2) if as_json else render_check(found))
    if strict:
        from harness.rulings.status import exit_status, of_check

        raise typer.Exit(exit_status(of_check(len(found.warnings), len(found.unread))))
