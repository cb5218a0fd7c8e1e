"""Stands a Dockerfile's base image and its RUN lines in for the image that the reporter built with it."""

import re
from contextlib import suppress

from harness.importer import captions, mending
from harness.importer.launch import Command, Paste, PastedLaunch
from harness.importer.shell import UnreadableError

_FROM = re.compile(r"FROM (?:--\S+ +)*+(\S+)")
_RUN = re.compile(r"(?m)^RUN +(?:--\S+ +)*+")
_PUBLISHED = re.compile(r"(?:docker\.io/)?(?:vllm/vllm-(?:openai(?:-rocm|-cpu)?|tpu)(?![\w-])|rocm/)|nvcr\.io/")


def apply(paste: Paste, launch: PastedLaunch) -> None:
    """If a paste has one Dockerfile, with one stage on an image of vLLM, guess that the launch ran what it builds.

    A launch from a virtual environment, or of an image that vLLM or a GPU maker publishes, is left as it is.
    So is any if the Dockerfile reads as a workaround.
    """
    stages = [
        (block, number, match[1])
        for block in paste.blocks
        for number, line in enumerate(block.lines, block.line)
        if block.is_code and (match := _FROM.match(line))
    ]
    if len(stages) != 1 or launch.venv or _PUBLISHED.match(launch.image or ""):
        return
    block, number, base = stages[0]
    if "vllm" not in base or "$" in base or captions.claim_about(paste.text.split("\n"), number) == "works":
        return
    if launch.image:
        launch.left_out.append(f"the image {launch.image}: it seems to be built from line {number}, so that stands in")
    launch.image, launch.guesses["image"] = base, number
    paste.accounted.add(number)
    text = "\n".join(block.lines)
    steps = []
    for run in _RUN.finditer(text):
        paste.count_toward_work_limit(run.start() // 2000)
        with suppress(UnreadableError):
            source, end, _ = mending.whole_line(text, run.end(), paste)
            line = block.line + text.count("\n", 0, run.start())
            paste.accounted.update(range(line, line + 1 + text.count("\n", run.start(), end - 1)))
            steps += [Command(line, source.split(), source=source.strip())] if source.strip() else []
    starts = {each.line for each in steps}
    paste.commands[:] = [each for each in paste.commands if each.line not in starts]
    launch.setup = [*steps, *launch.setup]
