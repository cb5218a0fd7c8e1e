"""Requests through the `openai` client, with its errors as the traffic's own."""

import errno
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any

import openai

from harness.base.errors import UntestableError
from harness.probe.endpoint import Endpoint
from harness.probe.traffic.trouble import DROPPED, TroubleError, refusal

Data = dict[str, Any]


class Client:
    def __init__(self, endpoint: Endpoint) -> None:
        self._client = openai.AsyncOpenAI(
            base_url=endpoint.url,
            api_key=endpoint.api_key or "none",
            max_retries=0,  # a retry would kill the restarted server too
            timeout=None,  # the watcher tells slow from stuck
            default_headers=endpoint.headers,
            http_client=openai.DefaultAsyncHttpxClient(
                trust_env=False,
                verify=endpoint.verify,
                limits=type(openai.DEFAULT_CONNECTION_LIMITS)(max_connections=None, max_keepalive_connections=0),
            ),
        )

    async def close(self) -> None:
        await self._client.close()

    async def ask(self, route: str, body: Data) -> Data:
        with _as_trouble():
            # The typed methods would inspect each of a million token ids.
            found = await self._client.post(route, body=body, cast_to=object)
        if not isinstance(found, dict):
            raise TroubleError(DROPPED, "the reply is not JSON")
        return found

    async def events(self, route: str, body: Data) -> AsyncGenerator[Data, None]:
        if not body.get("stream"):
            yield await self.ask(route, body)
            return
        with _as_trouble():
            stream = await self._client.post(
                route, body=body, cast_to=object, stream=True, stream_cls=openai.AsyncStream[Any]
            )
            async with stream:
                async for event in stream:
                    yield event


@contextmanager
def _as_trouble() -> Iterator[None]:
    try:
        yield
    except openai.APIStatusError as error:
        raise refusal(error.status_code, error.body, f"HTTP {error.status_code}") from None
    except openai.APIConnectionError as error:
        # Too many open files is our own limit, and no fault of the server's.
        cause: BaseException | None = error
        while cause := cause and (cause.__cause__ or cause.__context__):
            if isinstance(cause, OSError) and cause.errno in {errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL}:
                raise UntestableError(f"this host has no room for more connections: {cause.strerror}") from None
        raise TroubleError(DROPPED, "the connection was lost") from None
    except openai.APIError as error:
        code = error.body.get("code") if isinstance(error.body, dict) else None
        raise refusal(code, error.body, "an error event in the stream") from None
    except Exception as error:
        # In mid-stream, the client lets the errors of its HTTP library through.
        if not type(error).__module__.startswith(("http", "json")):
            raise
        raise TroubleError(DROPPED, "the connection was lost in mid-stream") from None
