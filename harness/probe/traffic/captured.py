"""The reader of captured requests in JSON Lines: bare bodies, or the OpenAI batch format."""

import functools
import json
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from harness.base.decoding import file_text, require_sendable
from harness.probe.traffic import Data

_LARGEST_REPLAY_MIB = 256
_MOST_REQUESTS = 100_000


def read_captured(file: str) -> "dict[int, Data]":
    """Return the `route` and `body` of each request in a file, by line number.

    Raises OSError, or ValueError with the line and the cause.
    """
    status = Path(os.path.expanduser(file)).stat()  # noqa: PTH111 (no error for an unknown user)
    return _read(file, (status.st_ino, status.st_mtime_ns, status.st_size))


@functools.lru_cache(maxsize=4)
def _read(file: str, version: Any) -> "dict[int, Data]":
    """Read one `version` of a file once, since every probe sends from it."""
    found: dict[int, Data] = {}
    # Not splitlines(), which would also split at a separator inside a JSON string.
    for number, line in enumerate(file_text(file, "a replay", _LARGEST_REPLAY_MIB).split("\n"), 1):
        try:
            if line.strip():
                if len(found) == _MOST_REQUESTS:
                    raise ValueError(f"a replay may have at most {_MOST_REQUESTS:,} requests; keep the last ones")
                found[number] = _captured_request(json.loads(line))
        except json.JSONDecodeError as error:
            raise ValueError(f"{file}:{number}: each line must be one JSON object; {error.msg}") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{file}:{number}: {error}") from None
    if not found:
        raise ValueError(f"{file} has no request in it")
    return found


def _captured_request(record: Any) -> Data:
    """Return the `route` and `body` of one record. Raise ValueError if it cannot be replayed."""
    body = record.get("body", record) if isinstance(record, dict) else None
    body = json.loads(body) if isinstance(body, str) else body
    if not isinstance(body, dict):
        raise ValueError("expected a request's body, or an object with `url` and `body`")
    require_sendable(body)
    # Only the path is kept: a captured host is never contacted.
    route = urlsplit(str(record.get("url") or record.get("path") or "")).path
    if not route and not {"messages", "prompt"} & set(body):
        raise ValueError("this request has no `messages`, `prompt` or `url`")
    route = route or ("/v1/chat/completions" if "messages" in body else "/v1/completions")
    known = re.search(r"(?:^|/)((?:chat/)?completions|embeddings|responses|messages|score|rerank)/?$", route)
    method = str(record.get("method", "POST"))
    if not known or method.upper() != "POST":
        raise ValueError("only a POST that runs the model can be replayed, such as one to /v1/chat/completions")
    return {"route": f"/v1/{known[1]}", "body": body}
