"""The priced search against midpoint bisection, on real vLLM on the CPU, and two servers against one.

It takes about half an hour. A number as the argument measures only that many of the drafts, and not the ladder over k.
"""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median

import harness
from harness.commands import demo
from harness.models import tiny

# The draft's positions, and k. Only the first limit is a round number.
DRAFTS = ((512, 15), (700, 7))
WIDE_DRAFT, WIDE_RUNGS = (3001, 5), "[16, 8000]"  # ten times the range


@dataclass(frozen=True)
class Measured:
    boots: int
    seconds: float
    own_seconds: float  # neither booting nor waiting for a reply
    recoveries: list[float]  # the seconds of each failing probe on a server that recovers, with the check after it

    def __str__(self) -> str:
        return f"{self.boots} boots, {self.seconds:.0f} s"


def measure(folder: Path, fails_at: int, *arguments: str) -> Measured:
    out = Path(tempfile.mkdtemp(dir=folder))
    began = time.monotonic()
    subprocess.run([sys.executable, "-m", "harness", "run", *arguments, "--out", out], capture_output=True, check=False)
    seconds = time.monotonic() - began
    result = harness.load_result(out)
    (finding,) = result.findings
    assert (finding.passes_at, finding.fails_at, finding.confirmed) == (fails_at - 1, fails_at, True), finding
    events = list(map(json.loads, (out / "journal.jsonl").read_text().splitlines()))
    recoveries = [end["at"] - sent["at"] for sent, end in pairwise(events) if end.get("outcome", {}).get("recovered")]
    booting = sum(event["seconds"] for event in events if event["event"] == "ready")
    return Measured(
        result.boots, seconds, seconds - booting - sum(probe.seconds for probe in result.probe_log), recoveries
    )


def main() -> None:
    demo.set_up(print)
    most = int(sys.argv[1]) if len(sys.argv) > 1 else None
    print("| Case | Boundary | Midpoint | Priced | Priced, without config hints | The same, two servers |")
    print("|---|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as name:
        folder, runs = Path(name), []
        for positions, k in (*DRAFTS, WIDE_DRAFT)[:most]:
            tiny.write_dflash(draft := folder / f"dflash-{positions}", positions)
            case = ("cpu-short-draft", "--set", f"speculative.model={draft}", "--set", f"num_speculative_tokens={k}")
            case += ("--set", f"ladder.prompt_tokens={WIDE_RUNGS}") if (positions, k) == WIDE_DRAFT else ()
            measure(folder, positions - k, *case)  # so that no strategy pays for the cold first boot
            ways = (("--strategy", "midpoint"), (), ("--no-config-hints",), ("--no-config-hints", "--servers", "2"))
            runs.append([measure(folder, positions - k, *case, *way) for way in ways])
            cells = " | ".join(map(str, runs[-1]))
            print(f"| Draft limit {positions}, k {k} | {positions - k - 1} / {positions - k} | {cells} |", flush=True)
        if most is None:
            by_k = [measure(folder, 12, "cpu-short-draft-k", "--strategy", way) for way in ("midpoint", "priced")]
            print(f"| Draft limit 512, by k | 11 / 12 | {by_k[0]} | {by_k[1]} | | |")

    midpoint, priced, *_ = (sum(run.seconds for run in column) for column in zip(*runs, strict=True))
    own = sum(row[1].own_seconds for row in runs)
    print(f"\nBy length, {midpoint / priced:.1f} times faster in total. The harness's own share: {own / priced:.1%}.")
    recoveries = [seconds for row in runs for run in row for seconds in run.recoveries]
    times = f"median {median(recoveries):.2f} s, most {max(recoveries):.2f} s"
    print(f"{len(recoveries)} probes failed on a server that recovers: {times}.")


if __name__ == "__main__":
    main()
