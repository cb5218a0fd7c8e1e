"""What Markdown and HTML both say around their tables."""

import re
from pathlib import Path

from harness.base.privacy import Mask
from harness.base.text import Quote, show_settings
from harness.records.result import Finding, Result
from harness.report import wording
from harness.report.repro import shell
from harness.runtime.traits import TRAITS


def mask_for(result: Result) -> Mask:
    return Mask(result.private, in_container=TRAITS[result.runtime].runs_image)


def launch_of(result: Result, finding: Finding) -> str:
    """Return the launch that a finding shows, one flag to a line, or the user's own command if it was not ours."""
    launch = next((boot.launch for boot in result.boot_log if boot.boot == finding.boot), None)
    return shell.joined(shell.portable(launch.words(), mask_for(result))) if launch else finding.launch or ""


def each_probe(result: Result, finding: Finding) -> str:
    fixed = {**result.settings["request"], **result.settings["workload"]}
    fixed |= {f"checks.{name}": value for name, value in result.settings.get("checks", {}).items()}
    return show_settings({name: finding.variant.get(name, fixed[name]) for name in fixed if name != finding.axis})


def about_the_run(result: Result, quote: Quote) -> list[str]:
    settings = result.settings
    return [
        f"Scenario {quote(result.scenario)}"
        + (f": {quote(settings['description'])}" if "description" in settings else ""),
        *([f"Issue: {_link(settings['issue'], quote)}"] if "issue" in settings else []),
        f"{wording.effort(result)}, from {result.started}",
        f"crashladder {result.version}, {result.runtime} runtime",
        *(f"Warning: {quote(warning)}" for warning in result.warnings),
        *(f"Note: {quote(note)}" for note in result.notes),
    ]


def log_of(folder: Path, boot: int | None, room: int) -> str:
    """About `room` bytes of a boot's log: a little of its start, and its end. Empty if it is gone."""
    file = folder / "logs" / f"boot-{boot}" / "server.log"
    try:
        # In a folder from somebody else, a link could lead to any file of ours.
        if not file.resolve().is_relative_to(folder.resolve()):
            return ""
        with file.open("rb") as opened:
            size = file.stat().st_size
            if size <= room:
                return opened.read(room).decode(errors="replace")
            head = opened.read(room // 4).rpartition(b"\n")[0]
            opened.seek(size - room * 3 // 4)
            tail = opened.read(room).partition(b"\n")[2]
    except OSError:
        return ""
    return b"\n".join([head, b"[... %d bytes left out ...]" % (size - len(head) - len(tail)), tail]).decode(
        errors="replace"
    )


def _link(url: str, quote: Quote) -> str:
    return url if re.fullmatch(r"https://[A-Za-z0-9./#-]{1,200}", url) else quote(url)
