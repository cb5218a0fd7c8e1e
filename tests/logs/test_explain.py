"""From a log to its first real failure."""

import io
import json
from pathlib import Path

import pytest

import harness
from harness import Failure
from tests.support import corpus

SITE = "/usr/lib/python3/site-packages"
SERVED = '(APIServer pid=1) INFO:     127.0.0.1:1 - "POST /v1/completions HTTP/1.1" 200 OK\n'
ILLEGAL = "torch.AcceleratorError: CUDA error: an illegal memory access was encountered"
DEAD = "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue."


def traceback(function, error, source="step()", line=7):
    return (
        "Traceback (most recent call last):\n"
        f'  File "{SITE}/vllm/core.py", line 1, in run\n    go()\n'
        f'  File "{SITE}/vllm/layer.py", line {line}, in {function}\n    {source}\n'
        f'  File "{SITE}/torch/module.py", line 3, in call\n    {source}\n'
        f"{error}\n"
    )


def refusal(function, error):
    """Return the traceback of an exception that vLLM raises itself."""
    return traceback(function, error, "raise ValueError(").replace(
        'torch/module.py", line 3, in call', f'vllm/a.py", line 3, in {function}'
    )


def by(process, text, level="ERROR"):
    logger = f"{level} 01-02 03:04:05 [core.py:9] " if level else ""
    return "".join(f"({process} pid=5) {logger}{line}\n" for line in text.splitlines())


def worker(function, error, name="Worker_TP0"):
    return by(name, "WorkerProc hit an exception.\n" + traceback(function, error))


AFTERMATH = by(
    "EngineCore",
    "EngineCore encountered a fatal error.\n" + traceback("get", "RuntimeError: Worker failed with error 'x'"),
) + by("APIServer", traceback("handle", DEAD))
CRASH = SERVED + worker("rotate", "IndexError: index out of range in self") + AFTERMATH
ROOT = ("python-exception", "IndexError", "rotate")


def explain(text):
    return harness.explain(io.BytesIO(text if isinstance(text, bytes) else text.encode()))


def root(text):
    cause = explain(text)
    return cause.kind, cause.exception, cause.function


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


DISGUISES = {
    "plain": str,
    "colour": each_line(lambda line: "\x1b[0;36m" + line.replace(") ", ")\x1b[0;0m ", 1)),
    "colour, pasted": each_line(lambda line: "^[[1;36m" + line.replace(") ", ")^[[0;0m ", 1)),
    "docker logs -t": each_line(lambda line: f"2026-01-02T03:04:05.123456789Z {line}"),
    "compose": each_line(lambda line: f"vllm-1  | 2026-01-02T03:04:05Z {line}"),
    "kubernetes": each_line(lambda line: f"2026-01-02T03:04:05.1+00:00 stderr F {line}"),
    "journald": each_line(lambda line: f"Jan 02 03:04:05 box vllm[12]: {line}"),
    "srun": each_line(lambda line: f"0: {line}"),
    "a logger of its own": each_line(lambda line: f"[2026-01-02 03:04:05,6] [INFO] [main] [app.child] >>> {line}"),
    "a CI job": each_line(lambda line: f"night tests\tRun the server\t2026-01-02T03:04:05.1Z {line}"),
    "words alone": each_line(lambda line: f"my server: {line}"),
    "line numbers": lambda text: "".join(f"{n:6}\t{line}\n" for n, line in enumerate(text.splitlines(), 5)),
    "a pager's box": each_line(lambda line: f"│ {line:400} │"),
    "an issue": lambda text: f"### Environment\nOS: Ubuntu\n\nIt died.\n```text\n{text}\n```\nThanks\n",
    "docker's json file": each_line(lambda line: json.dumps({"log": line + "\n", "stream": "stdout"})),
    "quoted": each_line(lambda line: f"> {line}"),
    "indented": each_line(lambda line: f"    {line}"),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "bad bytes": lambda text: b"\xff\x00\xfe\n" + text.encode(),
    "after a long life": lambda text: SERVED * 3000 + text,
}


@pytest.mark.parametrize("disguise", DISGUISES)
def test_the_root_is_found_however_the_log_is_dressed(disguise):
    assert root(DISGUISES[disguise](CRASH)) == ROOT


def test_json_records_hold_whole_tracebacks():
    record = {"levelname": "ERROR", "processName": "Worker_TP0", "message": "WorkerProc hit an exception."}
    assert root(json.dumps(record | {"exc_info": traceback("rotate", "IndexError: no")}) + "\n" + AFTERMATH) == ROOT


def test_interleaved_ranks_keep_their_own_frames():
    first, second = worker("rotate", "IndexError: no"), worker("reduce", "KeyError: 1", "Worker_TP1")
    mixed = "".join(a + b for a, b in zip(first.splitlines(True), second.splitlines(True), strict=True))
    assert root(mixed) == ROOT


def test_ranks_that_write_in_the_middle_of_each_others_lines_are_untangled():
    first = worker("rotate", "IndexError: no").splitlines(True)
    second = worker("reduce", "KeyError: 1", "Worker_TP1").replace("pid=5", "pid=6").splitlines(True)
    torn = first[:3] + second[:3]
    for a, b in zip(first[3:], second[3:], strict=True):
        (prefix_a, _, text_a), (prefix_b, _, text_b) = a.partition(") "), b.partition(") ")
        torn += [f"{prefix_a}) {prefix_b}) {text_a}", text_b]
    assert root("".join(torn)) == ROOT


def test_a_chain_of_exceptions_starts_at_its_first():
    chain = traceback("rotate", "IndexError: no") + "\nDuring handling of the above exception, another occurred:\n\n"
    assert root(by("EngineCore", chain + traceback("tidy", "AttributeError: gone"))) == ROOT


@pytest.mark.parametrize(
    "noise",
    [
        by("APIServer", traceback("parse", "ValueError: the prompt is too long")) + SERVED,
        by("Worker_TP0", traceback("probe", "ImportError: no kernels"), "WARNING"),
        by("APIServer", "This can cause `OSError: [Errno 24]` or a CUDA error", "WARNING"),
        by("EngineCore", "No available shared memory broadcast block found in 60 seconds.", "INFO"),
        by("APIServer", "Received request: prompt: 'why do I get a Segmentation fault'", "INFO"),
    ],
)
def test_what_a_server_survives_is_not_a_failure(noise):
    assert explain(noise).kind == "none"
    assert root(noise + CRASH) == ROOT


def test_a_clean_shutdown_is_healthy_though_it_logs_a_dead_engine():
    stopping = by("APIServer", "[shutdown] API server: shutdown triggered", "INFO")
    assert explain(SERVED + stopping + by("APIServer", traceback("handle", DEAD))).kind == "none"
    assert root(stopping + "INFO:     Application startup complete.\n" + CRASH) == ROOT


def test_of_several_lives_the_first_crash_counts():
    assert root(CRASH + "INFO:     Application startup complete.\n" + worker("x", ILLEGAL)) == ROOT


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (ILLEGAL, ("illegal-memory-access", "torch.AcceleratorError", None)),
        (CRASH[CRASH.index("vllm/core.py") :], ROOT),
        (CRASH[: CRASH.index("torch/module")], ("unknown", None, "rotate")),
        (by("APIServer", traceback("handle", DEAD)), ("unknown", DEAD.partition(":")[0], None)),
        (
            "k.py:4: unknown: block: [0,0,0], thread: [1,0,0] Assertion `x < 5` failed.\n" * 900
            + worker("gather", "RuntimeError: CUDA error: device-side assert triggered"),
            ("device-side-assert", "RuntimeError", "gather"),
        ),
        (
            "terminate called after throwing an instance of 'std::length_error'\n  what():  vector\n" + AFTERMATH,
            ("native-abort", "std::length_error", None),
        ),
        (
            "Fatal Python error: Segmentation fault\n\nCurrent thread 0x1:\n"
            f'  File "{SITE}/vllm/a.py", line 1 in inner\n'
            f'  File "{SITE}/vllm/a.py", line 2 in outer\n',
            ("segfault", None, "inner"),
        ),
        (by("EngineCore", "Worker proc VllmWorker-1 died unexpectedly") + AFTERMATH, ("worker-died", None, None)),
        (
            worker("reduce", "RuntimeError: NCCL error: remote process exited")
            + worker("attend", ILLEGAL, "Worker_TP1"),
            ("illegal-memory-access", "torch.AcceleratorError", "attend"),
        ),
        (worker("wait", "TimeoutError: RPC call to execute_model timed out."), ("rpc-timeout", "TimeoutError", "wait")),
        (worker("f", "torch.OutOfMemoryError: CUDA out of memory."), ("out-of-memory", "torch.OutOfMemoryError", "f")),
        ("usage: vllm serve\nvllm serve: error: unrecognized arguments: --x\n", ("config-error", None, None)),
        (
            by("EngineCore", "EngineCore failed to start.\n" + refusal("f", "ValueError: x is not supported")),
            ("config-error", "ValueError", "f"),
        ),
        (
            by("EngineCore", "EngineCore failed to start.\n" + traceback("f", "ValueError: no", "raise ValueError(")),
            ("python-exception", "ValueError", "f"),
        ),
        (
            by("EngineCore", "EngineCore failed to start.\n" + traceback("f", "ValueError: too many", "a, b = c")),
            ("python-exception", "ValueError", "f"),
        ),
    ],
    ids=range(15),
)
def test_each_kind_of_log(log, expected):
    assert root(log) == expected


def test_the_scheduler_dump_is_kept():
    dump = (
        "Dumping scheduler output for model execution: SchedulerOutput(scheduled_new_reqs=[NewRequestData(req_id=a,"
        "prompt_token_ids_len=600,block_ids=([1],),num_computed_tokens=0)], scheduled_cached_reqs=CachedRequestData("
        "req_ids=['b'],resumed_req_ids=set(),num_computed_tokens=[496],num_output_tokens=[3]), "
        "num_scheduled_tokens={a: 600, b: 16}, total_num_scheduled_tokens=616)"
    )
    found = explain(by("EngineCore", dump) + CRASH).scheduled
    steps = [(r.computed_tokens, r.scheduled_tokens, r.generated_tokens) for r in found]
    assert steps == [(0, 600, 0), (496, 16, 3)]


def test_a_dump_on_its_own_line_with_one_entry_for_each_cached_request_is_kept():
    dump = (
        "Dumping scheduler output for model execution:\n"
        "SchedulerOutput(scheduled_new_reqs=[], scheduled_cached_reqs=["
        "CachedRequestData(req_id='a', new_token_ids=[3], num_computed_tokens=900), "
        "CachedRequestData(req_id='b', new_token_ids=[4], num_computed_tokens=70)], num_scheduled_tokens={a: 1, b: 2})"
    )
    found = explain(by("EngineCore", dump) + CRASH).scheduled
    assert [(r.computed_tokens, r.scheduled_tokens) for r in found] == [(900, 1), (70, 2)]


def signature(log):
    return Failure(**dict(explain(log)), symptom="crash").signature


def test_a_signature_survives_what_varies_between_crashes():
    assert signature(worker("attend", ILLEGAL)) == signature(worker("sample", ILLEGAL, "Worker_TP1"))
    assert signature(traceback("f", "KeyError: 'cmpl-a' at 0x7f01, size 497", line=1)) == signature(
        traceback("f", "KeyError: 'cmpl-b' at 0x7f99, size 1024", line=2)
    )


def test_different_bugs_have_different_signatures():
    logs = [("f", "IndexError: no"), ("g", "IndexError: no"), ("f", "TypeError: no"), ("f", "IndexError: other")]
    assert len({signature(worker(*log)) for log in [*logs, ("f", ILLEGAL)]}) == 5


def test_an_empty_log_says_so():
    assert (explain("\n").kind, explain("\n").message) == ("none", "the log is empty")


def test_only_cuda_errors_are_asynchronous():
    assert (explain(worker("f", ILLEGAL)).asynchronous, explain(CRASH).asynchronous) == (True, False)


# Real vLLM 0.29.0 on the CPU, dying in different ways.
CAPTURES = {
    "boot-refusal-speculative-length.log": (
        "config-error",
        "pydantic_core._pydantic_core.ValidationError",
        "create_speculative_config",
    ),
    "clean-shutdown-logging-enginedeaderror.log": ("none", None, None),
    "short-draft-compiled-abort.log": ("device-side-assert", "std::runtime_error", None),
    "short-draft-crash.log": ("python-exception", "IndexError", "forward_static"),
    "sigkill-enginecore.log": ("worker-died", None, None),
    "sigsegv-worker.log": ("segfault", None, None),
    "sigstop-enginecore-then-sigkill-api.log": ("none", None, None),
    "sigterm-during-request.log": ("none", None, None),
    "streamed-crash.log": ("python-exception", "IndexError", "forward"),
}
LOGS = [file for folder in ("logs", "hard-logs") for file in corpus(folder) if file.suffix != ".json"]
LOGS += [file for file in corpus("captures") if file.name in CAPTURES]


@pytest.mark.parametrize("file", LOGS, ids=lambda file: file.name)
def test_the_corpus_is_read_correctly_in_every_disguise(file: Path):
    expected, label = CAPTURES.get(file.name), {}
    if expected is None:
        label = json.loads(file.with_name("expected.json").read_text())[file.name]
        expected = label["kind"], label["exception"], label["function"]
    found = {name: root(disguise(file.read_text())) for name, disguise in DISGUISES.items()}
    assert found == dict.fromkeys(DISGUISES, expected)
    cause = harness.explain(file)
    assert cause.kernel == label.get("kernel", cause.kernel)
    assert label.get("message_must_contain", "") in cause.message
    assert label.get("message_must_not_contain", "\0") not in cause.message
