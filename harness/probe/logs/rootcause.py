"""Chooses, among the incidents of a log, the first real failure."""

import re
from dataclasses import dataclass, field

from harness.base.terms import Kind
from harness.probe.failure import Cause, ScheduledRequest
from harness.probe.logs import dump, kinds
from harness.probe.logs.incidents import Incident, Raised, open_incident
from harness.probe.logs.lines import Line

_DEVICE_FAULTS = {Kind.ILLEGAL_MEMORY_ACCESS, Kind.DEVICE_SIDE_ASSERT, Kind.OUT_OF_MEMORY, Kind.SEGFAULT}
# One process noticing that another has stopped. The other's own last words may come a little later.
_BYSTANDERS = {Kind.WORKER_DIED, Kind.NCCL_ERROR, Kind.RPC_TIMEOUT}
_KEPT = 50  # incidents; a device assert alone prints a line for each of thousands of threads
_WRITERS = 1000


@dataclass
class Reading:
    """What a log has said so far. Feed it lines in order."""

    booting: bool = False  # the caller knows that the server never came up
    empty: bool = True
    signalled: bool = False  # vLLM was told to shut down before anything went wrong
    incidents: list[Incident] = field(default_factory=list)
    scheduled: tuple[ScheduledRequest, ...] = ()
    finished: bool = False  # the server came back after a fatal incident; the rest is another life
    _notice: str = ""
    _open: dict[str, Incident] = field(default_factory=dict)
    _announced: dict[str, str] = field(default_factory=dict)

    @property
    def fatal(self) -> bool:
        """Whether the log shows that the engine is dead."""
        return bool(self._notice) or any(_is_fatal(incident) for incident in self.incidents)

    @property
    def failed_to_start(self) -> bool:
        return bool(kinds.STARTING.search(self._notice))

    @property
    def pending(self) -> bool:
        """Whether lines that look harmless can still change the answer."""
        return bool(self.incidents) or self.signalled

    def needs(self, text: str) -> bool:
        """Whether these lines can matter although none of them looks like an error."""
        if self.signalled:
            return kinds.READY in text
        return bool(self.incidents) and (bool(self._open) or "POST " in text or kinds.READY in text)

    def feed(self, line: Line) -> None:
        if self.finished or self._follow_service(line.text) or self.signalled:
            return
        if dump.MARKER in line.text:
            self.scheduled = self.scheduled or dump.scheduled_requests(line.text)
            return
        if (incident := self._open.pop(line.writer, None)) and incident.take(line):
            self._open[line.writer] = incident
        elif kinds.FATAL.search(line.text):
            self._notice = self._notice or line.text
            if len(self._announced) < _WRITERS:
                self._announced[line.writer] = line.text
        elif incident := open_incident(line, self._announced.get(line.writer, "")):
            self._keep(incident)
            if len(self._open) < _WRITERS:
                self._open[line.writer] = incident

    def _follow_service(self, text: str) -> bool:
        ready = kinds.READY in text
        if ready or kinds.SERVED.search(text):
            self.signalled &= not ready
            if self.incidents or self._notice:
                if self.fatal:
                    self.finished = ready
                else:
                    self.incidents.clear()  # the server outlived them
                    self._open.clear()
            return True
        if kinds.SIGNALLED.search(text):
            self.signalled = self.signalled or not self.fatal
            return True
        return False

    def _keep(self, incident: Incident) -> None:
        if incident.level in {"DEBUG", "INFO", "WARNING"} and not incident.native:
            return
        last = self.incidents[-1] if self.incidents else None
        if last and last.native and incident.native and _kind(last, False) == _kind(incident, False):
            return
        if len(self.incidents) == _KEPT and not self.fatal:
            del self.incidents[0]
        if len(self.incidents) < _KEPT:
            self.incidents.append(incident)

    def cause(self) -> Cause:
        incidents = [i for i in self.incidents if i.chain[0].exception not in kinds.IGNORED_EXCEPTIONS]
        if self.signalled or not incidents:
            return Cause(kind=Kind.UNKNOWN, message=self._notice) if self._notice else Cause()
        root = self._root(incidents)
        kind = _kind(root, self.booting)
        # A kernel's own complaint comes first, and the exception that it led to has the frames.
        told = root
        if root.native and kind in _DEVICE_FAULTS and root.chain[0].exception is None:
            alike = (i for i in incidents if not i.native and _kind(i, False) == kind and not _is_echo(i))
            told = next(alike, root)
        first = told.chain[0]
        telling = next((r for r in told.chain if kinds.by_wording(r.text) == kind), first)
        text = f"{root.text}\n{told.text}"
        return Cause(
            kind=kind,
            exception=telling.exception,
            function=None if _is_echo(told) else first.function,
            message=_message(telling) or self._notice,
            asynchronous=kinds.is_asynchronous(kind, text),
            scheduled=self.scheduled,
            excerpt="\n".join([*root.lines, *(told.lines if told is not root else ())]).strip("\n"),
        )

    def _root(self, incidents: list[Incident]) -> Incident:
        own = [i for i in incidents if not _is_echo(i)]
        fatal = [i for i in own if _is_fatal(i)]
        if fatal and _kind(fatal[0], False) not in _BYSTANDERS:
            return fatal[0]
        if fatal:
            before = own[: next(n for n, incident in enumerate(own) if incident is fatal[0])]
            last_words = [i for i in before if i.chain[0].exception and not i.process.startswith("API")]
            later = [i for i in fatal if _kind(i, False) in _DEVICE_FAULTS]
            return [*last_words[-1:], *later, fatal[0]][0]
        # Nothing was announced as fatal, so the server ended with the last error that it did not outlive.
        whole = [i for i in own if i.chain[0].exception]
        if whole:
            return next(i for i in whole if i.chain[0].text == whole[-1].chain[0].text)
        return (own or incidents)[0]


def _is_echo(incident: Incident) -> bool:
    return not incident.native and bool(kinds.ECHO.search(incident.chain[0].text))


def _is_fatal(incident: Incident) -> bool:
    text = incident.text
    return incident.fatal or "EngineDeadError" in text or kinds.is_asynchronous(_kind(incident, False), text)


def _kind(incident: Incident, booting: bool) -> Kind:
    first = incident.chain[0]
    if kind := kinds.by_wording(incident.text):
        return kind
    if incident.native:
        return Kind.CONFIG_ERROR if kinds.USAGE.search(first.message[0]) else Kind.NATIVE_ABORT
    if first.exception is None or _is_echo(incident):
        return Kind.UNKNOWN
    starting = booting or incident.starting
    if any(kinds.is_refusal(r.exception or "", r.text, r.functions, r.source, starting) for r in incident.chain):
        return Kind.CONFIG_ERROR
    return Kind.PYTHON_EXCEPTION


def _message(raised: Raised) -> str:
    lines = [line for line in raised.message if line]
    if len(lines) > 1 and "validation error" in lines[0]:
        # Pydantic wraps vLLM's own words: a heading, perhaps the field, then the reason and its input.
        end = next((n for n, line in enumerate(lines) if "[type=" in line), 1)
        return re.sub(r"(?:Value error|Assertion failed), | \[type=.*", "", ": ".join(lines[1 : end + 1]))
    return lines[0] if lines else raised.source
