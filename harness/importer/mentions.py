"""Handles the images and flags that a paste names outside its launch."""

import re
from collections.abc import Iterator
from typing import Any

from harness.importer import captions, flags
from harness.importer.launch import PastedLaunch
from harness.releases import facts

_IMAGE = re.compile(
    r"(?<![\w./:@$-])(?:(?:[a-z\d][\w.-]{0,80}(?::\d{2,5})?/){1,4}[\w-]{0,40}vllm[\w-]{0,40}|vllm-(?:openai|node)[\w-]{0,40})"
    r"(?:@sha256:[\da-f]{64}|:(?!\d+\b(?!\.\d))\w(?:[\w.-]{0,126}\w)?)(?![\w$/{-])"
)
# The families of vLLM's flags that change how the engine runs. Other programs' flags are not worth a note.
_ENGINE_FLAG = re.compile(
    r"(?<![\w-])--(?:no[-_])?(?:spec(?:ulative)?|num[-_]spec\w*|max[-_](?:model|num|cudagraph)|(?:tensor|pipeline|data)[-_]"
    r"parallel|gpu[-_]mem\w*|kv|enforce|enable|disable(?![-_](?:tqdm|shuffle))|async|attention|compilation|block[-_]size|mamba|moe"
    r"|cudagraph|quantization|dtype|distributed|cpu[-_]offload|hf[-_]overrides|tp\b|pp(?=[ =]\d\b))(?:[-_][a-z\d]++)*+"
)
_LOG_LINE = re.compile(r"\b(?:INFO|WARNING|ERROR|DEBUG|\w{1,30}Error)\b|\[--")  # its flags are vLLM's own advice
_RUNS_RECIPE = re.compile(r"(?:run-recipe\.(?:sh|py)|sparkrun run) [^`]*")
_PER_NOTE = 6
_MOST = 60


def reconcile(lines: list[str], launch: PastedLaunch, given: dict[str, Any], others: list[PastedLaunch]) -> None:
    """Give the launch the image that is named beside it, and note the images and flags that it does not have.

    `given` has the launch's flags, and `others` the other launches in the paste.
    """
    _read_images(lines, launch, others)
    noted = "\n".join(launch.left_out + launch.cautions).replace("_", "-")
    missing: dict[str, str] = {}
    for number, flag in _found(_ENGINE_FLAG, lines):
        name = flags.full_name(flag).removeprefix("no-")
        is_given = name in given or facts.inverse(name) in given
        if len(missing) < _MOST and not is_given and name not in noted and not _LOG_LINE.search(lines[number - 1]):
            missing.setdefault(name, f"{flag} (line {number})")
    for number, command in _found(_RUNS_RECIPE, lines):
        if options := flags.named_in(command):
            launch.cautions.append(f"line {number} runs the recipe with {options}; the scenario has only its defaults")
    places = list(missing.values())
    launch.left_out += [
        f"{', '.join(places[at : at + _PER_NOTE])}: named outside the launch" for at in range(0, len(places), _PER_NOTE)
    ]


def _found(pattern: re.Pattern[str], lines: list[str]) -> Iterator[tuple[int, str]]:
    """Yield each distinct match of a pattern once, with the number of the first line that has it."""
    seen: set[str] = set()
    for number, line in enumerate(lines, 1):
        for text in pattern.findall(line) if "--" in line or "vllm" in line else ():
            if text not in seen and len(seen) < 4 * _MOST:
                seen.add(text)
                yield number, text


def _read_images(lines: list[str], launch: PastedLaunch, others: list[PastedLaunch]) -> None:
    """Give a launch that names no vLLM the image that the paste mentions elsewhere, and note any other image.

    That is done only if there is exactly one that belongs to no other launch and is not said to work.
    """
    named = {image: number for number, image in _found(_IMAGE, lines) if image not in (launch.image or "")}
    # A log is the output of one of the other launches. A command beside them is a different launch.
    taken = set() if launch.logged else {other.image for other in others}
    free = {image: number for image, number in named.items() if image not in taken}
    likely = [image for image, number in free.items() if captions.claim_in(lines[number - 1][:2000]) != "works"]
    if len(likely) == 1 and not (launch.image or launch.venv):
        launch.image = likely[0]
        launch.cautions.append(f"the image is named on line {free.pop(likely[0])}, outside the launch; check it")
    elif launch.logged:
        launch.left_out.append("the image: a log does not give it")
    for image, number in free.items():
        launch.left_out.append(f"the image {image} (line {number}): named outside the launch")
