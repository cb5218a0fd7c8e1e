"""Saves the snapshots and the small runs that later releases are tested against.

Run it once for each release that saves something new, with the released commit:
`python -m tests.released.save tests/released/COMMIT`. What it has saved is never made again.
"""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import harness
from harness.records.environment import Host
from tests.released.interface import describe
from tests.support import DRAFT, STANDIN

WORK = Path("/tmp/crashladder-saved")  # saved runs record their files' paths, so this one names no machine
BUG = "prompt >= 113 and 'CURED' not in env"


def install_standin(folder):
    """Put the stand-in into `folder` as the program `standin`. Return the variables with which a run finds it."""
    (folder / "vllm").mkdir(parents=True)
    (folder / "vllm" / "__init__.py").touch()
    (folder / "vllm" / "collect_env.py").write_text("print('Collecting environment: a stand-in')")
    (folder / "standin").write_text(
        f"#!{sys.executable} -S\nimport runpy\nrunpy.run_path({STANDIN[-1]!r}, run_name='__main__')"
    )
    (folder / "standin").chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}", "PYTHONPATH": str(folder)}


def write(name, *faults, server=(), **blocks):
    faults = [{"when": fault} if isinstance(fault, str) else fault for fault in faults]
    env = {"STANDIN_FAULTS": json.dumps(faults), "VLLM_TARGET_DEVICE": "cpu"}
    server = {"command": ["standin"], "model": "tiny/model", "env": env, **dict(server)}
    file = WORK / f"{name}.yaml"
    file.write_text(json.dumps({"server": server, "ladder": {"prompt_tokens": [111, 114]}} | blocks))
    return file


def run(file, **options):
    return harness.run(harness.load_scenario(file), out=Path("runs", file.stem), **options)


def save_runs():
    resumed = write("resumed", BUG, server=DRAFT)
    run(resumed, max_boots=1)
    run(resumed, resume=True, diagnose=True)
    harness.verify("runs/resumed", {"env.CURED": 1}, out="runs/verify")

    # As after `kill -9`: the journal ends with a probe in flight, and no result was written.
    folder = run(write("unfinished", BUG)).folder
    lines = (folder / "journal.jsonl").read_text().splitlines(keepends=True)
    last = next(n for n, line in enumerate(lines) if json.loads(line).items() >= {"event": "probe", "boot": 2}.items())
    (folder / "journal.jsonl").write_text("".join(lines[: last + 1]))
    for name in ("result.json", "report.md", "probes.csv", "repro.sh"):
        (folder / name).unlink()
    for log in (folder / "logs").glob("boot-[!12]"):
        shutil.rmtree(log)

    refusal = {"when": "k == 3", "do": "die at boot", "log": "refusal"}
    dies = {"when": "k >= 4", "do": "die at boot", "log": "type"}
    run(write("failed-boot", refusal, dies, server=DRAFT, ladder={"num_speculative_tokens": [2, 4]}))
    run(write("matrix", f"{BUG} and caching", matrix={"prefix_caching": [True, False]}))
    run(write("control", {"when": f"k and {BUG}", "do": "diverge"}, server=DRAFT, checks={"control": True}))
    flags = {"args": {"needed": 1, "idle": 2}}
    run(write("minimize", "'needed' in flags", server=DRAFT | flags, ladder=None), minimize=True)
    (WORK / "capture.jsonl").write_text("".join(f'{{"prompt": "request {n}", "max_tokens": 2}}\n' for n in range(6)))
    run(write("replay", "'request 4' in text", ladder=None, workload={"replay": "capture.jsonl"}))

    (WORK / "broken.yaml").write_text("server: {}")
    suite = [write("healthy"), write("known", BUG, expect={"fails_at": 113}), WORK / "broken.yaml"]
    harness.run_suite(suite, out="runs/suite")
    save_hunts_and_nights()


def save_hunts_and_nights():
    harness.reduce("runs/replay", out="runs/reduced")
    top_k = {"when": "'top_k' in body", "log": "type"}
    hunted = write("hunted", top_k, server={"max_model_len": 64}, ladder=None, timeouts={"linger": 0})
    harness.hunt(harness.load_scenario(hunted), out="runs/hunt", seed=1, max_boots=6)

    known = write("open", BUG, server=DRAFT, known={"exception": "IndexError"}, timeouts={"linger": 0})
    for night, settings in enumerate([{}, {"env.CURED": 1}], 1):
        harness.run_suite([known], out=f"runs/nights/{night}", settings=settings)


def main(target):
    os.environ |= install_standin(WORK / "bin") | {"CRASHLADDER_CACHE": str(WORK / "cache"), "HF_HUB_OFFLINE": "1"}
    os.chdir(WORK)
    try:
        elsewhere = mock.Mock(return_value=Host(machine="elsewhere", boot="first"))
        with (
            mock.patch("harness.runner.resume.this_host", elsewhere),
            mock.patch("harness.commands.shared.source_run.this_host", elsewhere),
        ):
            save_runs()
        shutil.copytree("runs", target, ignore=shutil.ignore_patterns("*.png", "*.html"), dirs_exist_ok=True)
    finally:
        shutil.rmtree(WORK)
    for name, lines in describe().items():
        (target / name).write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
