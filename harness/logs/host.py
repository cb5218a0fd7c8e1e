"""The errors that are the host's fault and not vLLM's, each with its cure.

A wording belongs here only if a bug in vLLM is an unlikely cause of it. So these are left out: a refused or reset
connection, which is what one rank sees when another dies; too many open files, which is how a leak ends; and CUDA's
"invalid access of peer GPU memory", which a bad address also causes.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    """One thing that can be wrong with a host."""

    wording: str  # a pattern, which is searched in an exception's name and message
    cure: str
    only_at_start: bool = False  # from a server that has come up, these words may be vLLM's own fault
    breaks_gpu: bool = False  # other ranks fail because of it, and may be the first to say so


# vLLM 0.20 and older take each entry of CUDA_VISIBLE_DEVICES for a number.
UUID_ERROR = r"invalid literal for int\(\) with base 10: '(?:GPU|MIG)-"
# What stands before the system's own words for an error, in Python, C and Rust. Elsewhere they may be a prompt's text.
_REPORTED = r'(?:\[Errno \d+\] |: |message: ")'
ECC_CURE = "the GPU's memory is faulty: see `nvidia-smi -q -d ECC`, and have it reset or choose another with --gpus"

# The first match wins, because CUDA wraps a specific error in a general one.
_PROBLEMS = (
    Problem(
        r"uncorrectable ECC error|cudaErrorECCUncorrectable|CUDA_ERROR_ECC_UNCORRECTABLE",
        ECC_CURE,
        breaks_gpu=True,
    ),
    Problem(
        r"GPU is lost|GPU has fallen off the bus|GPU requires reset",
        "the driver has lost the GPU: look for its Xid in `dmesg`, and reboot the host",
        breaks_gpu=True,
    ),
    Problem(
        r"uncorrectable NVLink error|cudaErrorNvlinkUncorrectable",
        "a link between the GPUs is faulty: see `nvidia-smi nvlink --errorcounters`, and have the GPUs reset",
    ),
    Problem(
        r"system not yet initialized|cudaErrorSystemNotReady|CUDA_ERROR_SYSTEM_NOT_READY",
        "start the fabric manager, in the same version as the driver: `systemctl start nvidia-fabricmanager`",
    ),
    Problem(
        r"unsupported display driver / cuda driver combination|Driver/library version mismatch"
        r"|forward compatibility was attempted on non supported HW",
        "the driver's libraries do not match its kernel module: reboot if the driver was upgraded, "
        "or else keep the image's CUDA compat folder off its library path",
    ),
    Problem(
        r"NVIDIA driver on your system is too old|CUDA driver version is insufficient"
        r"|PTX was compiled with an unsupported toolchain",
        "upgrade the NVIDIA driver, or use a build of vLLM for the CUDA version that `nvidia-smi` shows",
    ),
    Problem(
        r"no kernel image is available",
        "use a build of vLLM that has kernels for this GPU's architecture",
        only_at_start=True,
    ),
    Problem(
        r"busy or unavailable",
        "another process holds the GPU in exclusive mode: see `nvidia-smi`, or choose another GPU with --gpus",
    ),
    Problem(
        r"Failed to infer device type|Found no NVIDIA driver|No (?:CUDA|HIP) GPUs are available"
        r"|no CUDA-capable device is detected|libcuda\.so(?:\.1)?(?:: cannot open| cannot found)"
        r"|CUDA driver initialization failed|CUDA unknown error - this may be due to an incorrectly set up",
        "the server cannot use any GPU: check that `nvidia-smi` works where it runs, and run `crashladder doctor`",
    ),
    Problem(
        r"(?:Import|OS)Error: \S{1,300}\.so[\d.]*: (?:cannot open shared object file|undefined symbol|version `GLIBC)"
        r"|Torch not compiled with CUDA enabled",
        "the install is broken: its PyTorch must be the one that its vLLM was built for, with the same CUDA",
    ),
    Problem(
        r"FlashInfer top-p/top-k sampling unavailable"
        r"|flashinfer-(?:cubin|jit-cache) version \(.{1,40}\) does not match",
        "FlashInfer cannot run in this install: run `vllm download-kernels` there, and check that it suits this GPU",
    ),
    Problem(UUID_ERROR, "this vLLM cannot read a GPU's UUID: give indexes in CUDA_VISIBLE_DEVICES"),
    Problem(
        r"Could not find nvcc|nvcc: (?:command )?not found|No such file or directory: '(?:[^']*/)?(?:nvcc|ninja)'",
        "kernels are compiled on first use: install the CUDA toolkit and ninja, and set CUDA_HOME",
    ),
    Problem(
        r"Failed to find C compiler|No working C\+\+ compiler|Python\.h: No such file"
        # Triton builds this small module of its own before it compiles any kernel.
        r"|CalledProcessError: Command .{0,400}/cuda_utils\.",
        "kernels are compiled on first use: install gcc, g++ and Python's headers, such as the package python3-dev",
    ),
    Problem(
        r"No module named '?vllm(?![\w.])",
        "vLLM is not installed for this Python: install it, or set server.venv or server.image",
    ),
    Problem(
        r"Insufficient space in /dev/shm|Error while creating shared memory segment",
        "free some of /dev/shm; for a container, set `ipc: host` or a larger `shm_size` in server.container",
    ),
    Problem(
        rf"{_REPORTED}(?:No space left on device|Disk quota exceeded)",
        "free some disk space, or move HF_HOME and CRASHLADDER_CACHE to a larger disk",
    ),
    Problem(
        rf"PermissionError: \[Errno 13\]|Permission denied \(os error 13\)|{_REPORTED}Read-only file system",
        "give the server's user access to that path, or move the cache or model to where it has access",
    ),
    Problem(
        r"[Aa]ddress already in use",
        "another program has the port: stop it, or use another port",
        only_at_start=True,
    ),
    Problem(r"GatedRepoError", "accept the model's terms on the Hub, and then run `hf auth login`"),
    Problem(
        r"LocalEntryNotFoundError|OfflineModeIsEnabled|couldn't connect to '\S{1,200}' to load",
        "the model is not in the cache, and the Hub is out of reach: fetch it with `hf download`, or set HTTPS_PROXY",
    ),
    Problem(
        # vLLM's ranks do not speak HTTP to one another, so at start these clients are fetching something.
        r"^(?:httpx|httpcore|requests|urllib3?)[\w.]*\.(?:Connect|NewConnection|Proxy|SSL|URL|ReadTimeout|MaxRetry)"
        r"|HfHubHTTPError: [^\n]{0,20}\b(?:429|5\d\d)\b|CERTIFICATE_VERIFY_FAILED"
        r"|Temporary failure in name resolution|Name or service not known|Network is unreachable",
        "check the network, DNS and HTTPS_PROXY where the server runs; with the models cached, set HF_HUB_OFFLINE=1",
        only_at_start=True,
    ),
)
# Libraries meet one of these first, and raise the telling error while they handle it.
_LOW_LEVEL_ERROR = re.compile(
    r"(?:FileNotFound|OS|Timeout|ConnectionRefused)Error"
    r"|(?:socket|ssl|httpx|httpcore|requests|urllib|huggingface_hub)\d?\."
)
# Before the kind `host-error` existed, these were a `config-error`.
ONCE_REFUSALS = re.compile(
    r"GatedRepoError|LocalEntryNotFoundError|OfflineModeIsEnabled|couldn't connect to '|Failed to infer device type"
    r"|Found no NVIDIA driver|No CUDA GPUs are available|CUDA driver version is insufficient|No module named '?vllm"
    r"|Insufficient space in /dev/shm|No space left on device|[Aa]ddress already in use"
)


def problem_in(chain: Iterable[str], *, starting: bool) -> Problem | None:
    """Return the problem of the host that began a chain of exceptions, or None.

    `chain` has each exception as `name: message`, the first raised first. `starting` says that the server had not come
    up yet. The search goes past an exception only if it is a low-level error, such as OSError, that libraries wrap in a
    clearer one. So a problem that came up while some other error was handled does not count.
    """
    possible = [problem for problem in _PROBLEMS if starting or not problem.only_at_start]
    for text in chain:
        if shown := next((problem for problem in possible if re.search(problem.wording, text)), None):
            return shown
        if not _LOW_LEVEL_ERROR.match(text):
            break
    return None


def is_named_by(words: str, text: str) -> bool:
    """Return True if `words` occur in an error's `text`, and overlap the part that shows a problem of the host."""
    start = text.find(words)
    problem_matches = (match for problem in _PROBLEMS for match in re.finditer(problem.wording, text))
    return start >= 0 and any(match.start() < start + len(words) and start < match.end() for match in problem_matches)
