"""Catches an exception in the engine's step, and empties the engine. Only vLLM's own ways to do that are used."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ..imports import Patch
from ..wrapping import around
from . import RECOVERED, STEP

_FORGET = "forget_the_failed_step"
_SECONDS = 10  # for the workers to answer. One may be waiting for another that has left the step
_MOST_STEPS = 4  # in which the workers hear that the requests have ended


def patches() -> Iterator[tuple[str, Patch]]:
    """Yield each patch after the name of its module."""
    yield "vllm.v1.engine.core", _add_to_engine
    yield "vllm.v1.worker.worker_base", _add_to_workers


def _add_to_workers(workers: Any) -> None:
    """Give a worker the method that drops what a step had computed, and had not yet sampled from."""

    def forget(wrapper: Any) -> None:
        wrapper.worker.model_runner.execute_model_state = None

    setattr(workers.WorkerWrapperBase, _FORGET, forget)


def _add_to_engine(core: Any) -> None:
    """Make the engine's step recover. If that cannot be done, the step raises its error, as it always did."""

    @around(core.EngineCoreProc, STEP)
    def _(step: Any, engine: Any) -> Any:
        try:
            return step(engine)
        except Exception:
            core.logger.exception("EngineCore encountered a fatal error.")
            requests = list(engine.scheduler.requests.values())
            if doubt := _emptied(engine, step, core.RequestStatus.FINISHED_ERROR):
                core.logger.warning("crashladder cannot make the engine recover: %s", doubt)
                raise
        core.logger.error(RECOVERED)  # not a lower level, which a launch may hide
        for request in requests:  # last, so that the log has all by the time that a client looks
            engine._send_error_outputs_to_client([request.request_id], request.client_index)
        return False


def _emptied(engine: Any, step: Callable[[Any], Any], status: Any) -> str | None:
    """End each request with a `status`, and clear the caches. Return why the engine cannot be trusted then, or None."""
    try:
        if engine.batch_queue:
            engine.batch_queue.clear()
        engine.model_executor.collective_rpc(_FORGET, _SECONDS)
        engine.scheduler.finish_requests(None, status)
        for _ in range(_MOST_STEPS):
            if engine.has_work():
                step(engine)
        if engine.has_work():
            return "it still has work"
        # The cache has blocks that were never written. It is reset only if every block is free.
        return None if engine.scheduler.reset_prefix_cache() else "some blocks of the KV cache are not free"
    except Exception as error:
        return repr(error)
