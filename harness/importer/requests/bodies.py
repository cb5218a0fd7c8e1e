"""Reads a request that a paste gives only as its JSON body."""

import json
import re
from collections.abc import Iterator
from itertools import islice

from harness.importer.requests.found import FoundRequest, from_body

_OBJECT = re.compile(r'(?m)^[ \t]*+(?=\{\s*+")')
_MOST_OBJECTS = 50
_LONGEST = 400_000  # characters


def read(text: str) -> Iterator[FoundRequest]:
    """Yield a request for each JSON object that starts a line and has messages or a prompt."""
    for start in islice(_OBJECT.finditer(text), _MOST_OBJECTS):
        try:
            body, _ = json.JSONDecoder(strict=False).raw_decode(text[start.end() : start.end() + _LONGEST])
        except (ValueError, RecursionError):
            continue
        if body.keys() & {"messages", "prompt"}:
            line = text.count("\n", 0, start.start()) + 1
            found = from_body(line, "chat" if "messages" in body else "completions", body)
            found.cautions.append(f"the JSON on line {line} was taken to be the request")
            yield found
