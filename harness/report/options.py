"""The options of a request, such as `top_k`, as a report names them."""

from harness.base.text import count_of, show_value
from harness.probe.lookalike import is_free_of_text
from harness.records.result import Finding
from harness.scenario.schema import Point
from harness.scenario.workload import Request, leaves
from harness.standalone.replayer.replay import Data

# These fields are the request's content, or say only how its reply travels.
_NO_OPTIONS = {"model", "prompt", "messages", "input", "cache_salt", "stream", "stream_options"}
_USUAL = {"temperature": 0, "ignore_eos": True}
_LONGEST_VALUE = 40
_HANG_UP = "hang_up_after"  # no field of a body, but what the client does


def named(body: Data) -> list[str]:
    """Return the options in a request's body as `name=value`, or by name alone if the value is long or has text."""
    return [_option(name, value) for name, value in body.items() if name not in _NO_OPTIONS]


def _option(name: str, value: object) -> str:
    """Return `name=value`, or only the name if the value is long or holds free text."""
    shown = show_value(value)
    return f"{name}={shown}" if len(shown) <= _LONGEST_VALUE and is_free_of_text(value) else name


def unusual(body: Data) -> list[str]:
    """Return the options that set a request apart from a greedy one of some length."""
    # Any `max_tokens` is usual. A hang-up is left out here only because it gets words of its own.
    usual = {name for name, value in _USUAL.items() if body.get(name) == value} | {"max_tokens", _HANG_UP}
    hang_up = [f"client hang-up after {count_of(body[_HANG_UP], 'token')}"] if body.get(_HANG_UP) else []
    return hang_up + named({name: value for name, value in body.items() if name not in usual})


def of_failing_request(finding: Finding, point: Point) -> Data:
    """Return the options, such as the temperature, that all the requests of a failing probe have in common.

    `point` is the scenario's settings for that probe. Of a shrunk replay, the copies with generated text are looked at.
    The options of any other replay, and of a script, are not known, so nothing is in common with them.
    """
    if finding.shrunk:
        requests = finding.shrunk.generated.requests if finding.shrunk.generated else []
        bodies = [sent["body"] for sent in requests if isinstance(sent.get("body"), dict)]
    else:
        bodies = [
            {} if workload.replay or workload.script else _options_of(request)
            for request, workload in leaves(point.request, point.workload)
        ]
    first, *others = bodies or [{}]
    return {name: value for name, value in first.items() if all(other.get(name) == value for other in others)}


def _options_of(request: Request) -> Data:
    """Return the options that a scenario's request sends, such as its temperature, and when its client hangs up."""
    hang_up = {_HANG_UP: request.hang_up_after} if request.hang_up_after else {}
    return {"temperature": request.temperature or 0} | request.extra_body | hang_up
