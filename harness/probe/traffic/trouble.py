"""The ways in which a request can fail to be served in full."""

from typing import Any

REJECTED = "rejected"  # a 4xx, or a full queue
SHORT = "short"  # not what was asked for, such as too few tokens
ERROR = "error"  # a 5xx, as a status or as an event in a stream that began with 200
DROPPED = "dropped"  # the connection ended early
ABORTED = "aborted"  # the server ended the request, as it does when told to shut down
WRONG = "wrong"  # the output failed a check

# vLLM's 503 under --max-num-queued-reqs and --max-num-queued-tokens. An engine that has faulted gives 503 too.
_QUEUE_IS_FULL = ("engine is currently busy", "prefill token backlog limit")


class TroubleError(Exception):
    """A request was not served in full, or its output was wrong.

    `ending` is one of the constants above. For wrong output, `kind` names the check and `excerpt` shows the output.
    """

    def __init__(self, ending: str, detail: str, kind: str = "", excerpt: str = "", status: Any = None) -> None:
        super().__init__(detail)
        self.ending, self.detail, self.kind, self.excerpt = ending, detail, kind, excerpt
        self.status = status if type(status) is int else None  # of the HTTP error, if it was one


def refusal(status: Any, body: Any, label: str) -> TroubleError:
    """Make the error for an HTTP error status or an error event in a stream. `label` starts its message."""
    message = body.get("message", body) if isinstance(body, dict) else body
    text = " ".join(str(message or "").split())[:300]
    is_full = status == 503 and any(words in text for words in _QUEUE_IS_FULL)
    ending = REJECTED if is_full or (isinstance(status, int) and status < 500) else ERROR
    return TroubleError(ending, f"{label}: {text}" if text else label, status=status)
