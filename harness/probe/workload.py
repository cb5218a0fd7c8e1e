"""Sends a point's requests in the background, and records how they ended."""

import asyncio
import threading
import time
import uuid
from contextlib import suppress
from typing import Any

import openai

from harness.probe import bodies, prompts
from harness.probe.endpoint import Endpoint, Served
from harness.probe.replies import Ending, Reply
from harness.scenario.schema import Point


class Load:
    """One workload in flight. It stops at the first request that is not served."""

    def __init__(self, endpoint: Endpoint, served: Served, point: Point, seed: int) -> None:
        self._endpoint, self._served, self._point, self._seed = endpoint, served, point, seed
        self.reply: Reply | None = None
        self.done = threading.Event()
        self.started = self.heard_at = time.monotonic()
        self.first_token: float | None = None  # seconds after the start
        self.prefilling = 0  # requests that have yet to give their first token
        self.prompt_tokens = 0  # of the last request, as the server counted them
        self.generated_tokens = 0  # of all requests so far
        self.stride = 1  # the most tokens that one chunk has brought
        self._bug: BaseException | None = None
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._run())
        self._thread = threading.Thread(target=self._drive, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Hangs up on whatever is still in flight."""
        with suppress(RuntimeError):  # the loop has ended already
            self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join(5)
        if self._bug:
            raise self._bug

    def _drive(self) -> None:
        try:
            self._loop.run_until_complete(self._task)
        except asyncio.CancelledError:
            pass
        except BaseException as error:  # raised again in the runner's thread: our bug is not vLLM's
            self._bug = error
        finally:
            self.done.set()
            self._loop.run_until_complete(self._loop.shutdown_asyncgens())
            self._loop.close()

    async def _run(self) -> None:
        endpoint, workload = self._endpoint, self._point.workload
        numbers = iter(range(workload.total))
        client = openai.AsyncOpenAI(
            base_url=f"{endpoint.url}/v1",
            api_key=endpoint.api_key or "none",
            max_retries=0,  # a retry would kill the restarted server too
            timeout=None,  # the watcher tells slow from stuck
            default_headers=endpoint.headers,
            http_client=openai.DefaultAsyncHttpxClient(
                trust_env=False,
                verify=endpoint.verify,
                limits=type(openai.DEFAULT_CONNECTION_LIMITS)(max_connections=workload.concurrency),
            ),
        )

        async def send_in_turn() -> Reply:
            for number in numbers:
                if (reply := await self._send(client, number)).ending != Ending.SERVED:
                    return reply
            return Reply(Ending.SERVED)

        senders = [asyncio.ensure_future(send_in_turn()) for _ in range(workload.concurrency)]
        try:
            for sender in asyncio.as_completed(senders):
                if (reply := await sender).ending != Ending.SERVED:
                    break
            self.reply = reply
        finally:
            for task in senders:
                task.cancel()
            await asyncio.gather(*senders, return_exceptions=True)
            await client.close()

    async def _send(self, client: openai.AsyncOpenAI, number: int) -> Reply:
        usage, finish, heard, counted = None, None, False, 0
        self.prefilling += 1
        try:
            async with await self._open(client, number) as stream:
                async for chunk in stream:
                    usage = chunk.get("usage") or usage
                    if usage and (new := usage["completion_tokens"] - counted):
                        counted += new
                        self.generated_tokens += new
                        self.stride = max(self.stride, new)
                    for choice in chunk.get("choices") or ():
                        finish = choice.get("finish_reason") or finish
                        if finish not in {"abort", "error"} and _has_output(choice):
                            self.heard_at = time.monotonic()
                            self.first_token = self.first_token or self.heard_at - self.started
                            self.prefilling -= not heard
                            heard = True
        except openai.APIStatusError as error:
            return _refusal(error.status_code, error.body, f"HTTP {error.status_code}")
        except openai.APIConnectionError:
            return Reply(Ending.DROPPED, "the connection was lost")
        except openai.APIError as error:
            code = error.body.get("code") if isinstance(error.body, dict) else None
            return _refusal(code if isinstance(code, int) else 500, error.body, "an error event in the stream")
        except Exception as error:
            # In mid-stream, the client lets the errors of its HTTP library through.
            if not type(error).__module__.startswith(("http", "json")):
                raise
            return Reply(Ending.DROPPED, "the connection was lost in mid-stream")
        finally:
            self.prefilling -= not heard
        return self._check(usage, finish)

    async def _open(self, client: openai.AsyncOpenAI, number: int) -> openai.AsyncStream[Any]:
        request = self._point.request
        path, options = bodies.without_prompt(request)
        # The salt keeps even an identical prompt from hitting the prefix cache.
        body = {"model": self._served.model, "cache_salt": uuid.uuid4().hex, **options}
        if request.length is not None:
            body["prompt"] = prompts.prompt(request.length, f"{self._seed}/{number}", self._served.tokens)
        # The typed methods would inspect each of a million token ids.
        return await client.post(path, body=body, cast_to=object, stream=True, stream_cls=openai.AsyncStream[object])

    def _check(self, usage: Any, finish: str | None) -> Reply:
        request = self._point.request
        if finish == "abort":
            return Reply(Ending.ABORTED, "the server aborted the request")
        if finish == "error":
            return Reply(Ending.ERROR, "the request ended with finish_reason error")
        if finish is None:
            return Reply(Ending.DROPPED, "the stream ended before the request did")
        if usage is None:
            return Reply(Ending.SHORT, "the reply has no usage, so its length cannot be checked")
        self.prompt_tokens, generated = usage["prompt_tokens"], usage["completion_tokens"]
        if request.length not in (None, self.prompt_tokens):
            return Reply(Ending.SHORT, f"{self.prompt_tokens} of {request.length} prompt tokens were read")
        if generated < request.max_tokens and (request.ignore_eos or finish == "length"):
            return Reply(Ending.SHORT, f"{generated} of {request.max_tokens} tokens were generated")
        return Reply(Ending.SERVED)


def _has_output(choice: Any) -> bool:
    """A chat stream may open with the role alone, before the engine has done anything."""
    delta = choice.get("delta") or {}
    return not delta.get("role") or bool(delta.get("content"))


def _refusal(status: int, body: Any, how: str) -> Reply:
    message = body.get("message", body) if isinstance(body, dict) else body
    said = " ".join(str(message or "").split())[:300]
    return Reply(Ending.REJECTED if status < 500 else Ending.ERROR, f"{how}: {said}" if said else how)
