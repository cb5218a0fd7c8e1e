"""Handles the images and flags that a paste names outside its launch."""

import re
from collections.abc import Iterator
from typing import Any

from harness.importer import captions, flags
from harness.importer.launch import PastedLaunch
from harness.importer.prose import is_printed
from harness.importer.text import in_lists_of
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
_RUNS_RECIPE = re.compile(r"(?:run-recipe\.(?:sh|py)|sparkrun run) [^`]*")
_FLAGS_PER_NOTE = 6
_MOST_FLAGS = 60


def reconcile(lines: list[str], launch: PastedLaunch, launch_flags: dict[str, Any], others: list[PastedLaunch]) -> None:
    """Note the images and engine flags that a paste names outside its chosen launch, and that the launch lacks.

    A launch with no image may get one that is named elsewhere. Flags in log lines, and those with a note already, are
    skipped. Also warn if a recipe is run with options. `others` has the paste's other launches.
    """
    _read_images(lines, launch, others)
    existing_notes = "\n".join(launch.left_out + launch.cautions).replace("_", "-")
    typed = [line if "--" in line and not is_printed(line) else "" for line in lines]
    place_by_missing_flag: dict[str, str] = {}
    for number, flag in _distinct_matches(_ENGINE_FLAG, typed):
        name = flags.full_name(flag).removeprefix("no-")
        launch_has_it = name in launch_flags or facts.inverse(name) in launch_flags
        if len(place_by_missing_flag) < _MOST_FLAGS and not launch_has_it and name not in existing_notes:
            place_by_missing_flag.setdefault(name, f"{flag} (line {number})")
    for number, command in _distinct_matches(_RUNS_RECIPE, lines):
        if options := flags.named_in(command):
            launch.cautions.append(f"line {number} runs the recipe with {options}; the scenario has only its defaults")
    places = list(place_by_missing_flag.values())
    launch.left_out += [f"{each}: named outside the launch" for each in in_lists_of(_FLAGS_PER_NOTE, places)]


def _distinct_matches(pattern: re.Pattern[str], lines: list[str]) -> Iterator[tuple[int, str]]:
    """Yield (line number, text) for the first match of each distinct text, up to a limit.

    The patterns look for flags and for vLLM's images, so only lines with `--` or `vllm` are searched.
    """
    seen: set[str] = set()
    for number, line in enumerate(lines, 1):
        for text in pattern.findall(line) if "--" in line or "vllm" in line else ():
            # The limit is above the number of flags that get a note, since the caller skips many matches.
            if text not in seen and len(seen) < 4 * _MOST_FLAGS:
                seen.add(text)
                yield number, text


def _read_images(lines: list[str], launch: PastedLaunch, others: list[PastedLaunch]) -> None:
    """Note each image of vLLM that a paste names outside its launches, or give it to the chosen `launch`.

    The launch gets one only if it has no image or virtual environment, and exactly one image is left that is not said
    to work. `others` has the paste's other launches.
    """
    line_by_image = {
        image: number for number, image in _distinct_matches(_IMAGE, lines) if image not in (launch.image or "")
    }
    # A launch that was read from a log may be the output of another launch, so it may take that one's image.
    of_other_launches = set() if launch.logged else {other.image for other in others}
    unclaimed = {image: number for image, number in line_by_image.items() if image not in of_other_launches}
    candidates = [
        image for image, number in unclaimed.items() if captions.claim_in(lines[number - 1][:2000]) != "works"
    ]
    if len(candidates) == 1 and not (launch.image or launch.venv):
        launch.image = candidates[0]
        launch.guesses["image"] = unclaimed.pop(candidates[0])
    elif launch.logged:
        launch.left_out.append("the image: a log does not give it")
    for image, number in unclaimed.items():
        launch.left_out.append(f"the image {image} (line {number}): named outside the launch")
