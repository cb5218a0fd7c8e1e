"""What each command and each function of the API costs, on a usual input and on one ten times as large.

Each is a new process, and its figures leave out the stand-in server. Name some groups, such as `replay`, to run only
those.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from benchmarks.big_log import CRASH, SERVING
from benchmarks.figures import line
from tests.reported_shapes import local_models
from tests.support import DRAFT, Rig

# `wait4` would add the stand-in's seconds, and the memory of the process that started this one.
METER = """
import atexit, os, sys, time

def write_usage():
    kilobytes = open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]
    with open("usage", "w") as file:
        print(time.process_time(), kilobytes, file=file)

atexit.register(write_usage)
import harness
"""
AS_COMMAND = "from harness.cli.main import main; main()"
SCENARIO = "harness.load_scenario('scenario.yaml')"
NO_RECORD = {"STANDIN_RECORD": ""}


@dataclass(frozen=True)
class Task:
    """One row of the table: a command, and the call of the API that does the same if there is one."""

    name: str
    size: str  # of its input
    command: str
    call: str | None = None
    status: int = 0  # with which the command must end, so that no error is taken for speed


def cost(program: str, arguments: str = "", status: int = 0) -> str:
    """Run Python code in a new process, and return its own processor seconds and peak memory as a cell of the table."""
    done = subprocess.run(
        [sys.executable, "-c", METER + program, *shlex.split(arguments)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode != status:
        sys.exit(f"{arguments or program} ended with {done.returncode}:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    seconds, kilobytes = Path("usage").read_text().split()
    return f"{float(seconds):.1f} s, {int(kilobytes) / 1000:.0f} MB"


def write_scenario(*faults: str, **blocks: Any) -> Path:
    """Write `scenario.yaml` for a stand-in with these faults."""
    return Rig(Path.cwd()).write(*faults, env=NO_RECORD, **blocks)


def write_suite(scenarios: int, *faults: str, **blocks: Any) -> None:
    """Write the folder `suite`."""
    for number in range(scenarios):
        Rig(Path.cwd()).add(f"scenario-{number}", *faults, env=NO_RECORD, **blocks)


def tools(times: int) -> Iterator[Task]:
    """The commands that start no server."""
    yield Task("`--help`", "", "--help")
    yield Task("`examples`", "", "examples")

    write_suite(10 * times)
    yield Task("`doctor`", f"{10 * times} scenarios", "doctor suite")

    for number in range(10_000 * times):
        folder = Path("cache", "builds", f"build-{number // 10_000:016x}", str(number // 100))
        folder.mkdir(parents=True, exist_ok=True)
        (folder / str(number)).touch()
    yield Task("`cache`", f"{10_000 * times:,} files", "cache")

    launch = "It crashes:\n```sh\nvllm serve Qwen/Qwen3-0.6B --max-model-len 32768 -tp 2\n```\n"
    Path("issue.md").write_text(f"{launch}```\n{SERVING * 100 * times}{CRASH}```\n")
    yield Task("`import`", f"{900 * times:,} lines", "import issue.md", "harness.import_launch('issue.md')")

    with Path("server.log").open("w") as log:
        log.writelines([SERVING] * (10**7 * times // len(SERVING)) + [CRASH])
    yield Task("`explain`", f"{10 * times} MB", "explain server.log", "harness.explain('server.log')")

    write_scenario(matrix={"args.max-num-seqs": list(range(1, 25 * times + 1))})
    yield Task("`check`", f"{25 * times} variants", "check scenario.yaml", f"harness.check({SCENARIO})")

    rungs = [8192 + step * 340_000 // (5 * times) for step in range(5 * times)]
    settings = shlex.join([*local_models("h200-short-draft"), "--set", f"prompt_tokens={rungs}"])
    yield Task("`twin`", f"{len(rungs)} rungs", f"twin h200-short-draft {settings}")


def ladder(times: int) -> Iterator[Task]:
    """A ladder with a fault at a third of its height that no config predicts, and all that follows such a run."""
    top = 393_216 * times // 10
    size = f"{top:,} tokens"
    fault = f"prompt > {top // 3} and 'FIX' not in env"
    rungs = [top // 48, top // 4, top // 2, top]
    blocks = {"server": {"max_model_len": top + 1024, **DRAFT}, "ladder": {"prompt_tokens": rungs}}

    write_scenario(**blocks)
    yield Task("`run`, no failure", size, "run scenario.yaml --out healthy")
    write_scenario(fault, request={"api": "chat", "text": "natural"}, **blocks)
    yield Task("`run`, a boundary in chat", size, "run scenario.yaml --out chat", status=1)
    write_scenario(fault, **blocks)
    yield Task("`run`, a boundary", size, "run scenario.yaml --out run", f"harness.run({SCENARIO})", status=1)
    yield from after_a_failure(size)


def after_a_failure(size: str) -> Iterator[Task]:
    """The commands that take the folder `run`, whose fault goes with the variable FIX."""
    for format in ("md", "html", "sh", "pytest"):
        call = f"harness.render(harness.load_result('run'), {format!r})"
        yield Task(f"`report --format {format}`", size, f"report run --format {format}", call)
    yield Task("`verify`", size, "verify run --set env.FIX=1", "harness.verify('run', {'env.FIX': 1})")
    yield Task("`reduce`", size, "reduce run", "harness.reduce('run')")


def replay(times: int) -> Iterator[Task]:
    """A file of chat requests of about 400 bytes each, of which the 40th kills the server."""
    lines = 100_000 * times
    size = f"{lines:,} lines"
    with Path("captured.jsonl").open("w") as file:
        for number in range(1, lines + 1):
            text = f"Request {number}. " + "Describe the harbour at low tide, and the café beside it. " * 5
            body = {"model": "theirs", "messages": [{"role": "user", "content": text}], "max_tokens": 2}
            print(json.dumps(body | ({"top_k": 7} if number == 40 else {})), file=file)
    workload = {"replay": "captured.jsonl"}
    fault = "body.get('top_k') == 7 and 'FIX' not in env"

    write_scenario(ladder=None, workload=workload)
    yield Task("`check`", size, "check scenario.yaml", f"harness.check({SCENARIO})")
    write_scenario(ladder=None, repeats=49, workload=workload | {"only": [1, lines // 2, lines]})
    yield Task("`run`, 50 probes of 3 lines", size, "run scenario.yaml --out few")
    write_scenario(ladder=None, repeats=49, workload=workload | {"duration": 0.02})
    yield Task("`run`, 50 probes of 20 ms", size, "run scenario.yaml --out brief")
    write_scenario(fault, ladder=None, workload=workload)
    yield Task("`run`, a crash, shrunk", size, "run scenario.yaml --out run", f"harness.run({SCENARIO})", status=1)
    yield from after_a_failure(size)


def history(times: int) -> Iterator[Task]:
    """Nights of ten scenarios. Each night has its own build and its own job id, and one week in four fails."""
    nights = 365 * times // 10
    size = f"{nights} nights"
    for name, faults in (("good", ()), ("bad", ("prompt >= 113",))):
        write_scenario(*faults)
        cost(AS_COMMAND, f"run scenario.yaml --out {name}", status=len(faults))
    for night in range(nights):
        for number in range(10):
            _copy_run(Path("bad" if night // 7 % 4 == 3 else "good"), night, f"scenario-{number}")

    yield Task("`history`", size, "history nights", "harness.history('nights')")
    yield Task("`history --chart`", size, "history nights --chart history.png")
    yield Task("`compare`", size, "compare nights", "harness.compare('nights')")
    yield Task("`run --history`", size, "run scenario.yaml --out again --history nights", status=1)
    write_suite(10)
    call = "harness.run_suite(['suite'], history='nights')"
    yield Task("`run`, a suite of ten", size, "run suite --out tonight --history nights", call)


def _copy_run(source: Path, night: int, name: str) -> None:
    """Copy a run's result and journal into `nights`, as those of the scenario `name` on that night."""
    folder = Path("nights", f"night-{night}", name)
    folder.mkdir(parents=True)
    date = (datetime(2025, 1, 1, tzinfo=UTC) + timedelta(days=night)).isoformat()
    result = json.loads((source / "result.json").read_text()) | {"scenario": name, "started": date}
    result["findings"][0]["resolved"]["vllm"] = f"0.29.0.dev{night}"
    (folder / "result.json").write_text(json.dumps(result, indent=2))
    first, rest = (source / "journal.jsonl").read_text().split("\n", 1)
    started = json.loads(first) | {"time": date}
    started["scenario"]["name"] = name
    started["private"].append(f"{night:012x}")  # the fingerprint of the job's id
    (folder / "journal.jsonl").write_text(f"{json.dumps(started)}\n{rest}")


def probes(times: int) -> Iterator[Task]:
    """Runs with many probes, huge probes or many scenarios, and a hunt."""
    server = {"max_model_len": 2_000_000}
    write_scenario(server=server, ladder={"prompt_tokens": [100_000]}, repeats=100 * times - 1)
    yield Task("`run`, prompts of 100k", f"{100 * times:,} probes", "run scenario.yaml --out many")
    yield Task("`report`", f"{100 * times:,} probes", "report many", "harness.render(harness.load_result('many'))")
    write_scenario(server=server, ladder={"prompt_tokens": [100_000 * times]}, repeats=8)
    yield Task("`run`, 9 probes", f"{100_000 * times:,} tokens", "run scenario.yaml --out huge")
    write_suite(6 * times, ladder=None)
    yield Task("`run`, a suite", f"{6 * times} scenarios", "run suite")
    write_scenario(server={"max_model_len": 4096 * times, "args": {"max-num-seqs": 4}}, ladder=None)
    call = f"harness.hunt({SCENARIO}, seed=1)"
    yield Task("`hunt`", f"{4096 * times:,} tokens", "hunt scenario.yaml --seed 1", call)


Group = Callable[[int], Iterator[Task]]
GROUPS: dict[str, Group] = {group.__name__: group for group in (tools, ladder, probes, replay, history)}


def measure(group: Group, times: int) -> list[tuple[Task, str, str]]:
    """Do a group's tasks in a new folder, and return each with the cost of its command and of its call."""
    measured = []
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ.update(
            HF_HUB_OFFLINE="1",
            HF_HOME=f"{folder}/hf",
            XDG_CONFIG_HOME=f"{folder}/config",
            DOCKER_HOST=f"unix://{folder}/no-engine.sock",
            CRASHLADDER_CACHE=f"{folder}/cache",
        )
        for task in group(times):
            of_command = cost(AS_COMMAND, task.command, task.status)
            of_call = cost(task.call) if task.call else ""
            print(task.name, task.size, of_command, of_call, sep="; ", file=sys.stderr)
            measured.append((task, of_command, of_call))
    return measured


def main() -> None:
    if unknown := set(sys.argv[1:]) - set(GROUPS):
        sys.exit(f"there is no group {min(unknown)}; choose from {', '.join(GROUPS)}")
    print("| Group | Command | Usual input | Command | API | Ten times | Command | API |\n" + "|---" * 8 + "|")
    for name in sys.argv[1:] or GROUPS:
        for usual, large in zip(measure(GROUPS[name], 1), measure(GROUPS[name], 10), strict=True):
            print(line([name, usual[0].name, usual[0].size, *usual[1:], large[0].size, *large[1:]]), flush=True)


if __name__ == "__main__":
    main()
