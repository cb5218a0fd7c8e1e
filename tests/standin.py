"""A stand-in for `vllm serve`, with planted faults. Standard library only, so that it runs in any image.

tests/contract.py holds it to what real vLLM does. It reads these variables:

STANDIN_FAULTS   JSON list of {"when": EXPRESSION, "do": ACTION, "log": ERROR}. The expression sees prompt,
                 max_tokens, k, caching, draft, flags, env, n (this server's requests so far, this one included),
                 cached (prompt tokens that hit the prefix cache), in_flight, body, text and the
                 functions of SETTINGS below. The action "compile" also takes a "sign" of compiling to give, the
                 number of "steps" on STANDIN_CLOCK that it lasts, and an action to do "then".
                 The action "answer, then die" takes the seconds "after" which it does.
STANDIN_ENGINE   a module whose Engine().step(prompt, body) works on each request. Its exception kills the server
STANDIN_NO_START_TIME  /metrics has none, as with several API servers
STANDIN_FLOOD    MiB of warnings that it logs before it answers a request
STANDIN_DECODE   tokens a second, streamed one by one; without it, they come at once
STANDIN_RECORD   a file that gets one JSON line for each boot and each generation request
STANDIN_PREFILL  prompt tokens a second on STANDIN_CLOCK; without it, prefill takes no time
STANDIN_POSITIONS  a draft's limit: it dies once prompt + generated + k is more
STANDIN_ACCEPTED  an expression: the tokens accepted of each draft, or None if nothing is drafted
STANDIN_IMPORTS  it imports a package named vllm, which expressions see, as they do config(model)
STANDIN_VERSION  what /version says
STANDIN_WAIT_FOR  a file that must exist before it serves
STANDIN_SHORTEN  as vLLM 0.33 does, shorten the output that does not fit instead of answering 400
STANDIN_GATHER   an expression: how many requests this one waits for, itself included, so that they overlap
STANDIN_QUIET_DUMP  a CUDA core dump prints no progress lines, as if the driver had none
STANDIN_HANG_UP  after streaming so many tokens, it waits for the client to hang up
STANDIN_WORKER   with --nnodes, an expression over prompt and max_tokens: what a headless member does with a request.
                 It is "raise", "die" or anything false
STANDIN_CLOCK    a file whose size is the time that tests.support.Clock has skipped. A hang or a prefill
                 adds to it, one step for each time that the client asks for /health

The tests boot it a thousand times, and importing pathlib, subprocess and http.server would double a boot's cost.
"""

# ruff: noqa: PTH108, PTH110, PTH123

import json
import mmap
import os
import re
import signal
import socket
import socketserver
import sys
import threading
import time
from collections import Counter

SITE = "/usr/lib/python3/site-packages"
DEAD = "EngineCore encountered an issue. See stack trace (above) for the root cause."
ERRORS = {
    "index": ("forward_static", "IndexError: index out of range in self"),
    "type": ("gumbel_sample", "TypeError: a sampler was given the wrong thing"),
    "illegal": ("forward_{pid}", "torch.AcceleratorError: CUDA error: an illegal memory access was encountered"),
    "assert": ("mamba_get_block_table_tensor", "torch.AcceleratorError: CUDA error: device-side assert triggered"),
    "memory": ("forward", "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {pid} MiB"),
    "uuid": ("device_id_to_physical_device_id", "ValueError: invalid literal for int() with base 10: 'GPU-1'"),
    "driver": ("init_device", "RuntimeError: The NVIDIA driver on your system is too old (found version 12040)."),
    "ecc": ("forward", "torch.AcceleratorError: CUDA error: uncorrectable ECC error encountered"),
    "peer": ("all_reduce", "RuntimeError: Connection closed by peer [10.0.0.2]:4000"),
    "bad k": ("apply_top_k_only", "RuntimeError: selected index k out of range"),
    "bad index": ("apply_top_k_only", "RuntimeError: index -1 is out of bounds for dimension 1"),
    "no output": ("update_from_output", "KeyError: 'cmpl-1'"),
    "index elsewhere": ("gather_logits", "IndexError: index out of range in self"),
    "no layer": ("update_from_output", "KeyError: 'model.layers.27.self_attn.attn'"),
    "disk": ("allocate", "OSError: [Errno 28] No space left on device"),
    "refusal": ("create_engine_config", "ValueError: this configuration is not supported"),
}
LINES = {
    "bad k": "logits.topk(k)",
    "bad index": "logits.topk(k)",
    "refusal": "raise ValueError(",
    "no layer": "layers[name]",
}
CORE_DUMPS = {"illegal": "WARP_ILLEGAL_ADDRESS (14)", "assert": "WARP_ASSERT (12)"}
AT_BOOT = {"die at boot", "never serve"}
WORKERS = []
BLOCK = 16
CHUNK = 1024
CLOCK = os.environ.get("STANDIN_CLOCK")
CLOCK_BYTES_PER_SECOND = 10
HANG_STEP = 10  # seconds on that clock
PREFILL_STEPS = 10
COMPILE_LINES = {
    "log": "Triton kernel JIT compilation during inference: _fwd_kernel. This causes a latency spike",
    "waiting": "No available shared memory broadcast block found in 60 seconds (e.g. compilation).",
}


def parse_flags(words):
    flags, name = {}, "model"
    for word in words:
        if word.startswith("--"):
            name = word[2:]
            flags[name] = True
        elif flags.get(name, True) is True:
            flags[name] = word
    return flags


def read(path):
    with open(path) as file:
        return file.read()


def state_and_birth(pid):
    with open(f"/proc/{pid}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
    return fields[0].decode(), int(fields[19])


def probed(journal):
    """Return the value of the latest probe in a run's journal."""
    events = [json.loads(line) for line in read(journal).splitlines()]
    return [event["step"]["value"] for event in events if event["event"] == "probe"][-1]


FLAGS = parse_flags(sys.argv[2:] if sys.argv[1:2] == ["serve"] else sys.argv[1:])
DRAFT = json.loads(FLAGS.get("speculative-config", "{}"))
LIMIT = int(FLAGS.get("max-model-len", 8192))
NAME = FLAGS.get("served-model-name", FLAGS.get("model"))
POOLING = FLAGS.get("runner") == "pooling"  # it serves only embeddings
SETTINGS = {
    "k": DRAFT.get("num_speculative_tokens", 0),
    "caching": "no-enable-prefix-caching" not in FLAGS,
    "draft": DRAFT,
    "flags": FLAGS,
    "env": os.environ,
    "vllm": __import__("vllm") if "STANDIN_IMPORTS" in os.environ else None,
    "config": lambda model: json.loads(read(f"{model}/config.json")),
    "probed": probed,
}

COUNTERS = [
    "generation_tokens_total",
    *(f"time_to_first_token_seconds_{part}" for part in ("sum", "count")),
    "request_decode_time_seconds_sum",
    *(f"prefix_cache_{part}_total" for part in ("queries", "hits")),
]
DRAFT_COUNTERS = [
    *(f"spec_decode_num_{part}_total" for part in ("drafts", "draft_tokens", "accepted_tokens")),
    *(f'spec_decode_num_accepted_tokens_per_pos_total{{position="{n}"}}' for n in range(SETTINGS["k"])),
]


class Engine:
    started = time.time()
    requests = 0
    in_flight = set()  # noqa: RUF012
    counters = Counter(dict.fromkeys(COUNTERS + DRAFT_COUNTERS * bool(DRAFT), 0))  # noqa: RUF012
    usage = 0.0
    waiting = 0
    dead = False
    stuck = False
    prompts = {}  # noqa: RUF012
    hanging = False
    barriers = {}  # noqa: RUF012
    looked = threading.Event()
    pid = None
    real = None
    lock = threading.Lock()


def say(process, level, text):
    lines = [f"({process} pid={os.getpid()}) {level} 01-02 03:04:05 [core.py:1] {line}\n" for line in text.split("\n")]
    os.write(1, "".join(lines).encode())


def record(**fields):
    if path := os.environ.get("STANDIN_RECORD"):
        with open(path, "a") as file:
            file.write(json.dumps({"pid": os.getpid(), **fields}) + "\n")


def planted(at_boot, **request):
    for fault in json.loads(os.environ.get("STANDIN_FAULTS", "[]")):
        if (fault.get("do") in AT_BOOT) == at_boot and eval(fault["when"], SETTINGS | request):
            return {"do": "crash", "log": "index"} | fault
    return {"do": None}


def skip_time(seconds):
    with open(CLOCK, "a") as file:
        file.write("." * round(seconds * CLOCK_BYTES_PER_SECOND))


def dump_stacks(folder):
    path = f"{folder}/VLLM_STACK_DUMP_for_engine_0_{os.getpid()}.log"
    with open(path, "a") as file:
        file.write(">>> Call stack dump #1\n\n--- thread 2 ---\n  idle\n--- (Main)thread 1 ---\n")
        file.write(f'  File "{SITE}/vllm/v1/engine/core.py", line 9, in stuck_step\n\n{"=" * 64}\n')
    say("EngineCore", "INFO", f"[Watchdog]Dumped stack to {path} due to feed timeout")


def hang():
    if "watchdog-config" in FLAGS:
        dump_stacks(json.loads(FLAGS["watchdog-config"])["dump_dir"])
    Engine.hanging = True
    time.sleep(600)


def pass_a_step(seconds):
    """Skip so many seconds, and wait until the client has looked at the server."""
    skip_time(seconds)
    Engine.looked.clear()
    Engine.looked.wait()


def rename_process(name):
    with open("/proc/self/comm", "w") as file:
        file.write(name)


def compile_kernels(sign, steps):
    """Do no work for so many steps, and give one sign of compiling meanwhile."""
    if sign == "build":
        say("Worker", "INFO", "[aiter] start build [module_gemm]")
    if sign == "reading":
        rename_process("VLLM::Worker")
    compiler = os.fork() if sign == "compiler" else None
    if compiler == 0:
        rename_process("nvcc")
        time.sleep(600)
        os._exit(0)
    for _ in range(steps):
        give_sign(sign)
        pass_a_step(HANG_STEP)
    if compiler:
        os.kill(compiler, signal.SIGKILL)  # it stays a zombie, which is no sign
    if sign == "build":
        say("Worker", "INFO", "[aiter] finish build [module_gemm], cost 200s")


def flood_the_log():
    for _ in range(int(os.environ.get("STANDIN_FLOOD", 0))):
        os.write(1, b"WARNING 01-02 03:04:05 [gpu.py:1] CUDA graph of size 8 was not found in the cache\n" * 12_800)


def give_sign(sign):
    """Give a sign of compiling that must be repeated in each step."""
    if sign in COMPILE_LINES:
        say("Worker", "WARNING", COMPILE_LINES[sign])
    if sign == "cache":
        os.makedirs(f"{os.environ['TRITON_CACHE_DIR']}/{time.time_ns()}")  # noqa: PTH103
    if sign == "reading":
        with open("/dev/zero", "rb") as file:
            file.read(2**20)


def barrier_for(request):
    size = eval(os.environ.get("STANDIN_GATHER", "1"), SETTINGS | request)
    return Engine.barriers.setdefault(size, threading.Barrier(size))


def tokens_of(body):
    """A token is a byte, and the chat template is JSON."""
    prompt = json.dumps(body["messages"]) if "messages" in body else body.get("prompt", body.get("input"))
    return list(prompt.encode()) if isinstance(prompt, str) else prompt


def output_for(text, wanted, action):
    code = re.search(r"secret code is (\d+)", text)
    said = f"It is {code[1]}. " if code and action != "forget" else "No idea. "
    ids = list((said + "".join(f"{n} " for n in range(wanted))).encode())[:wanted]
    changes = {
        "babble": [33] * wanted,
        "diverge": [*ids[:3], 63, *ids[4:]],
        "go blank": [32] * wanted,
        "tip a tie": [ids[0] + 1, *ids[:0:-1]],
    }
    return changes.get(action, ids)


def count(request):
    """The first token takes 0.25 s, and the rest come at 50 a second. Each draft has as many accepted."""
    generated, k = request["max_tokens"], SETTINGS["k"]
    grown = [generated, 0.25, 1, (generated - 1) / 50, request["prompt"] * SETTINGS["caching"], request["cached"]]
    accepted = eval(os.environ.get("STANDIN_ACCEPTED", "k // 2"), SETTINGS | request)
    drafts = 0 if accepted is None else (generated - 1) // (accepted + 1)
    grown += [drafts, drafts * k, drafts * (accepted or 0), *(drafts * (n < (accepted or 0)) for n in range(k))]
    with Engine.lock:
        Engine.counters.update(dict(zip(Engine.counters, grown, strict=False)))


def log_error(name, notice="EngineCore encountered a fatal error.", process="EngineCore"):
    if name == "named assert":
        os.write(2, b"Indexing.cu:9: select_rows: block: [0,0,0], thread: [1,0,0] Assertion `row < rows` failed.\n")
        name = "assert"
    function, error = (text.format(pid=os.getpid()) for text in ERRORS[name])
    frame = f'  File "{SITE}/vllm/model.py", line {os.getpid() % 999 + 1}, in {function}'
    source = LINES.get(name, "step()")
    say(process, "ERROR", f"{notice}\nTraceback (most recent call last):\n{frame}\n    {source}\n{error}")


def log_dump(computed, scheduled, generated):
    cached = f"req_ids=['cmpl-1'],num_computed_tokens=[{computed}],num_output_tokens=[{generated}]"
    dump = f"scheduled_cached_reqs=CachedRequestData({cached}), num_scheduled_tokens={{cmpl-1: {scheduled}}}"
    say("EngineCore", "ERROR", f"Dumping scheduler output for model execution: SchedulerOutput({dump})")


def shut_down(after):
    """As vLLM does, with status 0."""

    def leave():
        os.kill(Engine.pid, signal.SIGKILL)
        os._exit(0)

    threading.Timer(after, leave).start()


def dump_core(error):
    """As CUDA's driver does: it reports on the bare stderr and aborts the worker, which then logs no traceback."""
    frames = ["__assertfail"] * (error == "assert") + ["_ZN4vllm13gather_kernelIfEEvPT_PKli"]
    lines = [
        "SM 1/2 has finished state collection",
        f"Detected an exception of type CUDBG_EXCEPTION_{CORE_DUMPS[error]}",
        "  - Device: 0",
        "Stack trace (lane masks: active 0xFFFFFFFF, valid 0xFFFFFFFF):",
        *(f"  #{number}\t0x7f00aa10\t{frame}" for number, frame in enumerate(frames)),
        "SM 2/2 has finished state collection",
    ]
    if os.environ.get("CUDA_COREDUMP_SHOW_PROGRESS") == "1" and "STANDIN_QUIET_DUMP" not in os.environ:
        os.write(2, "".join(f"[03:04:05.000006] coredump: {line}\n" for line in lines).encode())
    if not (path := os.environ.get("CUDA_COREDUMP_FILE", "core.nvcudmp")).startswith("|"):
        open(path, "w").close()
    say("EngineCore", "ERROR", "Worker proc VllmWorker-0 died unexpectedly, shutting down executor.")


def die(error):
    if error in CORE_DUMPS and os.environ.get("CUDA_ENABLE_COREDUMP_ON_EXCEPTION") == "1":
        dump_core(error)
    elif error:
        log_error(error)
    say("APIServer", "ERROR", f"vllm.v1.engine.exceptions.EngineDeadError: {DEAD}")
    Engine.dead = True
    if not os.environ.get("VLLM_KEEP_ALIVE_ON_ENGINE_DEATH"):
        shut_down(after=0.3)


def take_a_real_step(prompt, body):
    if Engine.dead or not Engine.real:
        return
    try:
        Engine.real.step(prompt, body)
    except Exception:
        traceback = __import__("traceback").format_exc().rstrip()
        traceback = re.sub(r'File "[^"]*/tests/', f'File "{SITE}/vllm/', traceback)
        say("EngineCore", "ERROR", f"EngineCore encountered a fatal error.\n{traceback}")
        die(None)


def on_sigterm(number, frame):
    say("APIServer", "INFO", "[shutdown] API server: shutdown triggered")
    os.kill(Engine.pid, signal.SIGKILL)
    os._exit(0)


class Handler(socketserver.StreamRequestHandler):
    """One HTTP/1.0 request. The connection closes after the reply."""

    disable_nagle_algorithm = True

    def handle(self):
        self.request_line = self.rfile.readline().decode().strip()
        if not self.request_line:
            return
        method, self.path, _ = self.request_line.split()
        self.headers = {}
        while line := self.rfile.readline().decode().strip():
            name, _, value = line.partition(":")
            self.headers[name.lower()] = value.strip()
        getattr(self, f"do_{method}")()

    def send_head(self, status, *headers):
        os.write(
            1, f'(APIServer pid={os.getpid()}) INFO:     127.0.0.1:1 - "{self.request_line}" {status} -\n'.encode()
        )
        self.wfile.write("\r\n".join([f"HTTP/1.0 {status} -", *headers, "", ""]).encode())

    def reply(self, status, body=None):
        data = b"" if body is None else (body if isinstance(body, str) else json.dumps(body)).encode()
        kind = "text/plain" if isinstance(body, str) else "application/json"
        self.send_head(status, f"Content-Type: {kind}", f"Content-Length: {len(data)}")
        self.wfile.write(data)

    def error(self, status, message):
        kind = "BadRequestError" if status == 400 else "InternalServerError"
        return {"error": {"message": message, "type": kind, "param": None, "code": status}}

    def allowed(self):
        key = FLAGS.get("api-key") or os.environ.get("VLLM_API_KEY")
        if key and self.path.startswith("/v1") and self.headers.get("authorization") != f"Bearer {key}":
            self.reply(401, {"error": "Unauthorized"})
            return False
        return True

    def do_GET(self):
        if not self.allowed():
            return
        if self.path == "/health":
            self.note_the_look()
            self.reply(503 if Engine.dead else 200)
        elif self.path.startswith("/health_generate") and os.environ.get("STANDIN_VERSION", "") >= "0.35":
            record(event="health_generate")
            self.reply(*((503, {"reason": "probe_timeout"}) if Engine.hanging else (200,)))
        elif self.path == "/version":
            self.reply(200, {"version": os.environ.get("STANDIN_VERSION", "0.29.0")})
        elif self.path == "/v1/models":
            self.reply(200, {"data": [{"id": NAME, "max_model_len": LIMIT}]})
        elif self.path == "/metrics":
            gauges = {} if "STANDIN_NO_START_TIME" in os.environ else {"process_start_time_seconds": Engine.started}
            if "disable-log-stats" not in FLAGS:
                gauges |= {f"vllm:{name}": value for name, value in Engine.counters.items()}
                gauges["vllm:kv_cache_usage_perc"] = Engine.usage
                gauges["vllm:num_requests_running"] = len(Engine.in_flight) - Engine.waiting
                gauges["vllm:num_requests_waiting"] = Engine.waiting
                gauges['vllm:num_requests_waiting_by_reason{reason="capacity"}'] = Engine.waiting
            self.reply(200, "".join(f"{name} {value}\n" for name, value in gauges.items()))
        else:
            self.reply(404, {"detail": "Not Found"})

    def note_the_look(self):
        if CLOCK:
            record(event="look")
            Engine.looked.set()
            if Engine.hanging:
                skip_time(HANG_STEP)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if not self.allowed():
            return
        if self.path == "/tokenize":
            tokens = tokens_of(body)
            self.reply(200, {"count": len(tokens), "tokens": tokens, "max_model_len": LIMIT})
            return
        if self.path == "/detokenize":
            self.reply(200, {"prompt": bytes(body["tokens"]).decode(errors="replace")})
            return
        if POOLING and self.path != "/v1/embeddings":
            self.reply(404, {"detail": "Not Found"})
            return
        self.fault = {"do": None}
        Engine.in_flight.add(self)
        try:
            self.generate(body)
        except (BrokenPipeError, ConnectionResetError):
            record(event="hung up")
            if self.fault["do"] == "crash on a hang-up":
                die(self.fault["log"])
        finally:
            Engine.in_flight.discard(self)

    def generate(self, body):
        tokens = tokens_of(body)
        prompt, wanted = len(tokens), 0 if POOLING else body.get("max_tokens", 16)
        block, data = (body.get("cache_salt"), *tokens[:BLOCK]), bytes(tokens) if max(tokens) < 256 else b""
        with Engine.lock:
            Engine.requests += 1
            common = len(os.path.commonprefix([Engine.prompts.get(block, b""), data]))  # noqa: RUF071
            cached = common // BLOCK * BLOCK * SETTINGS["caching"]
            Engine.prompts[block] = data
            seen = {"prompt": prompt, "max_tokens": wanted, "n": Engine.requests, "cached": cached}
        options = {key: value for key, value in body.items() if key != "prompt"}
        barrier = barrier_for(seen)
        barrier.wait()
        text, in_flight = data[:20_000].decode(errors="replace"), len(Engine.in_flight)
        received = {"path": self.path, "age": time.time() - Engine.started, "head": tokens[:BLOCK], "tail": text[-40:]}
        record(event="request", **seen, **received, in_flight=in_flight, body=options)
        self.sizes, self.body = seen, body
        self.fault = fault = planted(False, **seen, in_flight=in_flight, body=body, text=text)
        self.output = output_for(text, wanted or 1, fault["do"])

        if os.environ.get("STANDIN_SHORTEN") and prompt < LIMIT:
            wanted = min(wanted, LIMIT - prompt)
        if prompt + wanted > LIMIT or fault["do"] == "reject":
            self.reply(400, self.error(400, f"This model's maximum context length is {LIMIT} tokens."))
            return
        if Engine.dead:
            self.reply(500, self.error(500, DEAD))
            return
        if body.get("stream"):
            self.send_head(200, "Content-Type: text/event-stream")
        if max(tokens) >= 260:
            self.send_events(self.error(400, "A token id is out of vocabulary."), "[DONE]")
            return
        self.prefill(prompt)
        flood_the_log()
        if fault["do"] == "drop":
            return
        wanted = {"say nothing": 0, "stop early": 2}.get(fault["do"], wanted)
        while fault["do"] == "send empty chunks":
            self.send_events(self.chunk(body, prompt, 0))
            time.sleep(0.2)
        if fault["do"] == "compile":
            compile_kernels(fault["sign"], fault["steps"])
            fault["do"] = fault.get("then")
        error = self.misbehave(fault, prompt) or self.run_off_the_table(body, prompt, wanted)
        if not error:
            barrier.wait()  # if one of the gathered requests has failed, the others get no reply
        if not error and body.get("stream"):
            self.decode(body, prompt, wanted)
        count(seen | {"max_tokens": wanted or 1})
        Engine.in_flight.discard(self)  # before the reply, or the client's next request could count this one
        self.finish_reply(body, error, prompt, wanted)
        if fault["do"] == "answer, then die":
            time.sleep(fault.get("after", 0.001))
            die(fault["log"])

    def prefill(self, prompt):
        if speed := float(os.environ.get("STANDIN_PREFILL", 0)):
            for step in range(PREFILL_STEPS):
                Engine.usage = (step + 1) / PREFILL_STEPS
                pass_a_step(prompt / speed / PREFILL_STEPS)
            Engine.usage = 0

    def decode(self, body, prompt, wanted):
        if tokens := int(os.environ.get("STANDIN_HANG_UP", 0)):
            self.send_events(*(self.chunk(body, prompt, generated) for generated in range(1, tokens + 1)))
            self.rfile.read()
            raise BrokenPipeError
        if speed := float(os.environ.get("STANDIN_DECODE", 0)):
            for generated in range(1, wanted):
                time.sleep(1 / speed)
                self.send_events(self.chunk(body, prompt, generated))

    def misbehave(self, fault, prompt):
        """The error to answer with, if any."""
        action = fault["do"]
        if not Engine.dead and (trouble := ask_workers(self.sizes)):
            log_error(trouble)
            die(None)
        take_a_real_step(prompt, self.body)
        if action == "never schedule":
            Engine.waiting += 1
        if action in {"hang", "never schedule"} or Engine.stuck:
            hang()
        if Engine.dead:
            return DEAD
        if action == "crash":
            log_dump(0, prompt, 0)
            die(fault["log"])
            return DEAD
        if action == "die, and stay healthy":
            log_error(fault["log"])
            hang()
        if action == "error":
            log_error(fault["log"], "Error in completion stream generator.", "APIServer")
            return "Internal server error"
        if action == "fail the grammar":
            request = f"cmpl-{time.time_ns():x}"
            say("EngineCore", "ERROR", f"Failed to advance FSM for request {request} for tokens {prompt}.")
            say("APIServer", "ERROR", f"Request {request} failed with an internal error during generation")
            return "Internal server error"
        if action == "exit":
            os._exit(0)
        if action in {"SIGKILL", "SIGTERM", "SIGSEGV"}:
            os.kill(os.getpid(), getattr(signal, action))
            time.sleep(600)
        if action == "restart":  # as a supervisor would, too quickly for /health to show it
            Engine.started += 1
            return "Internal server error"
        Engine.stuck = action == "answer, then hang"
        Engine.dead = action == "answer, then die" and "after" not in fault
        return None

    def run_off_the_table(self, body, prompt, wanted):
        """Dies in the very step that first reads past STANDIN_POSITIONS, as a short draft does."""
        room = int(os.environ.get("STANDIN_POSITIONS", 2**62)) - SETTINGS["k"] - prompt
        if room >= wanted:
            return None
        if room < 1:
            computed = min(prompt + room + SETTINGS["k"], prompt - 1) // CHUNK * CHUNK
            log_dump(computed, min(CHUNK, prompt - computed), 0)
        else:
            self.send_events(*(self.chunk(body, prompt, count) for count in range(1, room + 1)))
            log_dump(prompt + room - 1, 1 + SETTINGS["k"], room)
        die("index")
        return DEAD

    streamed = 0

    def chunk(self, body, prompt, generated, finish=None):
        if POOLING:
            return {"data": [{"embedding": [0.5]}], "usage": {"prompt_tokens": prompt, "completion_tokens": 0}}
        ids, self.streamed = self.output[self.streamed : generated], generated
        said = bytes(ids).decode()
        whole = "delta" if body.get("stream") else "message"
        choice = {"text": said} if "prompt" in body else {whole: {"content": said}}
        choice |= {"token_ids": ids} if body.get("return_token_ids") else {}
        if body.get("logprobs"):  # the next token up is always a near tie
            tops = [{f"token_id:{token}": -0.7, f"token_id:{token + 1}": -0.8} for token in ids]
            listed = [{"top_logprobs": [{"token": k, "logprob": v} for k, v in top.items()]} for top in tops]
            choice["logprobs"] = {"top_logprobs": tops} if "prompt" in body else {"content": listed}
        usage = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        return {"choices": [{"index": 0, "finish_reason": finish, **choice}], "usage": usage}

    def send_events(self, *events):
        lines = (event if isinstance(event, str) else json.dumps(event) for event in events)
        self.wfile.write("".join(f"data: {line}\n\n" for line in lines).encode())

    def finish_reply(self, body, error, prompt, generated):
        reason = "stop" if self.fault["do"] in {"say nothing", "stop early"} else "length"
        last = self.error(500, error) if error else self.chunk(body, prompt, generated, reason)
        if not body.get("stream"):
            self.reply(500 if error else 200, last)
        else:
            self.send_events(last, *([] if error else [last | {"choices": []}]), "[DONE]")


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024

    def server_bind(self):
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self.socket.bind(self.server_address)


def master():
    return FLAGS["master-addr"], int(FLAGS.get("master-port", 29501))


def accept_workers():
    if others := int(FLAGS.get("nnodes", 1)) - 1:
        with socket.create_server(master()) as listener:
            WORKERS.extend(listener.accept()[0].makefile("rw") for _ in range(others))


def ask_workers(request):
    """Return the name of the error that the head meets. As in vLLM, only a request shows that a worker is gone."""
    for worker in WORKERS:
        try:
            with Engine.lock:
                print(json.dumps(request), file=worker, flush=True)
                answer = worker.readline()
        except OSError:
            answer = ""
        if answer != "ok\n":
            return "no output" if answer else "peer"
    return None


def work():
    """Be a headless member. As in vLLM, it outlives the head."""
    while (head := socket.socket()).connect_ex(master()):
        time.sleep(0.02)
    for line in (stream := head.makefile("rw")):
        action = eval(os.environ.get("STANDIN_WORKER", "0"), SETTINGS | json.loads(line))
        if action == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        print("failed" if action else "ok", file=stream, flush=True)
        if action:
            time.sleep(0.02)  # so the head's error is heard first
            log_error("type", "WorkerProc hit an exception.", "Worker_PP1")
    time.sleep(600)


def start_engine(segment):
    """Fork an engine process that, like vLLM's, outlives a killed parent and leaves its segment behind."""
    with open(segment, "w+b") as file:
        file.truncate(64)
        with mmap.mmap(file.fileno(), 64):
            if pid := os.fork():
                return pid
            os.close(1)
            if "headless" in FLAGS:
                rename_process("VLLM::Worker")
            time.sleep(600)
            os._exit(0)


def main():
    segment = f"/dev/shm/{os.environ.get('STANDIN_SEGMENT', 'standin')}-{os.getpid()}-{time.time_ns()}"
    Engine.pid = start_engine(segment)
    signal.signal(signal.SIGTERM, on_sigterm)
    both = [(pid, state_and_birth(pid)[1]) for pid in (os.getpid(), Engine.pid)]
    record(event="boot", argv=sys.argv[1:], env=dict(os.environ), engine=Engine.pid, processes=both, segment=segment)
    say("APIServer", "INFO", f"non-default args: {FLAGS}")
    say("APIServer", "INFO", "variables: " + " ".join(v for k, v in os.environ.items() if k.startswith(("HF_", "MY_"))))
    while not os.path.exists(os.environ.get("STANDIN_WAIT_FOR", "/")):
        time.sleep(0.02)
    fault = planted(True)
    if fault["do"] == "never serve":
        time.sleep(600)
    if fault["do"]:
        log_error(fault["log"], "EngineCore failed to start.")
        os.kill(Engine.pid, signal.SIGKILL)
        os.unlink(segment)
        sys.exit(1)
    if "headless" in FLAGS:
        work()
    accept_workers()
    if module := os.environ.get("STANDIN_ENGINE"):
        Engine.real = __import__(module, fromlist=["Engine"]).Engine()
    resolved = f"num_spec_tokens={SETTINGS['k']}, enable_prefix_caching={SETTINGS['caching']}"
    say("EngineCore", "INFO", f"Initializing a V1 LLM engine (v0.29.0) with config: {resolved}")
    server = Server((FLAGS["host"], int(FLAGS["port"])), Handler)
    os.write(1, b"INFO:     Application startup complete.\n")
    server.serve_forever()


if __name__ == "__main__":
    main()
