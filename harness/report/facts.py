"""Facts about a run that both the Markdown and the HTML report give."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from harness.base.privacy import Mask
from harness.base.text import Quote, count_of, show_duration, show_settings
from harness.records.result import Finding, Result
from harness.report.repro import copies, shell
from harness.report.repro.standalone import Standalone, standalone
from harness.report.wording import boots_used
from harness.runtime.traits import TRAITS
from harness.scenario.workload import FOR_GENERATION, Request

_PLAIN_URL = re.compile(r"https://[A-Za-z0-9./#-]{1,200}")  # safe to leave unquoted, so that it becomes a link


def mask_for(result: Result) -> Mask:
    """Return the mask that hides a run's secrets, host names and home folders."""
    return Mask(result.private, in_container=TRAITS[result.runtime].runs_image)


def standalone_launch(result: Result, finding: Finding) -> Standalone | None:
    """Return the launch that a finding shows, as its reader can run it, or None if the server was not ours."""
    launch = next((boot.launch for boot in result.boot_log if boot.boot == finding.boot), None)
    return standalone(launch, result, finding) if launch else None


def launch_of(result: Result, finding: Finding, width: int = 0, *, with_copies: bool = True) -> str:
    """Return the launch that a finding shows, in lines of `width`, or the user's own command if it was not ours.

    With `with_copies`, the commands that make its changed models and its patched vLLM come first.
    """
    if not (alone := standalone_launch(result, finding)):
        return finding.launch or ""
    mask = mask_for(result)
    first = copies.pasted(alone, mask) if with_copies else []
    each = [shell.joined(shell.portable(one.words(), mask), width) for one in (alone.launch, *alone.launch.workers)]
    return "\n".join([*first, *(each if len(each) == 1 else (f"# on node {n}\n{one}" for n, one in enumerate(each)))])


def copies_in_launch(finding: Finding, quote: Quote = str) -> Iterator[str]:
    """Name the changed copies that a finding's launch uses."""
    if made := finding.environment:
        for file in made.patches:
            yield f"vLLM with {quote(file.rpartition('/')[2])} applied"
        for model in (model for model in made.models if model.changes):
            yield f"the {model.role} with {quote(show_settings(model.changes))}"


def each_probe(result: Result, finding: Finding) -> str:
    """Return the request settings that all of a finding's probes share."""
    fixed = {**result.settings["request"], **result.settings["workload"]}
    fixed |= {f"checks.{name}": value for name, value in result.settings.get("checks", {}).items()}
    fixed = {name: finding.variant.get(name, value) for name, value in fixed.items()}
    left_out = {finding.axis}
    if fixed.get("replay"):  # its requests have their own options
        left_out.update(Request.model_fields, ["requests"])
    if fixed.get("api") == "embeddings":
        left_out.update(FOR_GENERATION)
    # The default of one request gives way to a concurrency or a duration.
    sends_more = finding.axis in {"concurrency", "duration"} or fixed.get("concurrency", 1) > 1 or fixed.get("duration")
    if fixed.get("requests") == 1 and sends_more:
        left_out.add("requests")
    return show_settings({name: value for name, value in fixed.items() if name not in left_out})


def about_the_run(result: Result, quote: Quote) -> Iterator[str]:
    """Yield the last lines of a report: the scenario, the effort, the version, and any warnings and notes."""
    description = result.settings.get("description")
    yield f"Scenario {quote(result.scenario)}" + ("" if description is None else f": {quote(description)}")
    yield from issue_of(result, quote)
    effort = f"{boots_used(result.boots, result.unused_spares)} and {count_of(result.probes, 'trial')}"
    yield f"{effort} in {show_duration(result.wall_seconds)}, from {result.started}"
    yield f"crashladder {result.version}, {result.runtime} runtime"
    yield from (f"Warning: {quote(warning)}" for warning in result.warnings)
    yield from (f"Note: {quote(note)}" for note in result.notes)


def issue_of(result: Result, quote: Quote) -> Iterator[str]:
    """Yield the line that links to the scenario's issue, if it has one."""
    if (issue := result.settings.get("issue")) is not None:
        yield f"Issue: {issue if _PLAIN_URL.fullmatch(issue) else quote(issue)}"


def vllm_versions(results: Iterable[Result]) -> list[str]:
    """Return the versions of vLLM that the servers of these runs reported."""
    return sorted({each.resolved["vllm"] for result in results for each in result.findings if "vllm" in each.resolved})


def read_log(folder: Path, boot: int | None, room: int) -> str:
    """Return about `room` bytes of a boot's log, from its start and its end. Return "" if it cannot be read."""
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
    gap = b"\n[... %d bytes left out ...]\n" % (size - len(head) - len(tail))
    return (head + gap + tail).decode(errors="replace")
