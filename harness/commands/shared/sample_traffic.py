"""The traffic of the default sample: that of a probe which passed, made fit to compare and cut to its time."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from harness.records.outcome import Outcome
from harness.records.result import SavedProbe
from harness.scenario import axes
from harness.scenario.schema import Point
from harness.scenario.workload import Request, Workload, leaves, only_waits, parts_of
from harness.standalone.replayer.scores import KEPT, places_for, tries_for
from harness.traffic.checks.consistent import why_not_comparable

Changes = dict[str, Any]  # settings, named as for --set

_LEAST_REPLY = 16  # tokens. A shorter reply says little of decoding
_LEAST_PROMPT = 64  # to which a prompt is cut for lack of time
_LEAST_REQUESTS = 4  # of a load that is cut


@dataclass(frozen=True)
class Passed:
    """A probe that has passed. Its point has a number for each length."""

    saved: SavedProbe
    point: Point
    outcome: Outcome
    is_near_failure: bool = False  # a longer prompt may fail, so no prefill of the sample may be longer either

    @property
    def has_short_reply(self) -> bool:
        """True if one of its replies is too short to say much of decoding."""
        return any(0 < request.generated < _LEAST_REPLY for _, request, _ in _parts(self.point))


@dataclass(frozen=True)
class Planned:
    """A sample, with the time that it should take."""

    saved: SavedProbe
    point: Point
    added: Changes  # with which a search sends its probes in the same way
    seconds: float
    is_cut: bool  # for lack of time


def plan_sample(passed: Passed, axis: str | None, *, inside: bool, part_of_length: float = 1) -> Planned:
    """Return the sample that a passing probe gives. `part_of_length` is how much of its lengths to keep.

    It has the probe's own lengths. With `inside`, its reply takes the place of the end of the prompt instead.
    """
    whole, added = _changed(passed.point, _to_compare(passed, axis, inside=inside))
    point, _ = _changed(whole, _lighter(whole, part_of_length))
    varied = axes.path_of(axis)[-1] if axis else None  # a search must not set it in any part, since parts inherit it
    added = {name: value for name, value in added.items() if axes.path_of(name)[-1] != varied}
    is_cut = longest_prompt(point) != longest_prompt(whole)
    return Planned(passed.saved, point, added, _seconds(passed, whole, point) * part_of_length, is_cut)


def _changed(point: Point, changes: Changes) -> tuple[Point, Changes]:
    """Return the point with these changes, and those that were made.

    If its checks forbid the shorter replies, those are left out, and if that is not enough, every shorter length.
    """

    def without(*kept_lengths: str) -> tuple[Point, Changes]:
        made = {name: value for name, value in changes.items() if not name.endswith(kept_lengths)}
        return axes.point_at(point, made), made

    with suppress(ValueError):
        return without()
    with suppress(ValueError):
        return without("max_tokens")
    return without("max_tokens", "prompt_tokens", "shared_prefix")


def longest_prompt(point: Point) -> int | None:
    """Return the most tokens of the generated prompts whose replies can be compared, or None if there are none."""
    comparable = (request for request, _ in leaves(point.request, point.workload) if not why_not_comparable(request))
    return max(filter(None, (request.longest for request in comparable)), default=None)


def _parts(point: Point) -> Iterator[tuple[str, Request, Workload]]:
    """Yield each part that sends something, after the start of the names of its settings."""

    def inside(start: str, request: Request, workload: Workload) -> Iterator[tuple[str, Request, Workload]]:
        key, written = ("steps", workload.steps) if workload.steps else ("mix", workload.mix)
        if not written:
            yield start, request, workload
        for index, blocks in enumerate(parts_of(request, workload)):
            if not only_waits(written[index]):
                yield from inside(f"{start or 'workload.'}{key}.{index}.", *blocks)

    return inside("", point.request, point.workload)


def _to_compare(passed: Passed, axis: str | None, *, inside: bool) -> Changes:
    """Return the settings that turn the check on, and make each reply greedy.

    With `inside`, no prefill is longer than the probe's prompt: the reply takes its room from that, and leaves some for
    a last draft. A literal prompt gives way to generated ones, since a difference must show with several.
    """
    changes: Changes = {"checks.consistent": True}
    for start, request, _ in _parts(passed.point):
        if not request.generated:
            continue
        own: Changes = {} if request.temperature == 0 else {"temperature": 0}
        if "temperature" in request.extra_body:
            own["extra_body.temperature"] = 0
        length = request.length
        may_be_replaced = not start and request.turns == 1 and axis not in {"prompt", "messages", "api"}
        if request.is_literal and may_be_replaced and (length := passed.outcome.prompt_tokens):
            own |= {"prompt_tokens": length, "prompt": None, "messages": None, "api": request.goes_to.name}
        room = (length or 0) + 1 - passed.point.server.k
        reply = min(_LEAST_REPLY, room // 2)
        is_short_chat = request.goes_to.takes == "messages" and room < 2 * _LEAST_PROMPT  # its template needs room
        if inside and reply > 0 and not (is_short_chat or (axis or "").endswith("max_tokens")):
            own |= {"max_tokens": reply, "prompt_tokens": room - reply}
        changes |= {start + name: value for name, value in own.items()}
    return changes


def _lighter(point: Point, part_of_length: float) -> Changes:
    """Return the settings that cut a load to two rounds of its requests, without waits, and shorten them."""
    changes: Changes = {}
    for start, request, workload in _parts(point):
        own: Changes = {"idle": 0} if workload.idle else {}
        most = max(2 * workload.concurrency, 2 * request.prefixes, _LEAST_REQUESTS)
        if (workload.duration or workload.requests > most) and not workload.replay:  # a replay takes no `requests`
            own |= {"duration": None, "requests": most}
        lengths = (
            ("prompt_tokens", request.longest, _LEAST_PROMPT),
            ("shared_prefix", request.shared_prefix, _LEAST_PROMPT // 2),
            ("max_tokens", request.generated, _LEAST_REPLY),
        )
        for name, tokens, least in lengths if part_of_length < 1 else ():
            if tokens and tokens > least:
                own[name] = max(int(tokens * part_of_length), least)
        changes |= {start + name: value for name, value in own.items()}
    return changes


def _seconds(passed: Passed, whole: Point, sample: Point) -> float:
    """Estimate a sample's time from that of its probe: its share of the requests, and a prefill for each place."""
    outcome = passed.outcome
    counts = [workload.total * request.turns for _, request, workload in _parts(sample)]
    requests = [request for _, request, _ in _parts(passed.point)]
    generated = sum(count * request.generated for count, request in zip(counts, requests, strict=True))
    sending = outcome.seconds * min(generated / (outcome.generated_tokens or 1), 1)
    replies = min(sum(counts), 2 * KEPT)
    tokens = replies * ((longest_prompt(whole) or outcome.prompt_tokens or 1) + sample.request.generated)
    one_prefill = min(outcome.first_token_seconds or sending, sending / sum(counts))  # under load, the first has a wait
    prefills = replies * places_for(tokens) * one_prefill
    return tries_for(tokens, replies) * (sending + prefills)
