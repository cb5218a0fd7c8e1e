"""The state of a log that is being read: its incidents so far, and whether the server outlived them."""

from dataclasses import dataclass, field

from harness.base.terms import DEVICE_FAULTS, Kind
from harness.logs import dump, kinds, pastes
from harness.logs.failed_request import FailedRequest
from harness.logs.incidents import Incident, open_incident
from harness.logs.kernel import kernel_in
from harness.logs.lines import Line
from harness.logs.rootcause import is_fatal, kind_of, root_cause
from harness.logs.stalls import Stall
from harness.records.failure import Cause, ScheduledRequest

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
    sampling: tuple[dict[str, str], ...] = ()  # of the new requests among those
    kernel: str | None = None  # the first that the log names as faulting
    finished: bool = False  # the server restarted after a fatal incident, so the rest of the log is ignored
    stall: Stall = field(default_factory=Stall)
    request: FailedRequest = field(default_factory=FailedRequest)
    _stopping: bool = False
    _pasted: int = 0  # how many of the incidents are in earlier code blocks of an issue, and so in other logs
    _notice: str = ""  # the first line with which vLLM announced a fatal error
    _open: dict[str, Incident] = field(default_factory=dict)  # by writer: the incident that its next line may continue
    _notice_by_writer: dict[str, str] = field(default_factory=dict)
    _surviving: set[str] = field(default_factory=set)  # the writers whose next traceback does not end their process

    @property
    def fatal(self) -> bool:
        """Return True if the log shows that the engine is dead."""
        return bool(self._notice) or any(is_fatal(incident) for incident in self.incidents)

    @property
    def failed_to_start(self) -> bool:
        """Return True if vLLM announced that its engine or a worker failed to start."""
        return bool(kinds.STARTING.search(self._notice))

    @property
    def pending(self) -> bool:
        """Return True if later lines can change the cause even though they contain no error."""
        return bool(self.incidents) or self.signalled or self.stall.suspected or self.request.unexplained

    def needs(self, text: str) -> bool:
        """Return True if this text must be read even though it contains no error."""
        if self.signalled:
            return kinds.READY in text
        if self.stall.needs(text) or (self.incidents and self._open):
            return True
        return bool(self.incidents or self.request.unexplained) and ("POST " in text or kinds.READY in text)

    def feed(self, line: Line) -> None:
        """Read the next line of the log."""
        if self.finished:
            return
        text = line.text.removesuffix("```")
        if not (line.level or line.process) and pastes.BREAK.match(line.text):
            self._end_paste()
            text = text.lstrip("`")  # a log may begin on the line of its fence
        self._read(line._replace(text=text[:_LONGEST_TEXT]), text)
        if line.text.endswith("```"):
            self._end_paste()

    def _end_paste(self) -> None:
        """Note the end of a code block. What follows neither continues its incidents, nor shows them survived."""
        self._open.clear()
        self._pasted = len(self.incidents)
        self.signalled = self._stopping = False

    def _read(self, line: Line, whole: str) -> None:
        """Read a line that may have been shortened. `whole` is all of its text."""
        if not self.signalled:
            self.stall.feed(line)
        if self._note_server_state(line.text) or self.signalled:
            return
        if dump.MARKER in line.text:
            if not self.scheduled:
                self.scheduled = dump.scheduled_requests(whole)
                self.sampling = dump.sampling_params(whole)
            return
        self.kernel = self.kernel or kernel_in(line.text)
        if kinds.SURVIVED.match(line.text) and len(self._surviving) < _MAX_WRITERS:
            self._surviving.add(line.writer)
            self._open.pop(line.writer, None)
        incident = self._open.pop(line.writer, None)
        if incident and incident.take(line):
            self._open[line.writer] = incident
        elif not self._note_fatal_notice(line):
            self.request.feed(line)
            self._open_incident(line)
        self._stopping = self._stopping or bool(kinds.STOPPING.search(line.text))

    def _note_fatal_notice(self, line: Line) -> bool:
        """Remember a line with which vLLM announces a fatal error. Return False for any other line."""
        notice = kinds.FATAL.search(line.text)
        if not notice or line.is_prose(notice.start()):
            return False
        self._notice = self._notice or line.text
        if len(self._notice_by_writer) < _MAX_WRITERS:
            self._notice_by_writer[line.writer] = line.text
        return True

    def _open_incident(self, line: Line) -> None:
        """Start the incident that begins at this line, if one does."""
        if incident := open_incident(line, self._notice_by_writer.get(line.writer, "")):
            incident.survived = line.writer in self._surviving and not incident.fatal
            incident.late = self._stopping
            self._surviving.discard(line.writer)
            self._keep(incident)
            if len(self._open) < _MAX_WRITERS:
                self._open[line.writer] = incident

    def _note_server_state(self, text: str) -> bool:
        """Note a line that shows the server ready, serving or told to stop. Return False for any other line."""
        ready = kinds.READY in text
        if ready:
            self.signalled = self._stopping = False
        if ready or kinds.SERVED.search(text):
            if self.fatal:
                self.finished = ready
            else:
                self._outlive_errors()
            return True
        if kinds.SIGNALLED.search(text):
            if not (self.fatal or self._pasted):
                self._outlive_errors()
                self.signalled = True
            return True
        return False

    def _outlive_errors(self) -> None:
        """Forget the incidents that the server has survived, apart from the cause of a failed request."""
        survived, self.incidents = self.incidents[self._pasted :], self.incidents[: self._pasted]
        self.request.note_serving(root_cause(survived, booting=False, dead=False) if self.request.unexplained else None)
        self._open.clear()

    def _keep(self, incident: Incident) -> None:
        """Store an incident, unless it was handled or repeats the native fault before it."""
        if incident.level in kinds.HARMLESS_LEVELS and not incident.native:
            return
        last = self.incidents[-1] if self.incidents else None
        if last and last.native and incident.native and kind_of(last) == kind_of(incident):
            return
        if len(self.incidents) == _MAX_INCIDENTS and not self.fatal:
            del self.incidents[0]
        if len(self.incidents) < _MAX_INCIDENTS:
            self.incidents.append(incident)

    def cause_of_death(self) -> Cause:
        """Return the first real failure that the server did not outlive. Its kind is `none` if there is none."""
        cause = None if self.signalled else root_cause(self.incidents, booting=self.booting, dead=self.fatal)
        if cause is None:
            return Cause(kind=Kind.UNKNOWN, message=self._notice) if self._notice else Cause()
        if cause.kind == Kind.HOST_ERROR:
            return cause
        kernel = self.kernel if cause.kind in DEVICE_FAULTS else None
        details = {"kernel": kernel, "message": cause.message or self._notice, "scheduled": self.scheduled}
        return cause.model_copy(update=details)

    def cause(self) -> Cause:
        """Return the cause of death, or else that of a request that failed while the engine lived."""
        cause = self.cause_of_death()
        return (self.request.cause() or cause) if cause.kind == Kind.NONE else cause

    def explanation(self) -> Cause:
        """Return the cause, or else the symptom that the log shows: a hang, or an HTTP 500.

        A run watches the server itself, and so does not take its symptom from here.
        """
        cause = self.cause()
        stopped = self.cause_of_death().kind not in {Kind.NONE, Kind.UNKNOWN} or self.fatal
        hang = self.stall.cause()
        if hang and not stopped:
            return hang
        if cause.kind == Kind.NONE and self.request.line:
            return Cause(kind=Kind.UNKNOWN, message="a request failed, and no log says why", excerpt=self.request.line)
        return cause
