"""How a probe, or a boot, ended."""

from enum import StrEnum

from pydantic import BaseModel, Field

from harness.probe.control import Output
from harness.probe.failure import Failure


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
    absent: bool = False  # untestable, because its build of vLLM has no wheel
    killed: bool = False  # the server died of a SIGKILL, with nothing in its log
    answered: bool = False  # every request was served in full, whatever came after
    seconds: float = 0
    first_token_seconds: float | None = None
    prompt_tokens: int | None = None
    chat_fit: tuple[int, str] | None = None  # of one generated chat prompt: its content's tokens, and its padding
    generated_tokens: int | None = None  # up to the failure, if there was one
    stride: int = 1  # the most tokens that arrived at once
    counted: dict[str, float] = {}  # how much each of vLLM's counters grew
    rejected: tuple[str, ...] = ()  # requests of a replay that the server would not take
    passed_over: tuple[Failure, ...] = ()  # errors of a replay's requests, which are not the one that is looked for
    unsent: tuple[tuple[int, int], ...] = ()  # the ranges of a replay's lines that were not reached
    replayed: frozenset[str] = Field(default=frozenset(), exclude=True)  # the requests of a replay that have ended
    stopped_early: bool = False  # a reply that was free to end before max_tokens did
    outputs: dict[str, Output] = {}  # of a control, by request

    @classmethod
    def failed(cls, failure: Failure) -> "Outcome":
        return cls(status=Status.FAILURE, failure=failure)

    @classmethod
    def untestable(cls, detail: str, *, lasting: bool = False) -> "Outcome":
        return cls(status=Status.UNTESTABLE, detail=detail, lasting=lasting)

    @property
    def server_survives(self) -> bool:
        return not self.failure.fatal if self.failure else self.status != Status.UNTESTABLE
