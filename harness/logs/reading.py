"""The state of a log that is being read: its incidents so far, and whether the server outlived them."""

from dataclasses import dataclass, field

from harness.base.terms import DEVICE_FAULTS, Kind
from harness.logs import dump, kinds, pastes
from harness.logs.failed_request import FailedRequest
from harness.logs.incidents import Incident, open_incident
from harness.logs.kernel import kernel_in
from harness.logs.lines import Line
from harness.logs.rootcause import is_at_start, is_fatal, kind_of, root_cause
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
    _earlier_incident_count: int = 0  # how many are in earlier code blocks of an issue, and so in other logs
    _fatal_notice: str = ""  # the first line with which vLLM announced a fatal error
    _previous_text: str = ""  # of the line before this one
    _open_by_writer: dict[str, Incident] = field(default_factory=dict)  # the incident that its next line may continue
    _notice_by_writer: dict[str, str] = field(default_factory=dict)
    _surviving_writers: set[str] = field(default_factory=set)  # their next traceback does not end their process

    @property
    def fatal(self) -> bool:
        """Return True if the log shows that the engine is dead."""
        return bool(self._fatal_notice) or any(is_fatal(incident) for incident in self.incidents)

    @property
    def failed_to_start(self) -> bool:
        """Return True if vLLM announced that its engine or a worker failed to start."""
        return bool(kinds.STARTING.search(self._fatal_notice))

    @property
    def cause_is_at_start(self) -> bool:
        """Return True if the cause came while the server was starting, whether or not vLLM announced it."""
        return is_at_start(self.incidents, booting=self.booting, dead=self.fatal)

    @property
    def pending(self) -> bool:
        """Return True if later lines can change the cause even though they contain no error."""
        return bool(self.incidents) or self.signalled or self.stall.suspected or self.request.unexplained

    def needs(self, text: str) -> bool:
        """Return True if this piece of the log must be read even though it contains no error.

        After vLLM was told to shut down (`signalled`), only a restart matters. Otherwise the piece is needed if it may
        end a suspected hang, continue an open traceback, or show that the server lived on after an error.
        """
        if self.signalled:
            return kinds.READY in text
        if self.stall.needs(text) or (self.incidents and self._open_by_writer):
            return True
        return bool(self.incidents or self.request.unexplained) and ("POST " in text or kinds.READY in text)

    def feed(self, line: Line) -> None:
        """Read the next line of the log, unless the reading has `finished`.

        The log may be the text of an issue. There, Markdown such as a code fence ends one pasted log and begins
        another.
        """
        if self.finished:
            return
        text = line.text.removesuffix("```")
        if not (line.level or line.process) and pastes.BREAK.match(line.text):
            self._end_paste()
            text = text.lstrip("`")  # a log may begin on the line of its fence
        # A long line is shortened, since many patterns can take quadratic time.
        self._read(line._replace(text=text[:_LONGEST_TEXT]), whole_text=text)
        if line.text.endswith("```"):
            self._end_paste()

    def _end_paste(self) -> None:
        """Note the end of a code block in an issue. What follows may be another log.

        So later lines cannot continue the incidents so far, or show that the server survived them.
        """
        self._open_by_writer.clear()
        self._earlier_incident_count = len(self.incidents)
        self.signalled = self._stopping = False

    def _read(self, line: Line, whole_text: str) -> None:
        """Update what is known from one line: signs of a hang, the server's state, the scheduler dump and incidents.

        An incident is a traceback or a native fault. The line continues the open one of its writer, which is the
        process that wrote it, or may start a new one. While vLLM shuts down as it was told to (`signalled`), errors are
        ignored.
        `line` may have been shortened. `whole_text` is all of it, which the scheduler dump needs.
        """
        if not self.signalled:
            self.stall.feed(line)
        if self._note_server_state(line.text) or self.signalled:
            return
        if dump.is_in(line.text):
            if not self.scheduled:  # only the first dump with requests counts
                self.scheduled = dump.scheduled_requests(whole_text)
                self.sampling = dump.sampling_params(whole_text)
            return
        self.kernel = self.kernel or kernel_in(line.text)
        if kinds.SURVIVED.match(line.text) and len(self._surviving_writers) < _MAX_WRITERS:
            # Python says "Exception in thread" or "Exception ignored" before a traceback that the process outlives.
            self._surviving_writers.add(line.writer)
            self._open_by_writer.pop(line.writer, None)  # that traceback is a new incident, so close the old one
        # The writer's incident stays open only if it takes this line.
        incident = self._open_by_writer.pop(line.writer, None)
        if incident and incident.take(line):
            self._open_by_writer[line.writer] = incident
        elif not self._note_fatal_notice(line):  # a notice is only remembered, for the traceback that follows it
            self.request.feed(line)
            self._open_incident(line)
        self._stopping = self._stopping or bool(kinds.STOPPING.search(line.text))
        self._previous_text = line.text

    def _note_fatal_notice(self, line: Line) -> bool:
        """Return True if vLLM announces a fatal error in this line, as in "EngineCore encountered a fatal error".

        The log's first such notice is remembered, and the latest of each writer (process), whose traceback follows it.
        """
        notice = kinds.FATAL.search(line.text)
        if not notice or line.is_prose(notice.start()):
            return False
        self._fatal_notice = self._fatal_notice or line.text
        if len(self._notice_by_writer) < _MAX_WRITERS:
            self._notice_by_writer[line.writer] = line.text
        return True

    def _open_incident(self, line: Line) -> None:
        """If a traceback or a native fault begins at this line, start an incident for it.

        It is marked `survived` if Python announced it as the error of a thread or finalizer, and `late` if the server
        was already stopping. It stays open for the next lines of the same writer (process).
        """
        if incident := open_incident(line, self._notice_by_writer.get(line.writer, ""), self._previous_text):
            incident.survived = line.writer in self._surviving_writers and not incident.fatal
            incident.late = self._stopping
            self._surviving_writers.discard(line.writer)
            self._keep(incident)
            if len(self._open_by_writer) < _MAX_WRITERS:
                self._open_by_writer[line.writer] = incident

    def _note_server_state(self, text: str) -> bool:
        """Return True if a line shows the server ready, serving a request or told to shut down, and note what follows.

        Unless the engine has died (`fatal`), such a line shows that the server survived the errors before it. If the
        engine has died, "ready" means a restart, which finishes the reading. A shutdown is ignored after a death, and
        if an earlier code block of an issue had incidents.
        """
        ready = kinds.READY in text
        if ready:
            self.signalled = self._stopping = False
        if ready or kinds.SERVED.search(text):
            if self.fatal:
                self.finished = ready
            else:
                self._forget_survived_incidents()
            return True
        if kinds.SIGNALLED.search(text):
            if not (self.fatal or self._earlier_incident_count):
                self._forget_survived_incidents()
                self.signalled = True
            return True
        return False

    def _forget_survived_incidents(self) -> None:
        """Forget this log's incidents, now that the server has shown itself alive after them.

        If a failed request still lacks a cause, it is first given theirs. The incidents from earlier code blocks of an
        issue stay, since they belong to other logs.
        """
        survived = self.incidents[self._earlier_incident_count :]
        self.incidents = self.incidents[: self._earlier_incident_count]
        self.request.note_serving(root_cause(survived, booting=False, dead=False) if self.request.unexplained else None)
        self._open_by_writer.clear()

    def _keep(self, incident: Incident) -> None:
        """Store an incident, unless it is a traceback logged below ERROR, or repeats the native fault before it.

        When the list is full, the oldest makes room. But once the engine is dead the new one is dropped, since the
        cause comes first.
        """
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
        """Return the first real failure that the server did not outlive. Its kind is `none` if there is none.

        If vLLM announced a fatal error and no incident explains it, the kind is `unknown`. Unless the host is at fault,
        the cause also gets the requests of the failed step, and a device fault gets its kernel's name.
        """
        cause = None if self.signalled else root_cause(self.incidents, booting=self.booting, dead=self.fatal)
        if cause is None:
            return Cause(kind=Kind.UNKNOWN, message=self._fatal_notice) if self._fatal_notice else Cause()
        if cause.kind == Kind.HOST_ERROR:
            return cause
        kernel = self.kernel if cause.kind in DEVICE_FAULTS else None
        message = cause.message if cause.exception else cause.message or self._fatal_notice
        return cause.model_copy(update={"kernel": kernel, "message": message, "scheduled": self.scheduled})

    def cause(self) -> Cause:
        """Return the cause of death, or else that of a request that failed while the engine lived."""
        cause = self.cause_of_death()
        return (self.request.cause() or cause) if cause.kind == Kind.NONE else cause

    def explanation(self) -> Cause:
        """Return the best account of a log that is read by itself: its cause, or else the symptom that it shows.

        A hang is returned if the log has the signs of one and the server did not die. An HTTP 500 without any cause has
        kind `unknown`. A run does not use this, because it sees the symptom by watching the server.
        """
        cause = self.cause()
        died = self.cause_of_death().kind not in {Kind.NONE, Kind.UNKNOWN} or self.fatal
        hang = self.stall.cause()
        if hang and not died:
            return hang
        if cause.kind == Kind.NONE and self.request.line:
            return Cause(kind=Kind.UNKNOWN, message="a request failed, and no log says why", excerpt=self.request.line)
        return cause
