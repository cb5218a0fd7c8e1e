"""The passes over what is sent: fewer parts, smaller numbers, and fewer options."""

from collections.abc import Iterator, Sequence
from typing import Any

from harness.base.terms import Symptom
from harness.base.text import count_of
from harness.commands.reduce.candidate import Candidate, Place, Try, traffic_places
from harness.commands.reduce.reducer import Reducer
from harness.scenario.workload import parts_of

_SIZES = ("requests", "duration", "concurrency", "prompt_tokens", "max_tokens", "turns", "shared_prefix", "prompt")
_NO_OPTIONS = {*_SIZES, "messages", "replay", "only", "script"} - {"shared_prefix"}
_LONG_LITERAL = 500  # characters. A shorter prompt is easier to read than a generated one
_EACH_UP_TO = 8  # every number up to this is tried, and then each power of two
_MOST_ROUNDS = 3  # of the passes, each on another server, where some servers do not have the fault


def reduce_traffic(reducer: Reducer, needs: list[str]) -> None:
    """Run the passes over the traffic, and fill `needs` with the options without which the request is served."""
    for _ in range(_MOST_ROUNDS):
        fewer_parts(reducer)
        _smaller_numbers(reducer)
        fewer_options(reducer)
        can_fail = reducer.shows_failure()
        needs[:] = dict.fromkeys(_name(place) for place in _options(reducer) if _is_needed(reducer, place))
        if can_fail:
            return


def fewer_parts(reducer: Reducer) -> None:
    """Keep the fewest parts of `steps` or `mix`. A single part becomes the workload itself."""
    start = reducer.best
    request, workload = start.point.request, start.point.workload
    place, parts = ("workload", "steps" if workload.steps else "mix"), workload.steps or workload.mix
    if not parts or start.is_on_axis(place):  # an axis names its part by number
        return

    def keeping(kept: Sequence[int]) -> Try:
        label = f"{len(kept)} of {count_of(len(parts), 'part')}"
        some = start.changed({place: [parts[number] for number in kept]}) if kept else None
        if some and len(kept) == 1:
            blocks = (block.model_dump(mode="json") for block in next(parts_of(request, some.point.workload)))
            return label, start.changed(dict(zip([("request",), ("workload",)], blocks, strict=True))) or some
        return label, some

    reducer.fewest(range(len(parts)), keeping)
    if reducer.best != start:
        fewer_parts(reducer)


def _smaller_numbers(reducer: Reducer) -> None:
    """Lower all the counts and lengths together, which takes one boot, and then each that can go further."""
    reducer.smallest(_capped(reducer.best, _sizes(reducer.best)))
    for name in _SIZES:
        if sizes := {place: size for place, size in _sizes(reducer.best).items() if place[-1] == name}:
            reducer.smallest(_capped(reducer.best, sizes))


def _sizes(candidate: Candidate) -> dict[Place, float]:
    """Return each count and length that can be lowered."""
    found: dict[Place, float] = {}
    request, workload = candidate.point.request, candidate.point.workload
    unused = {"max_tokens": request.api == "embeddings", "prompt_tokens": request.is_literal}
    for place, value in traffic_places(candidate.data()):
        if place[-1] not in _SIZES or candidate.is_on_axis(place):
            continue
        if place[0] == "request" and (workload.replay or unused.get(str(place[-1]))):
            continue
        if place[-1] == "prompt":
            value = len(value) if len(str(value)) > _LONG_LITERAL else None
        elif place == ("request", "prompt_tokens"):
            value = request.longest
        if size := value["max"] if isinstance(value, dict) else value:
            found[place] = size
    return found


def _capped(candidate: Candidate, sizes: dict[Place, float]) -> Iterator[Try]:
    """Yield the case with these sizes at most 1, at most 2, and so on."""
    for most in (*range(1, _EACH_UP_TO), *(_EACH_UP_TO << shift for shift in range(24))):
        if not (over := [place for place, size in sizes.items() if size > most]):
            return
        values = {place: candidate.at(place)[:most] if place[-1] == "prompt" else most for place in over}
        names = dict.fromkeys(str(place[-1]) for place in over)
        yield f"{' and '.join(names)} {most}", candidate.changed(values)


def fewer_options(reducer: Reducer) -> None:
    """Keep the fewest options. One that is dropped gets its default."""
    start, options = reducer.best, _options(reducer)

    def keeping(kept: Sequence[Place]) -> Try:
        label = f"only {', '.join(map(_name, kept))} of its options" if kept else "no options"
        return label, start.changed({}, [place for place in options if place not in kept])

    reducer.fewest(options, keeping)


def _options(reducer: Reducer) -> list[Place]:
    """Return the place of each option of the traffic that does not have its default."""
    best, found = reducer.best, list[Place]()
    given: dict[str, Any] = best.point.model_dump(mode="json", exclude_defaults=True)
    for place, value in traffic_places(given):
        if place[-1] == "extra_body":
            found += [(*place, key) for key in value]
        elif (place[-1] in {"prompt", "messages"} and len(str(value)) > _LONG_LITERAL) or (
            place[-1] not in _NO_OPTIONS and (place[-1] != "api" or value == "chat")
        ):
            found.append(place)
    if reducer.retester.case.failure.symptom != Symptom.WRONG_OUTPUT:
        found += [("checks", name) for name in given.get("checks", ())]
    return [place for place in found if not best.is_on_axis(place)]


def _is_needed(reducer: Reducer, place: Place) -> bool:
    """Return True if the best case was seen to be served without this one option."""
    without = reducer.best.changed({}, [place])
    return any(candidate == without and reducer.is_cured(found) for candidate, found in reducer.tried)


def _name(place: Place) -> str:
    return str(place[-1])
