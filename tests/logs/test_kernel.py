"""`explain` names the kernel from a CUDA core dump's progress lines, and from compute-sanitizer's."""

import io

import pytest

from harness.logs.reader import explain
from harness.report.causes import explanation

DIED = "(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:1] Worker proc VllmWorker-0 died unexpectedly.\n"
SERVED = '(APIServer pid=6) INFO:     127.0.0.1:1 - "POST /v1/completions HTTP/1.1" 200 OK\n'


def dump(exception, *frames, prefix=""):
    waiting = [f"SM {number}/132 has finished state collection" for number in range(132)]
    lines = [
        *waiting[:100],
        f"Detected an exception of type CUDBG_EXCEPTION_{exception}",
        "  - Device: 0",
        "Stack trace (lane masks: active 0xFFFFFFFF, valid 0xFFFFFFFF):",
        *(f"  #{number}\t0x7f00aa10\t{frame}" for number, frame in enumerate(frames)),
        *waiting[100:],
    ]
    return "".join(f"{prefix}[03:04:05.{number:06}] coredump: {line}\n" for number, line in enumerate(lines))


def read(text):
    return explain(io.BytesIO(text.encode()))


@pytest.mark.parametrize(
    ("exception", "frames", "kind", "kernel"),
    [
        (
            "WARP_ILLEGAL_ADDRESS (14)",
            ["_Z7combineIN7cutlass6half_tELi8EEv6Params"],
            "illegal-memory-access",
            "combine",
        ),
        ("WARP_ASSERT (12)", ["__assertfail", "triton_poi_fused_0"], "device-side-assert", "triton_poi_fused_0"),
        ("WARP_MISALIGNED_ADDRESS (6)", ["_ZZN4vllm6gatherEPfENKUliE_clEi", "outer"], "gpu-fault", "gather"),
        ("WARP_ILLEGAL_ADDRESS (14)", ["??"], "illegal-memory-access", None),
        ("WARP_ILLEGAL_ADDRESS (14)", [], "illegal-memory-access", None),
    ],
)
@pytest.mark.parametrize("before", ["", SERVED * 2000], ids=["paste", "long log"])
@pytest.mark.parametrize("prefix", ["", "vllm-1  | "])
def test_a_core_dump_goes_before_the_death_that_it_causes(exception, frames, kind, kernel, before, prefix):
    cause = read(before + dump(exception, *frames, prefix=prefix) + prefix + DIED)
    assert (cause.kind, cause.kernel) == (kind, kernel)


def test_the_explanation_shows_the_kernel_and_the_whole_symbol():
    cause = read(dump("WARP_ILLEGAL_ADDRESS (14)", "_ZN4vllm6gatherIfEEvPT_") + DIED)
    assert cause.message == "coredump: Detected an exception of type CUDBG_EXCEPTION_WARP_ILLEGAL_ADDRESS (14)"
    text = explanation(cause)
    assert ("The kernel is gather." in text, "_ZN4vllm6gatherIfEEvPT_" in text, "innocent" in text) == (
        True,
        True,
        False,
    )


@pytest.mark.parametrize("place", ["scale+0xec0 in ops.py:43", "void ops::scale<(bool)0>(const float *, int)+0x540"])
def test_compute_sanitizer_gives_the_kernel_and_the_address(place):
    lines = [
        "Invalid __global__ read of size 4 bytes",
        f"    at {place}",
        "    by thread (1,0,0) in block (0,0,0)",
        "    Access to 0x7f00aa10 is out of bounds",
        "    Saved host backtrace up to driver entry point at kernel launch time",
    ]
    cause = read("".join(f"========= {line}\n" for line in lines) + DIED)
    assert (cause.kind, cause.kernel) == ("illegal-memory-access", "scale")
    assert cause.excerpt.endswith("is out of bounds")
