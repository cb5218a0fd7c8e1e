"""The choice of the first real failure among the incidents of a log."""

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile

from harness.base.terms import DEVICE_FAULTS, Kind
from harness.logs import host, kinds, refusals
from harness.logs.incidents import Incident, Raised
from harness.records.failure import Cause

# These faults start in the process that reports them, and are never caused by the death of another.
_LOCAL_FAULTS = {*DEVICE_FAULTS, Kind.OUT_OF_MEMORY, Kind.SEGFAULT}
# Pydantic wraps vLLM's own words: a heading, perhaps the field, then the reason and its input.
_PYDANTIC_HEADING = re.compile(r"\d+ validation errors? for \S+\s*")
_PYDANTIC_ADDITIONS = re.compile(r"(?:Value error|Assertion failed), | \[type=.*")


def root_cause(logged: Sequence[Incident], *, booting: bool, dead: bool) -> Cause | None:
    """Return the first real failure among a log's incidents (tracebacks and native faults), or None if there is none.

    `booting` says that the server is known never to have come up, and `dead` that the log shows its engine dead. An
    echo is an error that only reports the death of another process, so its frames do not show the place.
    """
    if not (incidents := _possible_causes(logged, booting, dead)):
        return None
    root = _root(incidents, booting)
    if problem := _host_problem(root, booting):
        return _host_error(root, problem)
    kind = kind_of(root, booting)
    # A kernel's own report has no traceback, so that may come from a later incident. Otherwise `traced` is `root`.
    traced = _with_traceback(root, kind, incidents)
    first_raised = traced.chain[0]
    # The name and message come from the exception whose words show the kind, and the place from the chain's first.
    raised = next((link for link in traced.chain if kinds.kind_by_wording(link.text) == kind), first_raised)
    excerpt = root.lines if traced is root else [*root.lines, *traced.lines]
    # An exception that words the fault differently from the kernel's own report comes from some later call.
    shows_the_place = not _is_echo(traced) and kind_of(traced, booting) == kind
    file, line = first_raised.place if shows_the_place else (None, None)
    return Cause(
        kind=kind,
        exception=raised.exception,
        function=first_raised.function if shows_the_place else None,
        file=file,
        line=line,
        message=_message(raised),
        asynchronous=kinds.is_asynchronous(kind, f"{root.text}\n{traced.text}"),
        excerpt="\n".join(excerpt).strip("\n"),
    )


def is_at_start(logged: Sequence[Incident], *, booting: bool, dead: bool) -> bool:
    """Return True if the first real failure among a log's incidents came while the server was starting."""
    incidents = _possible_causes(logged, booting, dead)
    return bool(incidents) and _is_starting(_root(incidents, booting), booting)


def _possible_causes(logged: Sequence[Incident], booting: bool, dead: bool) -> list[Incident]:
    has_echo = any(map(_is_echo, logged))
    return [incident for incident in logged if _may_be_the_cause(incident, booting, dead, has_echo)]


def _with_traceback(root: Incident, kind: Kind, incidents: list[Incident]) -> Incident:
    """Return the incident with the Python traceback that a native fault led to, or else `root` itself.

    A kernel's own report (`root`, of this `kind`) comes first in the log, but has no traceback. The first Python
    exception of the same kind has one. All device faults count as one kind here.
    """
    lacks_traceback = root.native and kind in _LOCAL_FAULTS and root.chain[0].exception is None
    if not lacks_traceback:
        return root
    same_kinds = DEVICE_FAULTS if kind in DEVICE_FAULTS else {kind}
    for incident in incidents:
        if not incident.native and kind_of(incident) in same_kinds and not _is_echo(incident):
            return incident
    return root


def _may_be_the_cause(incident: Incident, booting: bool, dead: bool, has_echo: bool) -> bool:
    """Return False for an interrupt or exit, and for a problem of the host that is not what stopped the server.

    A problem of the host, such as a full disk, may always be the cause if it is fatal or breaks a GPU. Any other must
    be unhandled, and must have come during start-up if the engine is `dead`.
    `has_echo` says that some process reports the death of an engine or a worker. Those two announce an exception that
    ends them as fatal, so one that they only logged with a level was handled.
    """
    if incident.chain[0].exception in kinds.IGNORED_EXCEPTIONS:
        return False
    problem = _host_problem(incident, booting)
    if problem is None or problem.breaks_gpu or is_fatal(incident):
        return True
    handled = incident.survived or (has_echo and bool(incident.level))
    return not handled and (_is_starting(incident, booting) or not dead)


def _root(incidents: list[Incident], booting: bool) -> Incident:
    """Choose the incident that caused the others: as a rule the first fatal one, or without one the last exception.

    If that one only waited for another process, the error of that process is the cause. `booting` says that the server
    is known never to have come up.
    """
    candidates = _most_informative(_without_echoes(incidents))
    fatal = [incident for incident in candidates if is_fatal(incident)]
    if not fatal:
        last = _last_exception(candidates, booting) or (candidates or incidents)[0]
        return _why_peer_stopped(candidates, last) if _only_waited(last, booting) else last
    first = fatal[0]
    kind = kind_of(first, booting)
    only_waited = _only_waited(first, booting)
    broken_gpu = _first_broken_gpu(fatal, booting)
    if broken_gpu and (kind == Kind.GPU_FAULT or only_waited):
        return broken_gpu  # it explains the vaguer fault that another rank reported first
    if only_waited:
        return _why_peer_stopped(candidates, first)
    if kind == Kind.PYTHON_EXCEPTION and first.process.startswith("EngineCore"):
        # When a worker fails, the engine raises an error over its missing output, and may log that first.
        return _first_own_error(incident for incident in fatal if "Worker" in incident.process) or first
    return first


def _without_echoes(incidents: list[Incident]) -> list[Incident]:
    """Return the incidents without the echoes, which only report that another process has died.

    An echo that quotes the worker's message stays if the log lacks the worker's error itself.
    """
    own = [incident for incident in incidents if not _is_echo(incident)]
    if any(not (incident.survived or incident.late or _only_waited(incident)) for incident in _not_cut_off(own)):
        return own
    return [incident for incident in incidents if not _is_echo(incident) or _quotes_an_error(incident)]


def _quotes_an_error(echo: Incident) -> bool:
    """Return True if an echo has the message of a worker's error, and that is no echo itself."""
    quote = kinds.QUOTES_WORKER.search(echo.chain[0].text)
    return bool(quote and not kinds.ECHO.search(f"RuntimeError: {quote['message']}"))


def _only_waited(incident: Incident, booting: bool = False) -> bool:
    """Return True if an incident says only that another process has stopped, or that a wait has timed out."""
    kind = kind_of(incident, booting)
    timed_out = kind == Kind.PYTHON_EXCEPTION and any(kinds.TIMEOUT.search(raised.text) for raised in incident.chain)
    return timed_out or kind in kinds.PEER_FAILURES


def _first_broken_gpu(incidents: list[Incident], booting: bool) -> Incident | None:
    """Return the first incident that shows a GPU to be broken, such as by an ECC error, or None."""
    for incident in incidents:
        problem = _host_problem(incident, booting)
        if problem and problem.breaks_gpu:
            return incident
    return None


def _first_own_error(incidents: Iterable[Incident]) -> Incident | None:
    """Return the first incident from before the shutdown that is not about another process stopping, or None."""
    return next((incident for incident in incidents if not (incident.late or _only_waited(incident))), None)


def _why_peer_stopped(incidents: list[Incident], waited: Incident) -> Incident:
    """Return the incident that explains why a process stopped, or else `waited`, which only says that it did.

    The reason is the last exception before `waited`. Or else it is a fatal fault that begins in the process that
    reports it, such as a segfault. After a timeout it may also be a worker's exception further down, since logs are
    pasted and merged in any order. An earlier timeout is the reason only if there is no other.
    """
    before = takewhile(lambda incident: incident is not waited, incidents)
    earlier = [incident for incident in before if _may_have_stopped_a_peer(incident, dead=is_fatal(waited))]
    reasons = [incident for incident in reversed(earlier) if not _only_waited(incident)]
    reasons += [incident for incident in incidents if is_fatal(incident) and kind_of(incident) in _LOCAL_FAULTS]
    if kinds.TIMEOUT.search(waited.text) and (of_worker := _first_own_error(filter(_is_workers_exception, incidents))):
        reasons.append(of_worker)
    return next(iter([*reasons, *earlier]), waited)


def _may_have_stopped_a_peer(incident: Incident, *, dead: bool) -> bool:
    """Return True for an exception outside the API server and the client.

    One that ended only a thread counts if the thread is a worker's, or if the engine is known to be `dead`.
    """
    if not incident.chain[0].exception or incident.process.startswith("API") or kinds.CLIENT_ERROR.match(incident.text):
        return False
    return dead or not incident.survived or "Worker" in incident.process


def _is_workers_exception(incident: Incident) -> bool:
    """Return True for a Python exception that a worker did not outlive, by its process's name or by its frames."""
    raised = incident.chain[0]
    of_worker = "Worker" in incident.process or not kinds.WORKER_FRAMES.isdisjoint(raised.functions)
    return of_worker and bool(raised.exception) and not (incident.native or incident.survived)


def _most_informative(incidents: list[Incident]) -> list[Incident]:
    """Return the incidents without those that say less than another does.

    If some complete incident can be a cause, three sorts are dropped: a traceback that is cut off, an exception that
    only quotes another's text, and an error of the clean-up (`late`). If none can, a cut-off traceback may be the best
    clue, so only a cut-off incident without frames is dropped.
    """
    complete = _not_cut_off(incidents)
    possible_causes = [incident for incident in complete if not (incident.survived or _only_waited(incident))]
    if not possible_causes:
        return [incident for incident in incidents if incident in complete or incident.chain[0].functions]
    if not possible_causes[0].late:  # the failure began before the shutdown
        # A device fault, a lack of memory or a segfault stays even if late, since no other process's death causes one.
        complete = [incident for incident in complete if not incident.late or kind_of(incident) in _LOCAL_FAULTS]
    traced = _with_frames(complete)
    return [incident for incident in complete if not _is_only_quoted(incident, traced)]


def _not_cut_off(incidents: list[Incident]) -> list[Incident]:
    """Return the native faults, and the tracebacks that reach their exception and do not break off within it."""
    named = [incident for incident in incidents if incident.native or incident.chain[0].exception]
    return [incident for at, incident in enumerate(named) if not _is_cut_off_echo(incident, named[:at])]


def _with_frames(incidents: Iterable[Incident]) -> list[Raised]:
    """Return the exceptions of these incidents that have a traceback."""
    return [raised for incident in incidents for raised in incident.chain if raised.functions]


def _is_cut_off_echo(incident: Incident, earlier: list[Incident]) -> bool:
    """Return True if an incident is a repeat of an error, cut off in the middle of its text, as at the end of a paste.

    It must follow a traceback among the `earlier` incidents. Its text must be only the start of such a traceback's
    exception, or of a known echo, which is an error that reports the death of another process.
    """
    raised = incident.chain[0]
    earlier_raised = _with_frames(other for other in earlier if not other.survived)
    if incident.native or len(incident.chain) > 1 or not earlier_raised:
        return False
    its_text = raised.text.rstrip(": \n")
    # These are what it may be the start of. If it shows a function in vLLM, they must have been raised there too.
    whole_texts = [
        other_raised.text.rstrip(": \n")
        for other_raised in earlier_raised
        if raised.function in {None, other_raised.function}
    ]
    # A bare `RuntimeError` that vLLM announced as fatal is more likely whole than the start of an echo.
    if not (incident.fatal and its_text in {"RuntimeError", "Exception"}):
        whole_texts += kinds.ECHO_STARTS
    return any(text.startswith(its_text) and text != its_text for text in whole_texts)


def _is_only_quoted(incident: Incident, traced: list[Raised]) -> bool:
    """Return True if an incident only quotes an exception that the log also has with its traceback.

    `traced` are the exceptions with tracebacks. A quote has no frames, and its first line starts one of them.
    """
    raised = incident.chain[0]
    if incident.native or raised.functions:
        return False
    first_line = raised.text.partition("\n")[0]
    return any(other.text.startswith(first_line) for other in traced)


def _rank_as_cause(incident: Incident) -> tuple[bool, ...]:
    """Return a sort key that is greater for an exception that is more likely to have ended the server.

    Most of all, it should have ended more than a thread. Next it should come from vLLM, since an issue may also show a
    client's traceback. Last it should be real output, and not a name in the text of an issue.
    """
    has_log_prefix = bool(incident.level or incident.process)
    of_vllm = has_log_prefix or any(raised.function for raised in incident.chain)
    is_real_output = has_log_prefix or bool(incident.chain[0].functions)
    return not incident.survived, of_vllm, is_real_output


def _last_exception(incidents: list[Incident], booting: bool) -> Incident | None:
    """Return the exception with which a server ended, in a log where nothing was announced as fatal, or None.

    That is the last of those that rank highest as a cause. If several processes logged it, the first is returned.
    """
    raised = [incident for incident in incidents if incident.chain[0].exception]
    best_rank = max(map(_rank_as_cause, raised), default=None)
    best = [incident for incident in raised if _rank_as_cause(incident) == best_rank]
    # vLLM inspects a model in a subprocess. It logs that traceback, and then raises only that the inspection failed.
    if len(best) > 1 and kinds.INSPECTION_FAILED in best[-1].text:
        return best[-2]
    return next((incident for incident in best if incident.chain[0].text == best[-1].chain[0].text), None)


def _host_problem(incident: Incident, booting: bool) -> host.Problem | None:
    """Return the problem of the host that an incident shows, such as a full disk or a broken GPU, or None.

    It is None if the incident also names a specific fault, such as an illegal memory access or a segfault, since that
    is the better cause. The vague `GPU_FAULT` does not hide a problem of the host.
    """
    if kinds.kind_by_wording(incident.text) in _LOCAL_FAULTS - {Kind.GPU_FAULT}:
        return None
    return host.problem_in((raised.text for raised in incident.chain), starting=_is_starting(incident, booting))


def _is_starting(incident: Incident, booting: bool) -> bool:
    """Return True if the server was still starting at an incident."""
    return booting or incident.starting or any(kinds.shows_start_up(raised.functions) for raised in incident.chain)


def _host_error(incident: Incident, problem: host.Problem) -> Cause:
    """Return the `host-error` cause for an incident that shows this problem, with the problem's cure.

    The name and message come from the exception in the chain that has the problem's wording. The place comes from the
    first exception that has a frame in vLLM.
    """
    raised = next(raised for raised in incident.chain if re.search(problem.wording, raised.text))
    in_vllm = next((link for link in incident.chain if link.function), raised)
    file, line_number = in_vllm.place
    return Cause(
        kind=Kind.HOST_ERROR,
        exception=raised.exception,
        function=in_vllm.function,
        file=file,
        line=line_number,
        message=next((line for line in raised.message if re.search(problem.wording, line)), _message(raised)),
        excerpt="\n".join(incident.lines).strip("\n"),
        cure=problem.cure,
    )


def _is_echo(incident: Incident) -> bool:
    """Return True if the incident only reports that another process has died."""
    return not incident.native and bool(kinds.ECHO.search(incident.chain[0].text))


def is_fatal(incident: Incident) -> bool:
    """Return True if the engine cannot have survived the incident."""
    if incident.fatal:
        return True
    text = incident.text
    if "EngineDeadError" in text:
        return True
    # A device fault that CUDA reports at a later call has left the process unable to use its GPU.
    return kinds.is_asynchronous(kinds.kind_by_wording(text) or Kind.UNKNOWN, text)


def kind_of(incident: Incident, booting: bool = False) -> Kind:
    """Return the kind of failure that an incident shows. `booting` says that the server never came up.

    A problem of the host comes first, and then a known wording. A traceback that is cut off, or only reports another
    process's death, is `unknown`. A refused command line or setting is a `config-error`.
    """
    first = incident.chain[0]  # the exception that began the chain
    if _host_problem(incident, booting):
        return Kind.HOST_ERROR
    if kind := kinds.kind_by_wording(incident.text):
        return kind
    if incident.native:
        # A refused command line has no traceback, so it is recorded as native too.
        return Kind.CONFIG_ERROR if kinds.USAGE.search(first.message[0]) else Kind.NATIVE_ABORT
    if any(refusals.is_said_by(raised.text) for raised in incident.chain):
        return Kind.CONFIG_ERROR
    if first.exception is None or _is_echo(incident):
        return Kind.UNKNOWN
    if _is_starting(incident, booting) and any(map(refusals.is_raised_as, incident.chain)):
        return Kind.CONFIG_ERROR
    return Kind.PYTHON_EXCEPTION


def _message(raised: Raised) -> str:
    """Return the line that best describes an exception: its message, or else the code that raised it."""
    lines = [line for line in raised.message if line]
    if lines and (heading := _PYDANTIC_HEADING.match(lines[0])):
        # A sentence quotes it all in one line. The line with `[type=` has the first reason.
        wrapped = list(filter(None, [lines[0][heading.end() :], *lines[1:]]))
        end = next((n for n, line in enumerate(wrapped) if "[type=" in line), 0)
        return _PYDANTIC_ADDITIONS.sub("", ": ".join(wrapped[: end + 1])) or lines[0]
    return lines[0] if lines else raised.source
