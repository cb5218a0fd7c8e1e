"""Whether the harness keeps up: with a long scan, and with a server that floods its log."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import harness
from harness.base.redact import Redactor
from harness.runtime.log import Log
from tests.support import CRASHLADDER, Rig

LOG_MEGABYTES = 300
SECRETS = [(f"SERVICE_{number}_TOKEN", f"s3cr3t-value-{number}") for number in range(5)]
LOGS = {
    "ordinary serving": '(APIServer pid=1) INFO:     127.0.0.1:41000 - "POST /v1/completions HTTP/1.1" 200 OK\n',
    "logged requests": "(APIServer pid=1) INFO 01-02 03:04:05 [logger.py:49] Received request cmpl-1: prompt: 'Is the "
    "key at http://example.invalid/?a=1 a secret?', params: SamplingParams(n=1, stop_token_ids=[], max_tokens=64)\n",
    "device asserts": "Kernel.cu:113: operator(): block: [1,0,0], thread: [2,0,0] Assertion `index >= 0` failed.\n",
}


def scan_cost(values: int) -> tuple[int, float]:
    """Return the probes of a scan against the stand-in, and the harness's own CPU seconds."""
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(Path(folder))
        blocks = {"ladder": {"prompt_tokens": [1, values]}, "scan": True, "request": {"max_tokens": 1}}
        rig.write(server={"max_model_len": 8192}, env={"STANDIN_RECORD": ""}, **blocks)
        env = os.environ | {"HF_HUB_OFFLINE": "1", "CRASHLADDER_CACHE": folder}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        child = subprocess.Popen([*CRASHLADDER, "run", rig.file, "--out", rig.out], env=env, **quiet)
        usage = os.wait4(child.pid, 0)[2]
        return harness.load_result(rig.out).probes, usage.ru_utime + usage.ru_stime


def log_speed(line: str) -> float:
    """Return the megabytes a second at which a process can print this line through the log's masking."""
    flood = f"import sys\nfor _ in range({LOG_MEGABYTES}): sys.stdout.write({line!r} * {10**6 // len(line)})"
    with tempfile.TemporaryDirectory() as folder:
        log, began = Log(Path(folder, "server.log"), Redactor(SECRETS)), time.monotonic()
        with subprocess.Popen([sys.executable, "-c", flood], stdout=subprocess.PIPE) as server:
            log.follow(iter(partial(os.read, server.stdout.fileno(), 65536), b""))
            log.drain(600)
        return log.size / 1e6 / (time.monotonic() - began)


def main() -> None:
    print("| A log of | MB/s |\n|---|---|")
    for name, line in LOGS.items():
        print(f"| {name} | {log_speed(line):.0f} |", flush=True)
    # Starting up and drawing the report are paid once, and would hide the growth.
    few, start_up = scan_cost(2)
    print("\n| Values in the scan | Probes | CPU for each probe |\n|---|---|---|")
    for values in (400, 4096):
        probes, seconds = scan_cost(values)
        print(f"| {values:,} | {probes:,} | {(seconds - start_up) / (probes - few) * 1000:.1f} ms |", flush=True)


if __name__ == "__main__":
    main()
