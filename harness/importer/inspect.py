"""Finds the containers in the output of `docker inspect`."""

import json
import re
from collections.abc import Iterator
from typing import Any

from harness.importer import dockerrun
from harness.importer.launch import PastedLaunch
from harness.importer.script import Script
from harness.scenario.inspected import Inspected
from harness.scenario.schema import DEFAULT_COMMAND

_START = re.compile(r'\{\s*+"Id": ?"(?:sha256:)?[0-9a-f]{64}"')
_ANY_START = re.compile(r'\{\s*+"[A-Z]\w*+":')  # a tool such as jq may have put the keys in another order
# vLLM's images set these. Nothing in the output tells them from those that were given to the container.
_OF_THE_IMAGE = re.compile(
    r"(?:PATH|DEBIAN_FRONTEND|LANG|NVARCH|NV_\w+|NVIDIA_(?:REQUIRE|DRIVER|PRODUCT)_\w+|(?:CUDA|NCCL|PYTHON)_VERSION"
    r"|UV_\w+|TORCH_CUDA_ARCH_LIST|VLLM_(?:BUILD_\w+|IMAGE_TAG|USAGE_SOURCE))=.*"
    r"|NVIDIA_VISIBLE_DEVICES=all|LD_LIBRARY_PATH=(?:/usr/local/(?:nvidia|cuda)[^:]*+:?)*+",
    re.DOTALL,
)


def read(text: str, script: Script) -> str:
    """Record the launch of each container that the text describes. Return the text with those blanked out."""
    for start, end, data in list(_objects(text, script)):
        line = text.count("\n", 0, start) + 1
        try:
            _read_container(Inspected.of(data), PastedLaunch(line), script)
        except (KeyError, TypeError, AttributeError, OverflowError):
            script.paste.problems.append(f"line {line}: this is no container; give `docker inspect` a container's name")
        text = text[:start] + re.sub(r"[^\n]", " ", text[start:end]) + text[end:]
    return text


def _objects(text: str, script: Script) -> Iterator[tuple[int, int, Any]]:
    """Yield the start, the end and the data of each JSON object that has the keys of Docker's."""
    position = 0
    start = _ANY_START if '"HostConfig"' in text else _START
    while found := start.search(text, position):
        script.paste.spend(1000)
        try:
            data, position = json.JSONDecoder().raw_decode(text, found.start())
        except ValueError:
            line = text.count("\n", 0, found.start()) + 1
            position = found.end()
            if _START.match(text, found.start()):
                script.paste.problems.append(f"line {line}: this output of `docker inspect` is cut short or changed")
            continue
        if {"Id", "Config"} <= data.keys():
            yield found.start(), position, data


def _read_container(found: Inspected, launch: PastedLaunch, script: Script) -> None:
    """Fill in `launch` from an inspected container, without its image's own variables, and record it."""
    dockerrun.read([*(word for option in found.options for word in option), found.image], launch, {})
    launch.env = {name: value for name, value in found.env.items() if not _OF_THE_IMAGE.fullmatch(f"{name}={value}")}
    if of_the_image := [name for name in found.env if name not in launch.env]:
        launch.left_out.append(f"what the image is taken to set: {', '.join(of_the_image)}")
    if found.entrypoint in {(), DEFAULT_COMMAND}:
        script.run_container(launch, None, [*found.entrypoint, *found.command])
    else:
        script.run_container(launch, list(found.entrypoint), list(found.command))
