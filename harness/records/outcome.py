"""How a probe, or a boot, ended."""

from enum import StrEnum
from typing import Any

from pydantic import BaseModel, Field

from harness.records.compared import Compared
from harness.records.failure import Failure
from harness.records.looked import Looked
from harness.records.requests import RequestId


class Status(StrEnum):
    PASS = "pass"
    FAILURE = "failure"
    REJECTED = "rejected"  # the server is fine, but the point was not exercised
    UNTESTABLE = "untestable"  # the harness, the host or the configuration stood in the way


class Outcome(BaseModel, frozen=True):
    status: Status
    detail: str = ""
    failure: Failure | None = None
    wanted: bool = True  # the failure is the one in `look_for`, or there is no `look_for`
    lasting: bool = False  # untestable, and another try would end the same way
    refused: bool = False  # untestable, because vLLM declined its configuration
    refusal: int | None = None  # rejected, with this HTTP status. A reply that was cut short has none
    absent: bool = False  # untestable, because its build of vLLM has no wheel
    killed: bool = False  # the server died of a SIGKILL, with nothing in its log
    died: bool = False  # untestable, because the server died in a way that is not blamed on vLLM
    stopped: bool = False  # and it died because something else told it to stop
    recoverable: bool = False  # a Python exception in the engine's step ended it, whoever is to blame
    recovered: bool = False  # and the server, which was changed to go on after that, has served a request since
    dropped: bool = False  # the connection was lost, and the server stayed up
    beyond: bool = False  # untestable, because a check's prefill failed that was longer than the probe's prompts
    answered: bool = False  # every request was served in full, whatever came after
    seconds: float = 0
    first_token_seconds: float | None = None
    prompt_tokens: int | None = None
    prompt: Any = None  # of a single request, if it is short and only the server's tokenizer could build it
    generated_tokens: int | None = None  # up to the failure, if there was one
    stride: int = 1  # the most tokens that arrived at once
    counted: dict[str, float] = {}  # how much each of vLLM's counters grew
    looked: Looked | None = None  # what the sanitizer checked meanwhile
    rejected: tuple[RequestId, ...] = ()  # requests of a replay that the server would not take
    passed_over: tuple[Failure, ...] = ()  # errors of a replay's requests, which are not the one that is looked for
    unsent: tuple[tuple[int, int], ...] = ()  # the ranges of a replay's lines that were not reached
    replayed: frozenset[RequestId] = Field(
        default=frozenset(), exclude=True
    )  # the requests of a replay that have ended
    stopped_early: bool = False  # a reply that was free to end before max_tokens did
    flaw: str | None = None  # of the first generated reply: how it is no text, "" if it is, or None if it is too short
    replies: Any = Field(default=(), exclude=True)  # each as a `Scored`, until they have been compared
    compared: Compared | None = None
    checking_seconds: float = 0  # that the comparison took, after the probe's own

    @classmethod
    def failed(cls, failure: Failure) -> "Outcome":
        return cls(status=Status.FAILURE, failure=failure)

    @classmethod
    def untestable(cls, detail: str, *, lasting: bool = False) -> "Outcome":
        return cls(status=Status.UNTESTABLE, detail=detail, lasting=lasting)

    @classmethod
    def death(cls, detail: str, *, stopped: bool = False) -> "Outcome":
        """Return the outcome for a server that died, or was `stopped`, through no fault of vLLM that can be shown."""
        return cls(status=Status.UNTESTABLE, detail=detail, died=True, stopped=stopped)

    @property
    def cost(self) -> float:
        """The seconds that the probe took, with any comparison of its replies."""
        return self.seconds + self.checking_seconds

    @property
    def is_pending(self) -> bool:
        """True if the control is still to judge the probe, and may change this outcome."""
        return bool(self.compared and self.compared.pending)

    @property
    def ended_server(self) -> bool:
        """True if the server died or hung, whoever is to blame."""
        return not self.recovered and (self.died or bool(self.failure and self.failure.fatal))

    @property
    def server_survives(self) -> bool:
        """True if the server may take another probe."""
        if self.recovered:
            return True
        if self.failure:
            return self.failure.spares_server
        return self.status != Status.UNTESTABLE
