"""The patterns that recognise each kind of error in a log.

To support a new crash, add a pattern here and a log to `tests/logs/real/`. If the crash's line contains none of
the cues, add a cue too.
"""

import re
from collections.abc import Iterable

from harness.base.terms import DEVICE_FAULTS, Kind

# A compiled CPU kernel checks its indexes too, and stops where it is.
_CPU_BOUNDS_CHECK = r"kernel, .*index out of bounds"

# The first match wins: NCCL, for one, also repeats the CUDA errors that it runs into.
_WORDING = {
    Kind.ILLEGAL_MEMORY_ACCESS: r"illegal memory access|cudaErrorIllegalAddress|CUDA_ERROR_ILLEGAL_ADDRESS"
    r"|Memory access fault by GPU|HSA_STATUS_ERROR_MEMORY_(?:APERTURE_VIOLATION|FAULT)"
    r"|Invalid __\w+__ (?:read|write|atomic)|CUDBG_EXCEPTION_\w*ILLEGAL_ADDRESS",
    Kind.DEVICE_SIDE_ASSERT: r"device-side assert triggered|cudaErrorAssert|thread: \[[\d,]+\] Assertion"
    rf"|CUDBG_EXCEPTION_WARP_ASSERT|{_CPU_BOUNDS_CHECK}",
    Kind.OUT_OF_MEMORY: r"[Oo]ut of memory|OutOfMemoryError|^MemoryError|std::bad_alloc"
    r"|can't allocate memory|CUBLAS_STATUS_ALLOC_FAILED|HSA_STATUS_ERROR_OUT_OF_RESOURCES",
    Kind.GPU_FAULT: r"misaligned address|illegal instruction|unspecified launch failure|hardware stack error"
    r"|invalid program counter|operation not supported on global/shared address space|launch timed out and was"
    r"|Invalid access of peer GPU memory"
    r"|cudaError(?:MisalignedAddress|IllegalInstruction|LaunchFailure)"
    r"|CUDA_ERROR_(?:MISALIGNED_ADDRESS|ILLEGAL_INSTRUCTION|LAUNCH_FAILED)|CUDBG_EXCEPTION_"
    # The other statuses of these libraries, such as NOT_SUPPORTED, refuse the arguments of the call itself.
    r"|(?:CUBLAS|HIPBLAS|CUDNN)_STATUS_(?:EXECUTION_FAILED|INTERNAL_ERROR|MAPPING_ERROR)"
    r"|aborting with error ?: HSA_STATUS_ERROR|HW Exception by GPU",
    Kind.SEGFAULT: r"Segmentation fault|Segfault encountered|Caught signal 11",
    Kind.RPC_TIMEOUT: r"RPC call to \w+ timed out|RayChannelTimeoutError|Engine iteration timed out",
    Kind.NCCL_ERROR: r"NCCL (?:error|communicator was aborted)|nccl\w+Error|DistBackendError"
    r"|Watchdog caught collective operation timeout",
    Kind.WORKER_DIED: r"died unexpectedly|engine core exited unexpectedly|(?:Ray)?Actor(?:Died)?Error"
    r"|Worker \w+ pid \d+ died",
}

# With these, one process notices that another has stopped. The other's own error may be logged a little later.
PEER_FAILURES = {Kind.WORKER_DIED, Kind.NCCL_ERROR, Kind.RPC_TIMEOUT}
# Any other exception with these words gave up waiting, too, in whichever library that was.
TIMEOUT = re.compile(r"^[\w.]*Timeout|\b[Tt]imed out\b|\b[Tt]imeout\b(?!['\"=_])")
# An echo is an error that a process raises because another has died. It is the cause only if the log has no other.
ECHO = re.compile(
    r"Engine(?:Dead|Generate)Error|AsyncEngineDeadError|Worker failed with error|Executor failed"
    r"|Engine core initialization failed|WorkerProc initialization failed|Engine process failed to start"
    r"|Connection (?:closed|reset) by peer|^(?:BrokenPipe|EOF)Error|RuntimeError: cancelled|CancelledError"
)
# This echo has the message of the worker's own error, though not its name or its frames.
QUOTES_WORKER = re.compile(r"Worker failed with error '(?P<message>[^'].*?)(?:', please check|'?$)", re.DOTALL)
# An issue often has the traceback of the reporter's client too.
CLIENT_ERROR = re.compile(r"(?:openai|requests|httpx|httpcore|aiohttp|urllib3?)\.")
# How the common echoes start, for one that is cut off before the words that ECHO looks for.
ECHO_STARTS = (
    "vllm.v1.engine.exceptions.EngineDeadError",
    "vllm.v1.engine.exceptions.EngineGenerateError",
    "vllm.engine.async_llm_engine.AsyncEngineDeadError",
    "asyncio.exceptions.CancelledError",
    "RuntimeError: Worker failed with error",
    "RuntimeError: Executor failed",
    "RuntimeError: Engine core initialization failed",
    "RuntimeError: Engine process failed to start",
    "Exception: WorkerProc initialization failed",
)
IGNORED_EXCEPTIONS = {"KeyboardInterrupt", "SystemExit", "GeneratorExit"}
# An error that is logged at one of these levels was handled.
HARMLESS_LEVELS = {"DEBUG", "INFO", "WARNING"}

# A line that reports a fault by itself, outside any traceback.
NATIVE = re.compile(
    r"CUDA (?:error|failure)\b|Cuda (?:error|failure)|thread: \[[\d,]+\] Assertion|Memory access fault by GPU"
    r"|Segmentation fault|Segfault encountered|Caught signal 11|Fatal Python error|^\s*what\(\):"
    r"|Watchdog caught collective operation timeout|died unexpectedly|engine core exited unexpectedly"
    r"|Worker \w+ pid \d+ died|terminate called|^(?:double free|free\(\): invalid|corrupted size)"
    r"|aborting with error ?: HSA_STATUS_ERROR|HW Exception by GPU"
    r"|^========= Invalid __|coredump: Detected an exception"
)
# The command line was refused, by vLLM's parser or by Python itself.
USAGE = re.compile(
    r"^(?:vllm|\w+\.py)[\w -]*: error: |^\S*python[\d.]*: (?:No module named|Error while finding|can't open)"
)
# The line with which vLLM announces a traceback that ends the engine.
FATAL = re.compile(
    r"EngineCore (?:encountered a fatal error|hit an exception)|WorkerProc hit an exception"
    r"|(?:EngineCore|WorkerProc) failed to start|^Process (?:EngineCore|Vllm|Spawn)\S*:$"
    r"|Exception in worker \S+ while processing|Error executing method \S+ This might cause deadlock"
)
# The same notices in a log's raw bytes, and the API server's. It is quick, and only finds where to read.
DEATH_NOTICE = re.compile(rb"Engine(?:Core (?:encountered|hit|failed)|DeadError)|WorkerProc (?:hit|failed)")
# vLLM inspects a model's class in a subprocess. It logs that process's traceback, and then raises only this.
INSPECTION_FAILED = "failed to be inspected"
# The line with which Python announces a traceback that the process outlives.
SURVIVED = re.compile(r"Exception (?:in thread|ignored)")
# An exception that passes through one of these functions ends the engine, though older releases do not announce that.
ENGINE_LOOPS = {"run_engine_loop", "run_busy_loop", "worker_busy_loop"}
# A traceback with one of these functions is a worker's, even if a paste has lost the name of its process.
WORKER_FRAMES = {"worker_busy_loop", "worker_main", "execute_method", "execute_model", "sample_tokens"}
# The server is on its way down, for whatever reason. Its clean-up often raises errors of its own.
STOPPING = re.compile(r"^Shutting down$|terminating server process|^Finished server process|^KeyboardInterrupt")
STARTING = re.compile(r"failed to start")
# The access log's line for a request that was served or rejected, which shows that the server was alive.
SERVED = re.compile(r'"POST \S+ HTTP/[\d.]+" [24]\d\d')
READY = "Application startup complete"
# The server was told to shut down.
SIGNALLED = re.compile(r"API server: shutdown triggered|Shutting down FastAPI HTTP server")

# Every line that can open an incident, or change how later ones are read, contains one of these cues.
# A mild cue may belong to an error that the server survives.
MILD_CUES = ("Traceback", "File ", "Error:", "Error\n", "Error\\n", "Error\x1b", "Exception", "ERROR ")
GRAVE_CUES = (
    *("an exception", "atal ", "failed to start", "Process ", "EngineDead", "Dumping", "hutting down Fast"),
    *("shutdown trig", "CUDA", "Cuda ", "cudaError", "illegal ", "device-side", "misaligned", "launch failure"),
    *("] Assertion", "fault", "signal 11", "what()", "kernel, ", "Watchdog", "died", "unexpectedly", "terminate"),
    *("free(", "double free", "corrupted", ": error: ", ": No module", ": Error while", ": can't open"),
    *(
        "_STATUS_",
        "HW Exception",
        "========= ",
        "coredump: ",
        "Exception in worker",
        "cause deadlock",
        "worker_busy_loop",
    ),
)

# A traceback with one of these functions comes from a server that is starting.
_STARTUP_FRAMES = re.compile(
    r"create_engine_config|__post_init__|build_async_engine_client|get_kv_cache_config(?:s|_from_groups)?\b"
    r"|_initialize_kv_caches|check_enough_kv_cache_memory|load_model|init_device|parse_args|setup_server"
    r"|from_vllm_config|from_engine_args"
)


def kind_by_wording(text: str) -> Kind | None:
    """Return the kind of failure that an error's text names, or None if it names none."""
    return next((kind for kind, pattern in _WORDING.items() if re.search(pattern, text)), None)


def shows_start_up(functions: Iterable[str]) -> bool:
    """Return True if a traceback with these frames comes from a server that is starting."""
    return any(_STARTUP_FRAMES.search(function) for function in functions)


def is_asynchronous(kind: Kind, text: str) -> bool:
    """Return True if CUDA reports this error at some later call, so that its traceback may show the wrong place."""
    return kind in DEVICE_FAULTS and not re.search(_CPU_BOUNDS_CHECK, text)
