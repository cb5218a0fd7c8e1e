"""The route that asks every worker what it has seen. The question waits its turn behind the engine's steps."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any

from ..wrapping import around
from . import ROUTE
from .seen import SEEN

WORKERS = "vllm.v1.worker.worker_base"
# The functions and the attributes of vLLM that the sanitizer relies on beside its checks, with the module of each.
RELIED_ON = (
    (WORKERS, "WorkerWrapperBase.execute_model"),
    ("vllm.v1.engine.core", "EngineCore.collective_rpc"),
    ("vllm.v1.engine.core_client", "AsyncMPClient._call_utility_async"),
    ("vllm.v1.engine.output_processor", "OutputProcessor.has_unfinished_requests"),
    ("vllm.forward_context", "get_forward_context"),
    ("vllm.forward_context", "is_forward_context_available"),
)
ATTRIBUTES = (
    ("vllm.v1.engine.async_llm", "engine_core"),
    ("vllm.v1.engine.async_llm", "output_processor"),
    ("vllm.v1.engine.core_client", "core_engines"),
)
_METHOD = "take_what_the_sanitizer_saw"
_POLL, _MOST_POLLS = 0.01, 500  # for requests whose clients have hung up


def add_to_workers(workers: Any) -> None:
    """Turn the checks on at a worker's first real step, and give it the method that the route calls."""

    @around(workers.WorkerWrapperBase, "execute_model")
    def _(execute_model: Any, *arguments: Any, **keywords: Any) -> Any:
        SEEN.is_on = True
        return execute_model(*arguments, **keywords)

    setattr(workers.WorkerWrapperBase, _METHOD, lambda self: SEEN.take())


def add_to_server(applications: Any) -> None:
    """Make the HTTP server answer the sanitizer's route. vLLM never sees that request."""
    serve = applications.Starlette.__call__

    async def with_route(app: Any, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if (scope.get("method"), scope.get("path")) != ("POST", ROUTE):
            await serve(app, scope, receive, send)
            return
        body = json.dumps(_joined(await _ask_workers(app))).encode()
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
        await send({"type": "http.response.body", "body": body})

    applications.Starlette.__call__ = with_route


async def _ask_workers(app: Any) -> list[dict[str, Any]]:
    """Return what each worker of each engine has seen, once no request is left. If they cannot be asked, say why."""
    import asyncio  # here, so that other processes start no slower

    try:
        client = app.state.engine_client
        for _ in range(_MOST_POLLS):
            if not client.output_processor.has_unfinished_requests():
                break
            await asyncio.sleep(_POLL)
        # vLLM's own `collective_rpc` gives only the first engine's answers.
        core, workers = client.engine_core, []
        for engine in core.core_engines:
            workers += await core._call_utility_async("collective_rpc", _METHOD, engine=engine)
    except Exception as error:
        return [{"fault": None, "looked": {}, "kernels": [], "troubles": [f"it cannot ask the workers: {error!r}"]}]
    return workers


def _joined(workers: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the answers of several workers as one, with the fault of the first that has any."""
    looked = Counter[str]()
    for worker in workers:
        looked.update(worker["looked"])
    names = {key: sorted({name for worker in workers for name in worker[key]}) for key in ("kernels", "troubles")}
    return {"fault": next((worker["fault"] for worker in workers if worker["fault"]), None), "looked": looked, **names}
