"""What a request's settings come to in vLLM's API."""

from typing import Any

from harness.scenario.schema import Request


def without_prompt(request: Request) -> tuple[str, dict[str, Any]]:
    """The route, and all of the body that is the same for every such request."""
    body: dict[str, Any] = {
        "max_tokens": request.max_tokens,
        "ignore_eos": request.ignore_eos,
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    }
    if request.temperature is not None:
        body["temperature"] = request.temperature
    if request.length is None:
        return "/chat/completions", body | {"messages": request.messages}
    return "/completions", body
