"""What a report says of a case that `reduce` made: what it needs, how much smaller it is, and each step."""

from collections.abc import Callable, Iterator

from harness.base.terms import Likeness
from harness.base.text import Quote, count_of, show_duration
from harness.logs.bug import Bug
from harness.records.followups import Effect, Reduction, Setting, Size
from harness.records.result import Result
from harness.report.tables import Table
from harness.report.wording import listed, root_error
from harness.scenario import axes
from harness.scenario.schema import Scenario

SECURITY = (
    "One ordinary request from any client stops this server, which may be a denial of service. Before you post this, "
    "read vLLM's security policy, which asks for a private report: https://github.com/vllm-project/vllm/security/policy"
)
_MOST_STEPS = 60
_RESULTS = {Effect.SAME_FAILURE: "still fails", Effect.SERVED: "is served", Effect.OTHER_FAILURE: "fails another way"}


def remarks(result: Result, quote: Quote) -> Iterator[str]:
    """Say what a reduced case needs, and how far it is known to be the bug that was reduced."""
    if not (found := result.reduction):
        return
    failure = result.findings[0].failure
    if not (failure and result.shows_reduced_bug):
        yield f"This case was reduced from a failure that it did not show: {root_error(found.failure, quote)}."
        return
    if needs_private_report(result):
        yield SECURITY
    yield from _needs(found, result, quote)
    stood = [step.likeness for step in found.steps if step.effect == Effect.SAME_FAILURE]
    if stood and Likeness.UNKNOWN in (*stood, Bug(found.failure).likeness(failure)):
        what = "device faults" if failure.is_device_fault else "failures"
        yield f"The logs cannot tell two such {what} apart, so a step stood only if it kept where the failure begins."
    if not found.complete:
        yield "Not every step was tried, so a smaller case may fail too."


def _needs(found: Reduction, result: Result, quote: Quote) -> Iterator[str]:
    """Name the request's options and the server's settings without which a reduced case did not fail."""
    # A hunt does not know the failure's rate while it reduces, so its few passes may have been luck.
    may_be_luck = found.hunted and any(case and case.by_chance for case in result.cases)
    if found.needs_options and not may_be_luck:
        temperature = result.settings["request"].get("temperature")
        names = sorted(found.needs_options, key=lambda name: name == "temperature")
        yield f"The request needs {_all_of([_option(name, temperature, quote) for name in names])}."
    if found.needs_settings:
        yield f"The server needs {_all_of(list(map(quote, found.needs_settings)))}."


def needs_private_report(result: Result) -> bool:
    """Return True if a run's case comes from a hunt, and so may be unpublished, and lets one request stop a server."""
    return bool(result.reduction and result.reduction.hunted and result.shows_reduced_bug) and _is_denial(result)


def _is_denial(result: Result) -> bool:
    """Return True if a run's failure takes one request, and leaves the server unable to serve."""
    case = result.cases[0]
    axis = result.findings[0].axis
    if case is None or case.at_boot or case.history or not case.failure.fatal:
        return False
    workload = axes.point_at(Scenario.model_validate(result.settings), case.failing.settings(axis)).workload
    return workload.is_one_request


def _all_of(names: list[str]) -> str:
    """Join names as in "a, b and c"."""
    return " and ".join(filter(None, (listed(names[:-1]), names[-1])))


def _option(name: str, temperature: float | None, quote: Quote) -> str:
    return "a temperature above 0" if name == "temperature" and temperature != 0 else quote(name)


def _gpus(size: Size) -> str:
    return str(size.gpus) if size.gpus else f"none, {count_of(size.ranks, 'CPU rank')}"


def _bytes(size: Size) -> str:
    """Return how much a case downloads, in GB, MB or kB, or "" if that is not known."""
    if size.download_bytes is None:
        return ""
    unit, name = next((each for each in ((1e9, "GB"), (1e6, "MB")) if size.download_bytes >= each[0]), (1e3, "kB"))
    return f"{size.download_bytes / unit:.1f} {name}"


_FIGURES: dict[str, Callable[[Size], str]] = {
    "GPUs": _gpus,
    "Download": _bytes,
    "Layers": lambda size: str(size.layers or ""),
    "Experts": lambda size: str(size.experts or ""),
    "Prompt tokens": lambda size: str(size.prompt_tokens or ""),
    "Boot time": lambda size: show_duration(size.boot_seconds) if size.boot_seconds else "",
}


def before_and_after(found: Reduction) -> Table:
    """Return the table of what the original case took, and what the reduced one takes."""
    sizes = {"Before": found.before, "After": found.after}
    rows = [[name, *(show(size) for show in _FIGURES.values())] for name, size in sizes.items()]
    return Table(["Reduced", *_FIGURES], rows).without_empty_columns()


def lines(found: Reduction) -> Iterator[str]:
    """Yield the same figures for a terminal."""
    table = before_and_after(found)
    if not any(step.effect == Effect.SAME_FAILURE for step in found.steps):
        yield f"Not reduced: no smaller case failed in {count_of(found.boots, 'boot')}."
        return
    yield f"Reduced in {count_of(found.boots, 'boot')}, before the run that confirms it:"
    for name, before, after in list(zip(table.header, *table.rows, strict=True))[1:]:
        yield f"  {name}: {before or 'unknown'} -> {after or 'unknown'}"


def steps_tried(found: Reduction, quote: Quote) -> Table:
    """Return the table of the steps that were tried. If there are many, most of those that were served are left out."""
    steps = found.steps
    if len(steps) > _MOST_STEPS:
        steps = [step for step in steps if step.effect != Effect.SERVED or step.name.startswith("without")]

    def result(step: Setting) -> str:
        why = root_error(step.failure, quote) if step.failure else quote(step.detail)
        return ": ".join(filter(None, (_RESULTS.get(step.effect, "could not be tested"), why)))

    stood = frozenset(n for n, step in enumerate(steps[:_MOST_STEPS]) if step.effect == Effect.SAME_FAILURE)
    return Table(["Step", "The case then"], [[quote(step.name), result(step)] for step in steps[:_MOST_STEPS]], stood)
