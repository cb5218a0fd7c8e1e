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
    "One ordinary request from any client stops this server, or makes it use memory out of bounds. That may be a "
    "denial of service, or a leak. Before you post this, read vLLM's security policy, which asks for a private report: "
    "https://github.com/vllm-project/vllm/security/policy"
)
_MOST_STEPS = 60
_RESULTS = {Effect.SAME_FAILURE: "still fails", Effect.SERVED: "is served", Effect.OTHER_FAILURE: "fails another way"}


def remarks(result: Result, quote: Quote) -> Iterator[str]:
    """Yield what a reduced case needs in order to fail, and how far it is known to be the bug that was reduced.

    A step of the reduction is kept, or "stands", if the smaller case still fails in the same way.
    """
    if not (reduction := result.reduction):
        return
    failure = result.findings[0].failure
    if not (failure and result.shows_reduced_bug):
        yield f"This case was reduced from a failure that it did not show: {root_error(reduction.failure, quote)}."
        return
    if needs_private_report(result):
        yield SECURITY
    yield from _needs(reduction, result, quote)
    likeness_of_kept_steps = [step.likeness for step in reduction.steps if step.effect == Effect.SAME_FAILURE]
    if likeness_of_kept_steps and Likeness.UNKNOWN in (
        *likeness_of_kept_steps,
        Bug(reduction.failure).likeness(failure),
    ):
        what = "device faults" if failure.is_device_fault else "failures"
        yield f"The logs cannot tell two such {what} apart, so a step stood only if it kept where the failure begins."
    if not reduction.complete:
        yield "Not every step was tried, so a smaller case may fail too."


def _needs(reduction: Reduction, result: Result, quote: Quote) -> Iterator[str]:
    """Name the request's options and the server's settings without which a reduced case did not fail."""
    # A hunt does not know the failure's rate while it reduces, so its few passes may have been luck.
    may_be_luck = reduction.hunted and any(case and case.by_chance for case in result.cases)
    if reduction.needs_options and not may_be_luck:
        # `_option` words a temperature that is not 0 as "a temperature above 0", and only quotes any other name.
        temperature = result.settings["request"].get("temperature")
        names = sorted(reduction.needs_options, key=lambda name: name == "temperature")  # temperature goes last
        yield f"The request needs {_all_of([_option(name, temperature, quote) for name in names])}."
    if reduction.needs_settings:
        yield f"The server needs {_all_of(list(map(quote, reduction.needs_settings)))}."


def needs_private_report(result: Result) -> bool:
    """Return True if a run's case comes from a hunt, and so may be unpublished, and lets one request harm a server."""
    return bool(result.reduction and result.reduction.hunted and result.shows_reduced_bug) and _is_harmful(result)


def _is_harmful(result: Result) -> bool:
    """Return True if one request leaves the server unable to serve, or makes it use memory out of bounds."""
    case = result.cases[0]
    axis = result.findings[0].axis
    if case is None or case.at_boot or case.history or not (case.failure.fatal or case.failure.tensor):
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
    for unit, name in ((1e9, "GB"), (1e6, "MB")):
        if size.download_bytes >= unit:
            return f"{size.download_bytes / unit:.1f} {name}"
    return f"{size.download_bytes / 1e3:.1f} kB"


_FIGURES: dict[str, Callable[[Size], str]] = {
    "GPUs": _gpus,
    "Download": _bytes,
    "Layers": lambda size: str(size.layers or ""),
    "Experts": lambda size: str(size.experts or ""),
    "Prompt tokens": lambda size: str(size.prompt_tokens or ""),
    "Boot time": lambda size: show_duration(size.boot_seconds) if size.boot_seconds else "",
}


def before_and_after(reduction: Reduction) -> Table:
    """Return the table of what the original case took, and what the reduced one takes."""
    sizes = {"Before": reduction.before, "After": reduction.after}
    rows = [[name, *(show(size) for show in _FIGURES.values())] for name, size in sizes.items()]
    return Table(["Reduced", *_FIGURES], rows).without_empty_columns()


def lines(reduction: Reduction) -> Iterator[str]:
    """Yield the terminal's lines on a reduction: its boots, and each figure, such as the GPUs, before and after it."""
    table = before_and_after(reduction)
    if not any(step.effect == Effect.SAME_FAILURE for step in reduction.steps):
        yield f"Not reduced: no smaller case failed in {count_of(reduction.boots, 'boot')}."
        return
    yield f"Reduced in {count_of(reduction.boots, 'boot')}, before the run that confirms it:"
    _, *figure_columns = zip(table.header, *table.rows, strict=True)  # the first column only names the rows
    for name, before, after in figure_columns:
        yield f"  {name}: {before or 'unknown'} -> {after or 'unknown'}"


def steps_tried(reduction: Reduction, quote: Quote) -> Table:
    """Return the table of a reduction's steps and their results. Those after which it still failed alike are bold.

    If there are too many, the steps that were served are left out, except those that took something away, whose names
    start with "without". The table is then cut to its limit.
    """
    steps = reduction.steps
    if len(steps) > _MOST_STEPS:
        steps = [step for step in steps if step.effect != Effect.SERVED or step.name.startswith("without")]

    def result(step: Setting) -> str:
        why = root_error(step.failure, quote) if step.failure else quote(step.detail)
        what = _RESULTS.get(step.effect, "could not be tested")
        return ": ".join(filter(None, (f"{what} on a server changed to recover" if step.is_hint else what, why)))

    bold_rows = frozenset(n for n, step in enumerate(steps[:_MOST_STEPS]) if step.effect == Effect.SAME_FAILURE)
    return Table(
        ["Step", "The case then"], [[quote(step.name), result(step)] for step in steps[:_MOST_STEPS]], bold_rows
    )
