"""The choice of the first real failure among the incidents of a log."""

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile

from harness.base.terms import DEVICE_FAULTS, Kind
from harness.logs import host, kinds
from harness.logs.incidents import Incident, Raised
from harness.records.failure import Cause

# These start in the process that reports them.
_OWN_FAULTS = {*DEVICE_FAULTS, Kind.OUT_OF_MEMORY, Kind.SEGFAULT}


def root_cause(logged: Sequence[Incident], *, booting: bool, dead: bool) -> Cause | None:
    """Return the first real failure among a log's incidents, or None if none of them is one.

    `booting` says that the server is known never to have come up, and `dead` that the log shows its engine dead.
    """
    echoed = any(map(_is_echo, logged))
    incidents = [incident for incident in logged if _may_be_the_cause(incident, booting, dead, echoed)]
    if not incidents:
        return None
    root = _root(incidents, booting)
    if problem := _host_problem(root, booting):
        return _host_error(root, problem)
    kind = kind_of(root, booting)
    detailed = _with_traceback(root, kind, incidents)
    first = detailed.chain[0]
    raised = next((each for each in detailed.chain if kinds.kind_by_wording(each.text) == kind), first)
    excerpt = root.lines if detailed is root else [*root.lines, *detailed.lines]
    # An exception that words the fault differently from the kernel's own report comes from some later call.
    shows_the_place = not _is_echo(detailed) and kind_of(detailed, booting) == kind
    file, line = first.place if shows_the_place else (None, None)
    return Cause(
        kind=kind,
        exception=raised.exception,
        function=first.function if shows_the_place else None,
        file=file,
        line=line,
        message=_message(raised),
        asynchronous=kinds.is_asynchronous(kind, f"{root.text}\n{detailed.text}"),
        excerpt="\n".join(excerpt).strip("\n"),
    )


def _with_traceback(root: Incident, kind: Kind, incidents: list[Incident]) -> Incident:
    """Return the Python exception that a native fault of this kind led to, or else `root` itself.

    A kernel's own report comes first in the log, but only that exception has a traceback.
    """
    if not (root.native and kind in _OWN_FAULTS and root.chain[0].exception is None):
        return root
    family = DEVICE_FAULTS if kind in DEVICE_FAULTS else {kind}
    for incident in incidents:
        if not incident.native and kind_of(incident) in family and not _is_echo(incident):
            return incident
    return root


def _may_be_the_cause(incident: Incident, booting: bool, dead: bool, echoed: bool) -> bool:
    """Return False for an interrupt, and for a problem of the host that is not what stopped the server.

    `echoed` says that the log reports the death of an engine or a worker. Those announce an exception that ends them,
    so one that they only logged was handled.
    """
    if incident.chain[0].exception in kinds.IGNORED_EXCEPTIONS:
        return False
    problem = _host_problem(incident, booting)
    if problem is None or problem.breaks_gpu or is_fatal(incident):
        return True
    handled = incident.survived or (echoed and bool(incident.level))
    return not handled and (_is_starting(incident, booting) or not dead)


def _root(incidents: list[Incident], booting: bool) -> Incident:
    """Choose the incident that caused the others. As a rule, that is the first fatal one.

    An echo, which only reports that another process has died, counts only if there is nothing else.
    """
    own = _most_informative([incident for incident in incidents if not _is_echo(incident)])
    fatal = [incident for incident in own if is_fatal(incident)]
    if not fatal:
        return _last_exception(own, booting) or (own or incidents)[0]
    first = fatal[0]
    kind = kind_of(first, booting)
    broken_gpu = _first_broken_gpu(fatal, booting)
    if broken_gpu and kind in {Kind.GPU_FAULT, *kinds.PEER_FAILURES}:
        return broken_gpu  # it explains the vaguer fault that another rank reported first
    if kind == Kind.PYTHON_EXCEPTION and first.process.startswith("EngineCore"):
        # The engine trips over the missing output of a worker that has failed, and may be heard first.
        return _first_worker_error(fatal) or first
    if kind in kinds.PEER_FAILURES:
        return _why_peer_stopped(own, fatal) or first
    return first


def _first_broken_gpu(incidents: list[Incident], booting: bool) -> Incident | None:
    """Return the first incident that shows a GPU to be broken, such as by an ECC error, or None."""
    for incident in incidents:
        problem = _host_problem(incident, booting)
        if problem and problem.breaks_gpu:
            return incident
    return None


def _first_worker_error(incidents: list[Incident]) -> Incident | None:
    """Return the first error of a worker that is its own, and that came before the shutdown, or None."""
    for incident in incidents:
        if incident.process.startswith("Worker") and not incident.late and kind_of(incident) not in kinds.PEER_FAILURES:
            return incident
    return None


def _why_peer_stopped(incidents: list[Incident], fatal: list[Incident]) -> Incident | None:
    """Return the incident that explains the first `fatal` one, which only says that another process stopped.

    That is the last exception before it outside the API server, or else a later fault that began in its own process.
    """
    earlier = list(takewhile(lambda incident: incident is not fatal[0], incidents))
    for incident in reversed(earlier):
        if incident.chain[0].exception and not incident.process.startswith("API"):
            return incident
    return next((incident for incident in fatal if kind_of(incident) in _OWN_FAULTS), None)


def _most_informative(incidents: list[Incident]) -> list[Incident]:
    """Leave out the incidents that say less than another does.

    Those are a traceback that is cut off before or in its exception, an exception that is quoted without its
    traceback, and an exception from the clean-up that follows a failure.
    """
    whole = _not_cut_off(incidents)
    causes = [each for each in whole if not each.survived and kind_of(each) not in kinds.PEER_FAILURES]
    if not causes:
        return [each for each in incidents if each in whole or each.chain[0].functions]
    if not causes[0].late:
        whole = [each for each in whole if not each.late or kind_of(each) in _OWN_FAULTS]
    traced = _with_frames(whole)
    return [each for each in whole if not _is_only_quoted(each, traced)]


def _not_cut_off(incidents: list[Incident]) -> list[Incident]:
    """Return the native faults, and the tracebacks that reach their exception and do not break off within it."""
    named = [incident for incident in incidents if incident.native or incident.chain[0].exception]
    return [incident for at, incident in enumerate(named) if not _is_cut_off_echo(incident, named[:at])]


def _with_frames(incidents: Iterable[Incident]) -> list[Raised]:
    """Return the exceptions of these incidents that have a traceback."""
    return [raised for incident in incidents for raised in incident.chain if raised.functions]


def _is_cut_off_echo(incident: Incident, earlier: list[Incident]) -> bool:
    """Return True if an exception that follows a whole traceback is only the start of that one, or of an echo."""
    raised = incident.chain[0]
    traced = _with_frames(other for other in earlier if not other.survived)
    if incident.native or len(incident.chain) > 1 or not traced:
        return False
    start = raised.text.rstrip(": \n")
    texts = [each.text.rstrip(": \n") for each in traced if raised.function in {None, each.function}]
    # A bare `RuntimeError` that vLLM announced as fatal is more likely whole than the start of an echo.
    if not (incident.fatal and start in {"RuntimeError", "Exception"}):
        texts += kinds.ECHO_STARTS
    return any(text.startswith(start) and text != start for text in texts)


def _is_only_quoted(incident: Incident, traced: list[Raised]) -> bool:
    """Return True if an incident is an exception with no traceback, whose first line starts one of the `traced`."""
    raised = incident.chain[0]
    if incident.native or raised.functions:
        return False
    first_line = raised.text.partition("\n")[0]
    return any(other.text.startswith(first_line) for other in traced)


def _weight(incident: Incident) -> tuple[bool, ...]:
    """Rank an exception as the one that ended a server.

    Errors of threads count least. An issue may also show a client's traceback, which has no frame
    in vLLM, or name an exception in its text.
    """
    logged = bool(incident.level or incident.process)
    of_vllm = logged or any(raised.function for raised in incident.chain)
    return not incident.survived, of_vllm, logged or bool(incident.chain[0].functions)


def _last_exception(incidents: list[Incident], booting: bool) -> Incident | None:
    """Return the exception with which a server ended, where nothing was announced as fatal.

    Several processes may have logged that exception, and the first of those is returned.
    """
    complete = [i for i in incidents if i.chain[0].exception]
    heaviest = max(map(_weight, complete), default=None)
    complete = [i for i in complete if _weight(i) == heaviest]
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
    in_vllm = next((each for each in incident.chain if each.function), raised)
    return Cause(
        kind=Kind.HOST_ERROR,
        exception=raised.exception,
        function=in_vllm.function,
        file=in_vllm.place[0],
        line=in_vllm.place[1],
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
    return kinds.is_asynchronous(kinds.kind_by_wording(text) or Kind.UNKNOWN, text)


def kind_of(incident: Incident, booting: bool = False) -> Kind:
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
    if any(
        kinds.is_refusal(raised.exception or "", raised.text, raised.source, raised.file, starting)
        for raised in incident.chain
    ):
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
