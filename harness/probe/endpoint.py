"""The questions that can be put to a server without making it generate anything."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from harness.base.errors import UntestableError
from harness.probe.measures import COUNTERS, Counts
from harness.probe.traffic import prompts
from harness.runtime.protocol import Instance

_TIMEOUT = 5.0
_STARTED = "process_start_time_seconds"
# These move with every step of the engine. The second does so even in the middle of a long prefill.
_MOVING = ("vllm:generation_tokens", "vllm:kv_cache_usage", "vllm:gpu_cache_usage", "vllm:prompt_tokens")
_FEWEST_TOKENS = 8


@dataclass(frozen=True)
class Metrics:
    started: float | None = None  # absent with several API servers
    progress: tuple[float, ...] = ()
    counts: Counts = field(default_factory=dict)


@dataclass(frozen=True)
class Served:
    """What a server says of itself."""

    model: str
    max_model_len: int | None = None
    version: str | None = None
    tokens: tuple[int, ...] = field(default=prompts.FALLBACK_TOKENS, repr=False)


class Endpoint:
    def __init__(self, instance: Instance, api_key: str | None) -> None:
        self._instance = instance
        self.api_key = api_key
        # vLLM closes idle connections, and reusing one at that moment looks like a crash.
        self.headers = {"Connection": "close"}
        self.verify = self.url.startswith("https")  # loading certificates is slow, and plain HTTP needs none
        authorised = self.headers | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
        self._client = httpx.Client(headers=authorised, timeout=_TIMEOUT, trust_env=False, verify=self.verify)

    @property
    def url(self) -> str:
        """Asked each time: a container that is not ours can come back on another port."""
        return self._instance.url

    def close(self) -> None:
        self._client.close()

    def health(self) -> int | str:
        """The status of /health, or `refused` or `silent`. A hung engine still gives 200."""
        try:
            return self._client.get(f"{self.url}/health").status_code
        except httpx.TimeoutException:
            return "silent"
        except httpx.HTTPError:
            return "refused"

    def metrics(self) -> Metrics:
        try:
            text = self._client.get(f"{self.url}/metrics").text
            wanted = "\n".join(line for line in text.splitlines() if line.startswith((_STARTED, *_MOVING, *COUNTERS)))
            samples = [s for family in text_string_to_metric_families(wanted) for s in family.samples]
        except (httpx.HTTPError, ValueError):
            return Metrics()
        started = next((sample.value for sample in samples if sample.name == _STARTED), None)
        counts: Counts = defaultdict(float)
        for sample in samples:
            if sample.name in COUNTERS and math.isfinite(sample.value):
                counts[COUNTERS[sample.name] + sample.labels.get("position", "")] += sample.value
        return Metrics(
            started, tuple(sample.value for sample in samples if sample.name.startswith(_MOVING)), dict(counts)
        )

    def describe(self) -> Served | None:
        """None while the server does not list a model."""
        listed = self._json("GET", "/v1/models").get("data")
        if not listed:
            return None
        model = listed[0]["id"]
        sample = {"model": model, "prompt": prompts.SAMPLE_TEXT, "add_special_tokens": False}
        tokens = tuple(self._json("POST", "/tokenize", sample).get("tokens") or ())
        return Served(
            model,
            listed[0].get("max_model_len"),
            self._json("GET", "/version").get("version"),
            tokens if len(set(tokens)) >= _FEWEST_TOKENS else prompts.FALLBACK_TOKENS,
        )

    def _json(self, method: str, path: str, body: Any = None) -> dict[str, Any]:
        try:
            reply = self._client.request(method, self.url + path, json=body, timeout=6 * _TIMEOUT)
            if reply.status_code in {401, 403} and path == "/v1/models":
                raise UntestableError("the server wants an API key that it was not given; set VLLM_API_KEY")
            found = reply.json() if reply.is_success else {}
        except (httpx.HTTPError, ValueError):
            return {}
        return found if isinstance(found, dict) else {}
