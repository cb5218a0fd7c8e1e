"""The requests and boots until a hunt first hits each of six real bugs, beside uniformly random traffic.

Without arguments both are simulated: the generator's probes are held against each bug's known trigger. With `--real`
and any of the bugs' names, the hunt runs on real vLLM on the CPU, given only the scenario's `server` block. With
`--whole` in place of that, it goes on until every pair is covered, and counts the boots for each bug. With
`--healthy` it hunts on the stand-in, which has no bug, and shows its memory.
"""

import json
import os
import re
import resource
import sys
import tempfile
from pathlib import Path
from statistics import median

import harness
from benchmarks.figures import line
from harness.commands import demo
from harness.commands.hunt import generator
from harness.commands.hunt.edges import Limits
from harness.commands.hunt.space import Space
from harness.scenario import examples
from harness.scenario.schema import Point
from tests.support import Rig

SEEDS, REAL_SEEDS = range(50), (1, 2, 3)
STALL = 10  # seconds. The default of 120 only delays the word "hang"


def length(part):
    return part["prompt_tokens"] + part.get("max_tokens", 0)


# Each bug's limits as vLLM resolves them, its trigger, and the function in its traceback, or None for a hang.
BUGS = {
    "top-k-uninitialised": (
        Limits(512, k=3, block=128, draft=512, budget=2048, most_running=16),
        lambda parts: any("top_k" in part.get("extra_body", ()) and part["max_tokens"] > 1 for part in parts),
        "apply_top_k_only",
    ),
    "dynamic-k-medusa": (
        Limits(1024, k=3, block=128, budget=2048, most_running=16),
        lambda parts: sum(part.get("concurrency", 1) for part in parts if part["max_tokens"] >= 32) > 5,
        "propose",
    ),
    "overlong-max-model-len": (
        Limits(2048, block=128, target=512, budget=2048, most_running=4),
        lambda parts: any(length(part) > 513 for part in parts),
        "forward_static",
    ),
    "prefix-lm-budget-hang": (
        Limits(4096, block=128, budget=2048, most_running=8),
        lambda parts: any(part["prompt_tokens"] > 2048 for part in parts),
        None,
    ),
    "embedding-at-max-length-hang": (
        Limits(512, block=128, budget=256, most_running=8),
        lambda parts: any(part["prompt_tokens"] == 512 for part in parts),
        None,
    ),
    "short-draft": (
        Limits(8192, k=15, block=128, draft=512, budget=1024, most_running=2),
        lambda parts: any(length(part) + 15 > 512 for part in parts),
        "forward_static",
    ),
}


def requests_to_hit(probes, known, is_hit):
    sent = 0
    for probe in probes:
        sent += sum(max(part.get("requests", 1), part.get("concurrency", 1)) for part in probe.parts)
        if is_hit(probe.parts):
            break
        known.note_served(probe.features)
    return sent


def simulated():
    print("| Bug | Hunt | Uniformly random | Times fewer |\n|---|---|---|---|")
    for name, (limits, is_hit, _) in BUGS.items():
        space = Space(limits, Point(server={"model": "any"}), (), generates="embedding" not in name)
        ours, theirs = [], []
        for seed in SEEDS:
            known = generator.Known()
            ours.append(requests_to_hit(generator.covering(space, seed, known), known, is_hit))
            theirs.append(requests_to_hit(generator.at_random(space, str(seed), known, uniform=True), known, is_hit))
        print(f"| `{name}` | {median(ours):g} | {median(theirs):g} | {median(theirs) / median(ours):.2f} |")


def server_alone(name, folder):
    """Return a scenario with only the `server` block of a bug's example."""
    server, file = harness.load_scenario(examples.find(f"cpu-{name}")).server, folder / "hunt.yaml"
    file.write_text(json.dumps({"server": server.model_dump(mode="json"), "timeouts": {"stall": STALL}}))
    return harness.load_scenario(file)


def first_hit(name, seed, folder):
    """Hunt until the bug is hit."""
    function = BUGS[name][2]

    def stop_at_the_hit(progress):
        if (
            progress.line
            and "(hunting" in progress.line
            and (f" in {function} " if function else "HANG") in progress.line
        ):
            raise KeyboardInterrupt

    return harness.hunt(server_alone(name, folder), out=folder / "hunt", seed=seed, on_progress=stop_at_the_hit)


def healthy():
    print("| Requests | Peak MB |\n|---|---|")
    marks = [1_000, 5_000, 10_000]

    def note(progress):
        if marks and (sent := re.search(r"(\d+) requests", progress.activity)) and int(sent[1]) >= marks[0]:
            print(f"| {marks.pop(0):,} | {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} |", flush=True)
            if not marks:
                raise KeyboardInterrupt

    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(HF_HUB_OFFLINE="1", CRASHLADDER_CACHE=folder)
        rig = Rig(Path(folder))
        file = rig.write(server={"max_model_len": 2048}, env={"STANDIN_RECORD": ""}, ladder=None)
        found = harness.hunt(harness.load_scenario(file), out=rig.out, seed=1, max_time=3600, on_progress=note)
    print(f"{found.requests} requests, {found.boots} boots, {len(found.finds)} failures, {found.wall_seconds:.0f} s")


def real(names, seeds=REAL_SEEDS):
    demo.set_up(print)
    print("| Bug | Seed | Requests | Boots | Seconds of probing | Other bugs first |\n|---|---|---|---|---|---|")
    for name in names or BUGS:
        for seed in seeds:
            with tempfile.TemporaryDirectory() as folder:
                found = first_hit(name, seed, Path(folder))
            if found.exit_status != 130:
                print(f"| `{name}` | {seed} | not hit in {found.requests} | {found.boots} | | {len(found.bugs)} |")
                continue
            hit, others = found.finds[-1], len({find.bug for find in found.finds} - {None})
            cells = (f"`{name}`", seed, hit.requests, found.boots, f"{hit.probing_seconds:.0f}", others)
            print("|", " | ".join(map(str, cells)), "|", flush=True)


def whole(names):
    demo.set_up(print)
    print("| Server of | Bugs, with the boots of each one's run | Boots in all | For each bug | Minutes |")
    print("|---|---|---|---|---|")
    for name in names or ("overlong-max-model-len", "top-k-uninitialised"):
        with tempfile.TemporaryDirectory() as folder:
            found = harness.hunt(server_alone(name, Path(folder)), out=Path(folder, "hunt"), seed=1)
        bugs = ", ".join(f"`{find.bug}` {find.boots}" for find in found.bugs)
        each = f"{found.boots / len(found.bugs):.1f}" if found.bugs else ""
        print(line([f"`{name}`", bugs, found.boots, each, f"{found.wall_seconds / 60:.0f}"]), flush=True)


if __name__ == "__main__":
    ways = {"--real": lambda: real(sys.argv[2:]), "--whole": lambda: whole(sys.argv[2:]), "--healthy": healthy}
    ways.get("".join(sys.argv[1:2]), simulated)()
