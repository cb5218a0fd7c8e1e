"""The choice of the first real failure among the incidents of a log."""

import re
from dataclasses import dataclass, field
from itertools import takewhile

from harness.base.terms import DEVICE_FAULTS, Kind
from harness.probe.failure import Cause, ScheduledRequest
from harness.probe.logs import dump, host, kinds
from harness.probe.logs.incidents import Incident, Raised, open_incident
from harness.probe.logs.kernel import kernel_in
from harness.probe.logs.lines import Line

# These start in the process that reports them.
_OWN_FAULTS = {*DEVICE_FAULTS, Kind.OUT_OF_MEMORY, Kind.SEGFAULT}
_MAX_INCIDENTS = 50  # a device assert alone prints a line for each of thousands of threads
_MAX_WRITERS = 1000
_LONGEST_TEXT = 2000  # of a line. Many patterns take quadratic time on a line that is made for it


@dataclass
class Reading:
    """What has been read from a log so far. Call `feed` with each line in order, and then `cause`."""

    booting: bool = False  # the caller knows that the server never came up
    empty: bool = True
    signalled: bool = False  # vLLM was told to shut down before anything went wrong
    incidents: list[Incident] = field(default_factory=list)
    scheduled: tuple[ScheduledRequest, ...] = ()
    kernel: str | None = None  # the first that the log names as faulting
    finished: bool = False  # the server restarted after a fatal incident, so the rest of the log is ignored
    _notice: str = ""  # the first line with which vLLM announced a fatal error
    _open: dict[str, Incident] = field(default_factory=dict)  # by writer: the incident that its next line may continue
    _notice_by_writer: dict[str, str] = field(default_factory=dict)
    _surviving: set[str] = field(default_factory=set)  # the writers whose next traceback does not end their process

    @property
    def fatal(self) -> bool:
        """Return True if the log shows that the engine is dead."""
        return bool(self._notice) or any(_is_fatal(incident) for incident in self.incidents)

    @property
    def failed_to_start(self) -> bool:
        """Return True if vLLM announced that its engine or a worker failed to start."""
        return bool(kinds.STARTING.search(self._notice))

    @property
    def pending(self) -> bool:
        """Return True if later lines can change the cause even though they contain no error."""
        return bool(self.incidents) or self.signalled

    def needs(self, text: str) -> bool:
        """Return True if this text must be read even though it contains no error."""
        if self.signalled:
            return kinds.READY in text
        return bool(self.incidents) and (bool(self._open) or "POST " in text or kinds.READY in text)

    def feed(self, line: Line) -> None:
        """Read the next line of the log."""
        whole, line = line.text, line._replace(text=line.text[:_LONGEST_TEXT])
        if self.finished or self._note_server_state(line.text) or self.signalled:
            return
        if dump.MARKER in line.text:
            self.scheduled = self.scheduled or dump.scheduled_requests(whole)
            return
        self.kernel = self.kernel or kernel_in(line.text)
        if kinds.SURVIVED.match(line.text) and len(self._surviving) < _MAX_WRITERS:
            self._surviving.add(line.writer)
            self._open.pop(line.writer, None)
        if (incident := self._open.pop(line.writer, None)) and incident.take(line):
            self._open[line.writer] = incident
        elif kinds.FATAL.search(line.text):
            self._notice = self._notice or line.text
            if len(self._notice_by_writer) < _MAX_WRITERS:
                self._notice_by_writer[line.writer] = line.text
        else:
            self._open_incident(line)

    def _open_incident(self, line: Line) -> None:
        """Start the incident that begins at this line, if one does."""
        if incident := open_incident(line, self._notice_by_writer.get(line.writer, "")):
            incident.survived = line.writer in self._surviving and not incident.fatal
            self._surviving.discard(line.writer)
            self._keep(incident)
            if len(self._open) < _MAX_WRITERS:
                self._open[line.writer] = incident

    def _note_server_state(self, text: str) -> bool:
        """Note a line that shows the server ready, serving or told to stop. Return False for any other line."""
        ready = kinds.READY in text
        if ready:
            self.signalled = False
        if ready or kinds.SERVED.search(text):
            if self.fatal:
                self.finished = ready
            elif self.incidents:  # the server survived them
                self.incidents.clear()
                self._open.clear()
            return True
        if kinds.SIGNALLED.search(text):
            self.signalled = self.signalled or not self.fatal
            return True
        return False

    def _keep(self, incident: Incident) -> None:
        """Store an incident, unless it was handled or repeats the native fault before it."""
        if incident.level in kinds.HARMLESS_LEVELS and not incident.native:
            return
        last = self.incidents[-1] if self.incidents else None
        if last and last.native and incident.native and _kind(last) == _kind(incident):
            return
        if len(self.incidents) == _MAX_INCIDENTS and not self.fatal:
            del self.incidents[0]
        if len(self.incidents) < _MAX_INCIDENTS:
            self.incidents.append(incident)

    def _may_be_the_cause(self, incident: Incident) -> bool:
        """Return False for an interrupt, and for a problem of the host that is not what stopped the server."""
        if incident.chain[0].exception in kinds.IGNORED_EXCEPTIONS:
            return False
        problem = _host_problem(incident, self.booting)
        if problem is None or problem.breaks_gpu or _is_fatal(incident):
            return True
        return not incident.survived and (_is_starting(incident, self.booting) or not self.fatal)

    def cause(self) -> Cause:
        """Return the first real failure in what has been read. Its kind is `none` if there is no failure."""
        incidents = [incident for incident in self.incidents if self._may_be_the_cause(incident)]
        if self.signalled or not incidents:
            return Cause(kind=Kind.UNKNOWN, message=self._notice) if self._notice else Cause()
        root = _root(incidents, self.booting)
        if problem := _host_problem(root, self.booting):
            return _host_error(root, problem)
        kind = _kind(root, self.booting)
        # A kernel's own report comes first, but only the exception that it led to has a traceback.
        detailed = root
        if root.native and kind in _OWN_FAULTS and root.chain[0].exception is None:
            family = DEVICE_FAULTS if kind in DEVICE_FAULTS else {kind}
            detailed = next((i for i in incidents if not i.native and _kind(i) in family and not _is_echo(i)), root)
        first = detailed.chain[0]
        raised = next((r for r in detailed.chain if kinds.kind_by_wording(r.text) == kind), first)
        excerpt = root.lines if detailed is root else [*root.lines, *detailed.lines]
        # An exception that words the fault differently from the kernel's own report comes from some later call.
        innocent = _is_echo(detailed) or _kind(detailed, self.booting) != kind
        return Cause(
            kind=kind,
            exception=raised.exception,
            function=None if innocent else first.function,
            kernel=self.kernel if kind in DEVICE_FAULTS else None,
            message=_message(raised) or self._notice,
            asynchronous=kinds.is_asynchronous(kind, f"{root.text}\n{detailed.text}"),
            scheduled=self.scheduled,
            excerpt="\n".join(excerpt).strip("\n"),
        )


def _root(incidents: list[Incident], booting: bool) -> Incident:
    """Choose the incident that caused the others.

    Echoes count only if there is nothing else. The root is the first fatal incident, unless that only reports that
    another process stopped. Then the root is the last exception before it outside the API server, or else a later
    fault that started in its own process. A broken GPU also explains a vaguer fault that another rank reported first.
    """
    own = [i for i in incidents if not _is_echo(i)]
    fatal = [i for i in own if _is_fatal(i)]
    if not fatal:
        return _last_exception(own, booting) or (own or incidents)[0]
    first = _kind(fatal[0], booting)
    broken = [i for i in fatal if (problem := _host_problem(i, booting)) and problem.breaks_gpu]
    if broken and first in {Kind.GPU_FAULT, *kinds.PEER_FAILURES}:
        return broken[0]
    if first not in kinds.PEER_FAILURES:
        return fatal[0]
    earlier = takewhile(lambda incident: incident is not fatal[0], own)
    if engine_errors := [i for i in earlier if i.chain[0].exception and not i.process.startswith("API")]:
        return engine_errors[-1]
    return next((i for i in fatal if _kind(i) in _OWN_FAULTS), fatal[0])


def _last_exception(incidents: list[Incident], booting: bool) -> Incident | None:
    """Return the exception with which a server ended, where nothing was announced as fatal.

    Several processes may have logged that exception, and the first of those is returned.
    """
    complete = [i for i in incidents if i.chain[0].exception]
    if len(complete) > 1 and kinds.INSPECTION_FAILED in complete[-1].text and _host_problem(complete[-2], booting):
        return complete[-2]
    return next((i for i in complete if i.chain[0].text == complete[-1].chain[0].text), None)


def _host_problem(incident: Incident, booting: bool) -> host.Problem | None:
    """Return the host's problem that an incident shows. A kernel's own fault in the same report goes first."""
    if kinds.kind_by_wording(incident.text) in _OWN_FAULTS - {Kind.GPU_FAULT}:
        return None
    return host.problem_in((raised.text for raised in incident.chain), starting=_is_starting(incident, booting))


def _is_starting(incident: Incident, booting: bool) -> bool:
    """Return True if the server was still starting at an incident."""
    return booting or incident.starting or any(kinds.shows_start_up(raised.functions) for raised in incident.chain)


def _host_error(incident: Incident, problem: host.Problem) -> Cause:
    """Return the cause for a problem of the host, in the words of the exception that shows it."""
    raised = next(raised for raised in incident.chain if re.search(problem.wording, raised.text))
    return Cause(
        kind=Kind.HOST_ERROR,
        exception=raised.exception,
        function=next((each.function for each in incident.chain if each.function), None),
        message=next((line for line in raised.message if re.search(problem.wording, line)), _message(raised)),
        excerpt="\n".join(incident.lines).strip("\n"),
        cure=problem.cure,
    )


def _is_echo(incident: Incident) -> bool:
    """Return True if the incident only reports that another process has died."""
    return not incident.native and bool(kinds.ECHO.search(incident.chain[0].text))


def _is_fatal(incident: Incident) -> bool:
    """Return True if the engine cannot have survived the incident."""
    if incident.fatal or "EngineDeadError" in (text := incident.text):
        return True
    return kinds.is_asynchronous(kinds.kind_by_wording(text) or Kind.UNKNOWN, text)


def _kind(incident: Incident, booting: bool = False) -> Kind:
    """Classify an incident. `booting` says that the server is known never to have come up."""
    first = incident.chain[0]
    if _host_problem(incident, booting):
        return Kind.HOST_ERROR
    if kind := kinds.kind_by_wording(incident.text):
        return kind
    if incident.native:
        return Kind.CONFIG_ERROR if kinds.USAGE.search(first.message[0]) else Kind.NATIVE_ABORT
    if first.exception is None or _is_echo(incident):
        return Kind.UNKNOWN
    starting = _is_starting(incident, booting)
    if any(kinds.is_refusal(raised.exception or "", raised.text, raised.source, starting) for raised in incident.chain):
        return Kind.CONFIG_ERROR
    return Kind.PYTHON_EXCEPTION


def _message(raised: Raised) -> str:
    """Return the line that best describes an exception: its message, or else the code that raised it."""
    lines = [line for line in raised.message if line]
    if len(lines) > 1 and "validation error" in lines[0]:
        # Pydantic wraps vLLM's own words: a heading, perhaps the field, then the reason and its input.
        end = next((n for n, line in enumerate(lines) if "[type=" in line), 1)
        return re.sub(r"(?:Value error|Assertion failed), | \[type=.*", "", ": ".join(lines[1 : end + 1]))
    return lines[0] if lines else raised.source
