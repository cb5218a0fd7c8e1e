"""What a journal records, in today's format.

Saved runs must open in every later release. So a new field needs a default, and any other change needs a step in
`journal/upgrade.py`.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from harness.records.deployment import Deployment
from harness.records.doing import Doing, Running
from harness.records.environment import Environment, Hardware, Host
from harness.records.followups import Reduction
from harness.records.hunt import Find
from harness.records.outcome import Outcome
from harness.records.problem import Problem, Purpose
from harness.records.result import CrossChecks, FollowUps, SearchResult
from harness.records.sample import Sample
from harness.scenario.input_files import sends_unknown_text

FORMAT = 2  # of the journal. The first change after a release that needs a step raises it


class _Event(BaseModel, frozen=True):
    format: int = FORMAT
    at: float = 0  # seconds of the run's own time, not counting the pause before a resume


class Started(_Event, frozen=True):
    event: Literal["started"] = "started"
    version: str
    time: str
    host: Host
    runtime: str  # its name, for the reader and for starting a server in the same way again
    attached: bool = False  # crashladder did not start the server
    in_image: bool = False  # the server had an image's files, and not those of its host
    scenario: dict[str, Any]
    axis: str | None
    variants: list[dict[str, Any]]
    hardware: Hardware | None = None  # unknown where the server is on another host
    private: tuple[str, ...] = ()  # fingerprints of what a report must mask
    files: dict[str, str] = {}  # the SHA-256 of each patch, and of whatever else the scenario reads
    masked_request: bool = False  # a secret was masked in what it sends, so that cannot be sent again
    inherited: tuple[str, ...] | None = None  # those of `server.env` that came from the shell; None if not known
    doing: Doing = Running()

    @property
    def may_quote_others(self) -> bool:
        """True if the server gets requests that the user did not type: from a replay, a script or other clients."""
        return sends_unknown_text([self.scenario, self.doing.model_dump()]) or self.attached


class Resumed(_Event, frozen=True):
    event: Literal["resumed"] = "resumed"
    time: str
    host: Host
    private: tuple[str, ...] = ()
    hardware: Hardware | None = None


class Noted(_Event, frozen=True):
    event: Literal["noted"] = "noted"
    text: str
    warning: bool = False


class Reduced(_Event, frozen=True):
    """The run's scenario is the result of `reduce`."""

    event: Literal["reduced"] = "reduced"
    reduction: Reduction
    quotes_others: bool = False  # captured requests were written into that scenario, so its texts are not for posting


class Planned(_Event, frozen=True):
    """The search for one variant. It is planned again once a rung of `max` has a number."""

    event: Literal["planned"] = "planned"
    variant: int
    problem: Problem
    listed: list[Any] | None = None  # the axis's values, where the search goes by their positions
    provisional: bool = False
    arithmetic: dict[int, str] = {}  # for each of the problem's limits, the sum that exceeds it
    generated: int = 0  # max_tokens and k, where the axis is the prompt's length
    k: int = 0
    longest: int | None = None  # the largest value that the server takes, on an axis of lengths
    counts_requests: bool = False  # the axis is the number of requests in the probe
    added: dict[
        str, Any
    ] = {}  # settings that check the output, once a sample has shown the need. The search begins anew

    def value(self, position: int | None) -> Any:
        return position if self.listed is None or position is None else self.listed[position]

    def position(self, value: Any) -> int | None:
        if self.listed is None:
            return value if type(value) is int else None
        return self.listed.index(value) if value in self.listed else None


class Probe(BaseModel, frozen=True):
    """What a probe is to send, and why. A boot records the one that it was started for."""

    variant: int
    position: int
    value: Any
    purpose: Purpose
    seed: int
    replay: int | None = None
    span: int = 0
    idle: float = 0  # seconds to leave the server alone first
    followup: str = ""  # the label of the follow-up; empty in a search
    sequence: str = ""  # the same for all probes of one follow-up sequence
    traffic: dict[str, Any] | None = None  # of a hunt: the `request` and `workload` blocks that it made up
    features: list[list[str]] = []  # of a hunt: the options and the edge of each of its requests
    is_sample: bool = False  # it is the default sample of the output
    recovers: bool = False  # it goes to a server that goes on after an exception, so its outcome is only a hint


class Booting(_Event, frozen=True):
    """Written before anything is started, so that what is started can always be found again."""

    event: Literal["booting"] = "booting"
    boot: int
    mark: str
    probe: Probe
    spare: bool = False  # it was started ahead of need, and is no part of the run until it is `Taken`


class Taken(_Event, frozen=True):
    """A spare server is put to use."""

    event: Literal["taken"] = "taken"
    boot: int
    probe: Probe


class Launched(_Event, frozen=True):
    event: Literal["launched"] = "launched"
    boot: int
    launch: str  # as a shell line
    deployment: Deployment | None = None  # None where the server is not ours
    handle: dict[str, Any]
    environment: Environment | None = None


class Ready(_Event, frozen=True):
    event: Literal["ready"] = "ready"
    boot: int
    seconds: float
    handle: dict[str, Any]
    resolved: dict[str, Any]  # what the server made of its settings
    tokens: tuple[int, ...] = ()  # the ids that prompts are drawn from
    model: str | None = None  # the one that a server lists, if crashladder did not start it
    shows_restarts: bool = True  # something would show it if this server were restarted


class NotReady(_Event, frozen=True):
    event: Literal["not-ready"] = "not-ready"
    boot: int | None  # None where it was plain beforehand that a boot could not work
    probe: Probe
    outcome: Outcome


class Stopped(_Event, frozen=True):
    event: Literal["stopped"] = "stopped"
    boot: int


class EnvironmentCollected(_Event, frozen=True):
    event: Literal["surveyed"] = "surveyed"
    boot: int
    environment: Environment


class Compared(_Event, frozen=True):
    """What the control gave for a probe of a search, which an export carries in place of a second server."""

    event: Literal["compared"] = "compared"
    variant: int
    position: int
    seed: int = 0
    reference: dict[str, Any]


class ProbeSent(_Event, frozen=True):
    """Written before the request leaves, in case it takes the host down."""

    event: Literal["probe"] = "probe"
    number: int  # of the probe, counted from 1
    boot: int
    fresh: bool
    probe: Probe


class ProbeEnded(_Event, frozen=True):
    event: Literal["outcome"] = "outcome"
    number: int  # of the probe, counted from 1
    outcome: Outcome


class Settled(_Event, frozen=True):
    """The control has judged a probe that had ended before it could be up. This outcome replaces the earlier one."""

    event: Literal["settled"] = "settled"
    number: int
    probe: Probe
    outcome: Outcome


class Sampled(_Event, frozen=True):
    """A sample of the output has been taken, or cannot be."""

    event: Literal["sampled"] = "sampled"
    variant: int
    sample: Sample


class Concluded(_Event, frozen=True):
    """A search has ended. Later releases show what it found, even if their own search would conclude otherwise."""

    event: Literal["finding"] = "finding"
    variant: int
    result: SearchResult
    checks: CrossChecks


class FollowedUp(_Event, frozen=True):
    """A follow-up of a variant's failure has ended. The results of the others stand."""

    event: Literal["followed-up"] = "followed-up"
    variant: int
    results: FollowUps


class Dropped(_Event, frozen=True):
    """A limit has cut a variant's follow-ups short, or a resumed run has made up for that."""

    event: Literal["dropped"] = "dropped"
    variant: int
    what: str | None  # those follow-ups and that limit, or None once they are done


class Triaged(_Event, frozen=True):
    """What has become of one of a hunt's failures. A later event for the same failure replaces it."""

    event: Literal["triaged"] = "triaged"
    find: Find


class Ended(_Event, frozen=True):
    event: Literal["ended"] = "ended"
    interrupted: bool = False
    reason: str | None = None  # why it ended early
    skipped: bool = False  # the scenario is not for this machine
    at_limit: bool = False  # --max-time or --max-boots was reached


Event = (
    Started
    | Resumed
    | Noted
    | Reduced
    | Planned
    | Booting
    | Taken
    | Launched
    | Ready
    | NotReady
    | Stopped
    | EnvironmentCollected
    | Compared
    | ProbeSent
    | ProbeEnded
    | Settled
    | Sampled
    | Concluded
    | FollowedUp
    | Dropped
    | Triaged
    | Ended
)
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="event")])
