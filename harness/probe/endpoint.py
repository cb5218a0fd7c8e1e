"""A client for the routes of a server that generate nothing: health, metrics, models and version."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from harness.base.errors import UntestableError
from harness.probe.failure import Gauges
from harness.probe.measures import COUNTERS, Counts
from harness.probe.traffic import prompts
from harness.runtime.protocol import Instance

_TIMEOUT = 5.0
_START_TIME = "process_start_time_seconds"
_CACHE_USAGE = ("vllm:kv_cache_usage", "vllm:gpu_cache_usage")
# These move with every step of the engine. The cache's usage does so even in the middle of a long prefill.
_PROGRESS_METRICS = ("vllm:generation_tokens", "vllm:prompt_tokens", *_CACHE_USAGE)
_RUNNING, _WAITING = "vllm:num_requests_running", "vllm:num_requests_waiting"
_WANTED_METRICS = (_START_TIME, _RUNNING, _WAITING, *_PROGRESS_METRICS, *COUNTERS)
_MIN_DISTINCT_TOKENS = 8


@dataclass(frozen=True)
class Metrics:
    """One reading of /metrics."""

    started: float | None = None  # when the server's process started; absent with several API servers
    progress: tuple[float, ...] = ()  # changes whenever the engine makes a step
    counts: Counts = field(default_factory=dict)
    gauges: Gauges | None = None  # absent with --disable-log-stats


@dataclass(frozen=True)
class Served:
    """What a server reports about itself and its model."""

    model: str
    max_model_len: int | None = None
    version: str | None = None
    tokens: tuple[int, ...] = field(default=prompts.FALLBACK_TOKENS, repr=False)  # ids to build prompts from
    block_size: int | None = None  # of the KV cache, in tokens


class Endpoint:
    """The HTTP interface of one server."""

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
        """Return the server's current URL. A container that is not ours can restart on another port."""
        return self._instance.url

    def close(self) -> None:
        """Close the HTTP client."""
        self._client.close()

    def health(self) -> int | str:
        """Return the HTTP status of /health, or `refused` or `silent`. A hung engine still gives 200."""
        try:
            return self._client.get(f"{self.url}/health").status_code
        except httpx.TimeoutException:
            return "silent"
        except httpx.HTTPError:
            return "refused"

    def metrics(self) -> Metrics:
        """Read /metrics. Return an empty reading if that fails."""
        try:
            lines = self._client.get(f"{self.url}/metrics").text.splitlines()
            wanted = "\n".join(line for line in lines if line.startswith(_WANTED_METRICS))
            samples = [s for family in text_string_to_metric_families(wanted) for s in family.samples]
        except (httpx.HTTPError, ValueError):
            return Metrics()
        started = next((sample.value for sample in samples if sample.name == _START_TIME), None)
        counts: Counts = defaultdict(float)
        for sample in samples:
            if sample.name in COUNTERS and math.isfinite(sample.value):
                counts[COUNTERS[sample.name] + sample.labels.get("position", "")] += sample.value
        progress = tuple(sample.value for sample in samples if sample.name.startswith(_PROGRESS_METRICS))
        return Metrics(started, progress, dict(counts), _gauges(samples))

    def describe(self) -> Served | None:
        """Ask the server for its model, length limit and version. Return None if it lists no model yet."""
        listed = self._request_json("GET", "/v1/models").get("data")
        if not listed:
            return None
        model = listed[0]["id"]
        sample = {"model": model, "prompt": prompts.SAMPLE_TEXT, "add_special_tokens": False}
        tokens = tuple(self._request_json("POST", "/tokenize", sample).get("tokens") or ())
        if len(set(tokens)) < _MIN_DISTINCT_TOKENS:
            tokens = prompts.FALLBACK_TOKENS
        version = self._request_json("GET", "/version").get("version")
        return Served(model, listed[0].get("max_model_len"), version, tokens, self._block_size())

    def _block_size(self) -> int | None:
        """Return the block size of the KV cache, or None if /metrics does not give it."""
        try:
            text = self._client.get(f"{self.url}/metrics").text
        except httpx.HTTPError:
            return None
        found = re.search(r'^vllm:cache_config_info\{.*\bblock_size="(\d+)"', text, re.MULTILINE)
        return int(found[1]) if found else None

    def _request_json(self, method: str, path: str, body: Any = None) -> dict[str, Any]:
        """Send a request and return its JSON object, or an empty one if it fails."""
        try:
            reply = self._client.request(method, self.url + path, json=body, timeout=6 * _TIMEOUT)
            if reply.status_code in {401, 403} and path == "/v1/models":
                raise UntestableError("the server wants an API key that it was not given; set VLLM_API_KEY")
            found = reply.json() if reply.is_success else {}
        except (httpx.HTTPError, ValueError):
            return {}
        return found if isinstance(found, dict) else {}


def _gauges(samples: list[Sample]) -> Gauges | None:
    """Return the requests of all the server's engines together, and the usage of the fullest KV cache."""
    finite = [sample for sample in samples if math.isfinite(sample.value)]
    running = [int(sample.value) for sample in finite if sample.name == _RUNNING]
    waiting = [int(sample.value) for sample in finite if sample.name == _WAITING]
    usage = max((sample.value for sample in finite if sample.name.startswith(_CACHE_USAGE)), default=None)
    return Gauges(running=sum(running), waiting=sum(waiting), kv_cache_usage=usage) if running and waiting else None
