"""Why a request was not served in full."""

from typing import Any

REJECTED = "rejected"  # a 4xx
SHORT = "short"  # not what was asked for, such as too few tokens
ERROR = "error"  # a 5xx, as a status or as an event in a stream that began with 200
DROPPED = "dropped"  # the connection ended early
ABORTED = "aborted"  # the server ended the request, as it does when told to shut down
WRONG = "wrong"  # the output failed a check


class TroubleError(Exception):
    def __init__(self, ending: str, detail: str, kind: str = "", excerpt: str = "") -> None:
        super().__init__(detail)
        self.ending, self.detail, self.kind, self.excerpt = ending, detail, kind, excerpt


def refusal(status: Any, body: Any, how: str) -> TroubleError:
    message = body.get("message", body) if isinstance(body, dict) else body
    said = " ".join(str(message or "").split())[:300]
    return TroubleError(
        REJECTED if isinstance(status, int) and status < 500 else ERROR, f"{how}: {said}" if said else how
    )
