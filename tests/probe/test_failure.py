"""Whether two failures are one bug: the signature, the finer comparison, and the patterns of a scenario."""

import io
from pathlib import Path

import pytest

import harness
from harness.base.terms import Likeness
from harness.journal.upgrade import upgrade_finding
from harness.logs.bug import Bug, group_of
from harness.records.failure import Failure, Gauges
from harness.scenario.schema import FailurePattern

SAME, DIFFERENT, UNKNOWN = Likeness.SAME, Likeness.DIFFERENT, Likeness.UNKNOWN


def traceback(error, function="forward", line="y = layer(x)"):
    return (
        "Traceback (most recent call last):\n"
        '  File "/venv/site-packages/vllm/core.py", line 1, in step\n    run()\n    ^^^^^\n'
        f'  File "/venv/site-packages/vllm/layer.py", line 7, in {function}\n    {line}\n        ^^^^^\n'
        f"{error}\n"
    )


def failure(log, **seen):
    cause = harness.explain(io.BytesIO(log.encode()))
    return Failure(**dict(cause) | {"symptom": "crash"} | seen)


def raised(*where, **seen):
    return failure(traceback(*where), **seen)


def asserted(condition, kernel="unknown"):
    report = f"/src/k.cu:37: {kernel}: block: [2,0,0], thread: [9,0,0] Assertion `{condition}` failed.\n"
    return failure(report + traceback("RuntimeError: CUDA error: device-side assert triggered"))


def sanitized(place):
    return failure(f"========= Invalid __global__ write of size 4 bytes\n=========     at {place}\n")


def dumped(symbol):
    return failure(
        "[01:02:03.4] coredump: Detected an exception of type CUDBG_EXCEPTION_WARP_ILLEGAL_ADDRESS (14)\n"
        f"[01:02:03.5] coredump:   #0\t0x7f00aa10\t{symbol}\n"
    )


def real(name):
    return failure((Path(__file__).parent.parent / "logs/real" / name).read_text().partition("\n\n")[2])


def hang(running=None, waiting=0):
    gauges = None if running is None else Gauges(running=running, waiting=waiting)
    return Failure(symptom="hang", kind="unknown", gauges=gauges)


def bare(kind, symptom="crash", **fields):
    return Failure(symptom=symptom, kind=kind, **fields)


def logged(line):
    return bare("unknown", "request-error", message=f"{line} (HTTP 500: Internal server error)", excerpt=line)


def replied(words):
    return bare("unknown", "request-error", message=words)


ILLEGAL = "torch.AcceleratorError: CUDA error: an illegal memory access was encountered"
CUBLAS = "RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx(handle)`"
QUEUE_ABORT = ":0:rocdevice.cpp :3020: 58 us: Callback: Queue 0x7f45 aborting with error : HSA_STATUS_ERROR_"
DEVICE_FAULTS = {
    traceback(ILLEGAL): "illegal-memory-access",
    QUEUE_ABORT + "MEMORY_APERTURE_VIOLATION: code: 0x29": "illegal-memory-access",
    traceback("RuntimeError: CUDA error: device-side assert triggered", "sample"): "device-side-assert",
    traceback(CUBLAS, "linear"): "gpu-fault",
    traceback("RuntimeError: Triton Error [CUDA]: misaligned address"): "gpu-fault",
    traceback("torch.AcceleratorError: CUDA error: an illegal instruction was encountered"): "gpu-fault",
    traceback("RuntimeError: HIP error: unspecified launch failure"): "gpu-fault",
    traceback("RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"): "gpu-fault",
    "Failed: Cuda error all_reduce.cuh:453 'misaligned address'": "gpu-fault",
    QUEUE_ABORT + "EXCEPTION: code: 0x1016": "gpu-fault",
    "HW Exception by GPU node-1 (Agent handle: 0x5b52) reason :GPU Hang": "gpu-fault",
}
OTHER_ERRORS = {
    traceback("torch.AcceleratorError: CUDA error: out of memory"): "out-of-memory",
    traceback("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`"): "out-of-memory",
    QUEUE_ABORT + "OUT_OF_RESOURCES: code: 0x1008": "out-of-memory",
    traceback("RuntimeError: CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasLt`"): "python-exception",
    "Fatal Python error: Illegal instruction": "native-abort",
}


@pytest.mark.parametrize(("log", "kind"), DEVICE_FAULTS.items(), ids=range(len(DEVICE_FAULTS)))
def test_a_device_fault_keeps_its_kind_and_shares_the_signature_of_its_family(log, kind):
    found = failure(log)
    assert (found.kind, found.asynchronous, found.steady) == (kind, True, False)
    assert found.signature == raised(ILLEGAL).signature
    for member in ("illegal-memory-access", "device-side-assert", "gpu-fault"):
        assert Bug(found).fits(FailurePattern(kind=member))


@pytest.mark.parametrize(("log", "kind"), OTHER_ERRORS.items(), ids=range(len(OTHER_ERRORS)))
def test_other_errors_of_a_device_are_not_in_the_family(log, kind):
    found = failure(log)
    assert found.kind == kind
    assert found.signature != raised(ILLEGAL).signature
    assert not Bug(found).fits(FailurePattern(kind="gpu-fault"))


def test_the_other_fields_of_a_pattern_still_narrow_the_family():
    pattern = FailurePattern(kind="illegal-memory-access", function="linear")
    assert (Bug(raised(CUBLAS, "linear")).fits(pattern), Bug(raised(CUBLAS, "attend")).fits(pattern)) == (True, False)


@pytest.mark.parametrize(
    "saved",
    [
        bare("illegal-memory-access", asynchronous=True),
        bare("python-exception", exception="RuntimeError", message="CUDA error: misaligned address", asynchronous=True),
        bare("python-exception", exception="RuntimeError", message=CUBLAS.partition(": ")[2], function="linear"),
        bare("native-abort", message="CUDA error: unspecified launch failure", asynchronous=True),
    ],
    ids=range(4),
)
def test_a_device_fault_from_an_older_release_is_in_the_family(saved):
    finding, kind = {"failure": saved.model_dump(mode="json")}, saved.kind
    upgrade_finding(finding)
    saved = Failure(**finding["failure"])
    assert saved.kind == kind
    today = raised(ILLEGAL, "attend", asynchronous=False)
    assert (saved.signature, Bug(saved).likeness(today), saved.steady) == (today.signature, UNKNOWN, False)
    assert Bug(saved).fits(FailurePattern(kind="gpu-fault"))


@pytest.mark.parametrize(
    ("found", "kernel"),
    [
        (asserted("i < n", "indexSelectLargeIndex"), "indexSelectLargeIndex"),
        (asserted("i < n", "void at::native::(anonymous namespace)::gather(T *) [with T = float]"), "gather"),
        (asserted("i < n", "operator()"), None),
        (asserted("i < n"), None),
        (sanitized("void vllm::rope_kernel<c10::Half, (bool)1>(const long *)+0x4f0 in pos.cu:31"), "rope_kernel"),
        (sanitized("0x70 in /src/pos.cu:31:void vllm::rope_kernel<float>(const long *)"), "rope_kernel"),
        (sanitized("_fwd_kernel+0x1a0 in attention.py:88"), "_fwd_kernel"),
        (dumped("_ZN4vllm11rope_kernelIfLb1EEEvPKl"), "rope_kernel"),
        (dumped("_Z7combine6Params"), "combine"),
        (dumped("triton_poi_fused_0"), "triton_poi_fused_0"),
        (raised(ILLEGAL), None),
    ],
    ids=range(11),
)
def test_the_kernel_is_read_where_the_log_names_it(found, kernel):
    assert (found.is_device_fault, found.kernel) == (True, kernel)


def test_an_assert_that_a_library_reports_in_its_own_words_is_not_placed_in_that_library():
    found = failure(asserted("i < n").excerpt.splitlines()[0] + "\n" + traceback(CUBLAS, "linear"))
    assert (found.kind, found.assertion, found.function) == ("device-side-assert", "i < n", None)
    assert "CUBLAS_STATUS" in found.message


TOP_K = "mask = logits.topk(k).values.gather(1, index)"
K_TOO_LARGE = raised("RuntimeError: selected index k out of range", "top_k", TOP_K)
K_ZERO = raised("RuntimeError: index -1 is out of bounds for dimension 1 with size 0", "top_k", TOP_K)
LAYER_KEY = "KeyError: 'model.layers.27.self_attn.attn'"
FSM = "Failed to advance FSM for request {} for tokens 17. Please file an issue."
BOUNDS = "index out of bounds: 0 <= tmp{} < {}"

# Two failures, whether a search takes them for one bug, and what the finer comparison says.
PAIRS = {
    "garbage chooses the wording": (K_TOO_LARGE, K_ZERO, True, SAME),
    "the same on real vLLM": (real("top-k-too-large.log"), real("top-k-zero.log"), True, SAME),
    "garbage in the numbers": (raised("ValueError: got nan, not 1"), raised("ValueError: got 0.25, not 1"), True, SAME),
    "another line and wording": (K_ZERO, raised("RuntimeError: sizes differ", "top_k"), False, DIFFERENT),
    "another function": (K_ZERO, raised(f"RuntimeError: {K_ZERO.message}", "top_p", TOP_K), False, DIFFERENT),
    "another exception": (raised("IndexError: no"), raised("KeyError: no"), False, DIFFERENT),
    "two raise statements": (
        raised("RuntimeError: no blocks", "f", "raise RuntimeError("),
        raised("RuntimeError: no draft", "f", "raise RuntimeError("),
        False,
        DIFFERENT,
    ),
    "an edited line": (raised("IndexError: no", "f", "a[i]"), raised("IndexError: no", "f", "b[i]"), True, UNKNOWN),
    "an edited line in PyTorch's words": (K_ZERO, raised(f"RuntimeError: {K_ZERO.message}", "top_k"), False, UNKNOWN),
    "one line, two errors": (raised("TypeError: not callable"), raised("TypeError: too many"), False, UNKNOWN),
    "no traceback": (failure("RuntimeError: no blocks"), failure("RuntimeError: no draft"), False, DIFFERENT),
    "a crash or a stuck rank": (raised("KeyError: 1"), raised("KeyError: 2", symptom="hang"), True, SAME),
    "at boot and later": (raised("KeyError: 1"), raised("KeyError: 1", symptom="boot"), False, DIFFERENT),
    "device faults without details": (raised(ILLEGAL, "attend"), raised(CUBLAS, "linear"), True, UNKNOWN),
    "one untrusted frame": (raised(ILLEGAL), raised(ILLEGAL), True, UNKNOWN),
    "one trusted frame": (raised(ILLEGAL, asynchronous=False), raised(CUBLAS, asynchronous=False), True, SAME),
    "two trusted frames": (
        raised(ILLEGAL, "attend", asynchronous=False),
        raised(ILLEGAL, "rotate", asynchronous=False),
        True,
        DIFFERENT,
    ),
    "one assertion": (asserted(BOUNDS.format(1, 512)), asserted(BOUNDS.format(21, 512)), True, SAME),
    "another bound": (asserted(BOUNDS.format(1, 512)), asserted(BOUNDS.format(1, 1024)), True, UNKNOWN),
    "two assertions": (asserted(BOUNDS.format(1, 512)), asserted("input[0] != 0"), True, DIFFERENT),
    "an assertion and none": (asserted("i < n"), raised(ILLEGAL), True, UNKNOWN),
    "one assertion in two kernels": (asserted("i < n", "gather"), asserted("i < n", "scatter"), True, DIFFERENT),
    "one kernel": (sanitized("void vllm::rope<float>(int)"), dumped("_ZN4vllm4ropeIfEEvi"), True, SAME),
    "two kernels": (sanitized("rope(int)"), sanitized("attend(int)"), True, DIFFERENT),
    "one Xid": (raised(ILLEGAL, xids=[31]), raised(ILLEGAL, xids=[31]), True, UNKNOWN),
    "two Xids of a bad read": (raised(ILLEGAL, xids=[31]), raised(ILLEGAL, xids=[13, 43]), True, UNKNOWN),
    "a bad read and a lost GPU": (raised(ILLEGAL, xids=[31]), raised(CUBLAS, xids=[79]), True, DIFFERENT),
    "a device fault and no memory": (raised(ILLEGAL), bare("out-of-memory"), False, DIFFERENT),
    "a device fault and an exception": (raised(ILLEGAL), K_ZERO, False, DIFFERENT),
    "a device fault and a dead worker": (raised(ILLEGAL), bare("worker-died"), False, UNKNOWN),
    "no memory, twice": (bare("out-of-memory", function="f"), bare("out-of-memory", function="f"), True, SAME),
    "no memory elsewhere": (bare("out-of-memory", function="f"), bare("out-of-memory", function="g"), True, UNKNOWN),
    "two requests' keys": (raised("KeyError: 'cmpl-8f3a-0'"), raised("KeyError: 'chatcmpl-dcba'"), True, SAME),
    "a request's key and a layer's": (raised("KeyError: 'cmpl-8f3a-0'"), raised(LAYER_KEY), True, UNKNOWN),
    "two keys on two lines": (raised("KeyError: 'cmpl-8f3a-0'"), raised(LAYER_KEY, "forward", "a[n]"), True, DIFFERENT),
    "two models' forward": (
        raised("IndexError: no"),
        failure(traceback("IndexError: no").replace("layer.py", "gpt2.py")),
        True,
        DIFFERENT,
    ),
    "one logged error, two requests": (logged(FSM.format("cmpl-8f3a")), logged(FSM.format("cmpl-dcba")), True, SAME),
    "two logged errors": (logged(FSM.format("cmpl-8f3a")), logged("No grammar for cmpl-8f3a"), True, DIFFERENT),
    "one reply, streamed or not": (
        replied("HTTP 500: no block 7"),
        replied("an error event in the stream: no block 9"),
        True,
        SAME,
    ),
    "two replies": (replied("HTTP 500: no block"), replied("HTTP 500: no grammar"), True, DIFFERENT),
    "a reply that says nothing": (*[replied("HTTP 500: Internal server error")] * 2, True, UNKNOWN),
    "two lost connections": (*[replied("the connection was lost")] * 2, True, UNKNOWN),
    "two bare segfaults": (bare("segfault"), bare("segfault"), True, UNKNOWN),
    "segfaults in two places": (bare("segfault", function="f"), bare("segfault", function="g"), True, DIFFERENT),
    "two silent deaths": (bare("unknown"), bare("unknown"), True, UNKNOWN),
    "never scheduled, twice": (hang(0, 1), hang(0, 3), True, SAME),
    "stuck in a step, twice": (hang(1), hang(1), True, UNKNOWN),
    "never scheduled and stuck": (hang(0, 1), hang(1), True, DIFFERENT),
    "stale gauges": (hang(0, 1), hang(0, 0), True, UNKNOWN),
    "a hang from an older release": (hang(), hang(0, 1), True, UNKNOWN),
    "a hang and a timeout": (hang(1), bare("rpc-timeout"), False, UNKNOWN),
    "a hang and an exception": (hang(1), K_ZERO, False, DIFFERENT),
    "one check": (bare("needle-missed", "wrong-output"), bare("needle-missed", "wrong-output"), True, SAME),
    "two checks": (bare("needle-missed", "wrong-output"), bare("low-acceptance", "wrong-output"), False, DIFFERENT),
}


@pytest.mark.parametrize(("a", "b", "one_signature", "likeness"), PAIRS.values(), ids=PAIRS)
def test_two_failures_compare_as_the_table_says(a, b, one_signature, likeness):
    assert (a.signature == b.signature) == one_signature
    assert Bug(a).likeness(b) == Bug(b).likeness(a) == likeness


@pytest.mark.parametrize("pair", PAIRS)
def test_a_failure_that_was_saved_without_the_newer_fields_is_still_the_same_bug(pair):
    today = PAIRS[pair][0]
    saved = Failure.model_validate(today.model_dump(mode="json", exclude={"kernel", "gauges"}))
    assert saved.signature == today.signature
    assert Bug(saved).likeness(today) != DIFFERENT


def test_only_failures_that_python_decides_are_steady():
    steady = [K_ZERO, bare("config-error", "boot"), bare("needle-missed", "wrong-output"), hang(0, 1)]
    kinds = ("nccl-error", "native-abort", "segfault", "out-of-memory", "worker-died", "rpc-timeout", "unknown")
    unsteady = [raised(ILLEGAL), hang(), hang(1), hang(0, 0), *map(bare, kinds)]
    assert [each for each in steady + unsteady if each.steady] == steady


def test_the_kind_hang_names_a_live_hang_whatever_it_is_saved_as():
    hung, dead = (Bug(Failure(symptom=symptom, kind="unknown")) for symptom in ("hang", "crash"))
    as_hang, as_unknown = FailurePattern(kind="hang"), FailurePattern(kind="unknown")
    assert (hung.fits(as_hang), hung.fits(as_unknown), dead.fits(as_hang)) == (True, True, False)


@pytest.mark.parametrize("pair", PAIRS)
def test_a_bug_fits_its_own_pattern(pair):
    bug = Bug(PAIRS[pair][0])
    assert bug.fits(bug.as_pattern())


@pytest.mark.parametrize(
    ("pair", "elsewhere", "in_the_same_place"),
    [
        ("one kernel", True, True),
        ("one untrusted frame", False, True),
        ("an edited line in PyTorch's words", False, True),
        ("a device fault and a dead worker", False, False),
        ("two kernels", False, False),
    ],
)
def test_where_the_logs_cannot_tell_only_the_place_shows_the_same_bug(pair, elsewhere, in_the_same_place):
    a, b, *_ = PAIRS[pair]
    assert [Bug(a).is_shown_in(b, same_place=each) for each in (False, True)] == [elsewhere, in_the_same_place]


def test_a_search_keeps_apart_what_a_detail_tells_apart():
    earlier = []
    for each in (raised(ILLEGAL), sanitized("rope(int)"), sanitized("attend(int)"), sanitized("attend(int)")):
        earlier.append((group_of(each, earlier), each))
    bare_fault, rope, attend, again = (group for group, _ in earlier)
    assert bare_fault == rope != attend == again


def test_a_torch_check_in_a_helper_may_be_that_of_its_caller():
    outer = traceback("RuntimeError: index 9 is out of bounds", "apply", "y = x.gather(k)")
    helper = '  File "/venv/site-packages/vllm/layer.py", line 9, in apply_only\n    y = x.topk(k)\n'
    inner = outer.replace("RuntimeError: index 9 is out of bounds", helper + "RuntimeError: k out of range")
    assert (Bug(failure(outer)).likeness(failure(inner)), Bug(failure(inner)).may_be(failure(outer))) == (
        UNKNOWN,
        True,
    )
    sibling = traceback("RuntimeError: k out of range", "apply_only", "y = x.topk(k)")
    elsewhere, other_class = inner.replace('layer.py", line 9', 'other.py", line 9'), inner.replace("Runtime", "Index")
    assert [Bug(failure(outer)).may_be(failure(each)) for each in (sibling, elsewhere, other_class)] == [False] * 3
