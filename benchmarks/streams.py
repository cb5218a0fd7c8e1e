"""512 streams at once against the stand-in, and whether the harness's memory grows with the length of the run."""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import harness
from tests.support import CRASHLADDER, Rig

STREAMS = 512


def main() -> None:
    print("| Duration | Requests | Most streams at once | Peak MB |\n|---|---|---|---|")
    for seconds in (15, 150):
        with tempfile.TemporaryDirectory() as folder:
            rig = Rig(Path(folder))
            workload = {"concurrency": STREAMS, "duration": seconds}
            rig.write(
                workload=workload, request={"max_tokens": 16}, ladder=None, repeats=1, env={"STANDIN_DECODE": "2"}
            )
            env = os.environ | {"HF_HUB_OFFLINE": "1", "CRASHLADDER_CACHE": folder}
            child = subprocess.Popen(
                [*CRASHLADDER, "run", rig.file, "--out", rig.out],
                env=env,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            peak = _peak_while_probing(child, rig.out)
            assert harness.load_result(rig.out).findings[0].conclusion == "no-failure"
            requests = rig.seen("request")
            print(
                f"| {seconds} s, twice | {len(requests)} | {max(each['in_flight'] for each in requests)} | {peak:.0f} |"
            )


def _peak_while_probing(child: subprocess.Popen[bytes], out: Path) -> float:
    """Not afterwards, when the library that draws the chart would hide any growth."""
    peak, journal = 0.0, out / "journal.jsonl"
    while child.poll() is None:
        if journal.exists() and json.dumps("finding") not in journal.read_text():
            peak = int(Path(f"/proc/{child.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1000
        time.sleep(0.2)
    return peak


if __name__ == "__main__":
    main()
