"""What the sanitizer costs on real vLLM on the CPU, and whether it raises false alarms.

Without arguments it times the same requests with and without the sanitizer. With `--alarms` and any names of launches
of `cpu-sanitize-hunt`, it sends a hunt's traffic to each, and lists every alarm. With `--first-hit` it hunts on the
silent launch of vLLM #57941, until the first alarm.
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import median
from unittest.mock import patch

import harness
from harness.commands import demo
from harness.commands.hunt import options
from harness.commands.hunt.hunter import Hunter
from harness.logs.describe import one_line
from harness.records.looked import in_all
from harness.report.inside import about_checks
from harness.scenario import examples

SILENT = {"args.compilation-config": None}  # the stock rotary operator
NO_TRITON = {f"env.{name}": None for name in ("VLLM_USE_V2_MODEL_RUNNER", "TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES")}
TIMED = {
    "V2 runner with DFlash, interpreted": SILENT,
    "V1 runner, operators alone": SILENT | NO_TRITON | {"speculative": None},
}
BOOTS, PROBES = 3, 12
REQUESTS = 300  # for each launch
# Each kills stock vLLM on some launch. That is no alarm, and would cost a boot each time.
LEFT_OUT = {"seed"}
LEFT_OUT_WITH_A_DRAFT = {"top_k"}


def seconds(settings):
    """Return the median time of a probe on one boot. Each has a prompt of 256 tokens and generates 32."""
    probes = {"ladder.prompt_tokens": [256], "max_tokens": 32, "repeats": PROBES, "timeouts.linger": 0}
    with tempfile.TemporaryDirectory() as folder:
        result = harness.run(harness.load_scenario(examples.find("cpu-short-draft"), settings | probes), out=folder)
    assert result.exit_status == 0, result.findings
    return median(row.seconds for row in result.probe_log[2:] if row.generated_tokens == 32)


def cost():
    print("| Server | Stock, ms | Sanitized, ms | Cost |\n|---|---|---|---|")
    for name, settings in TIMED.items():
        boots = [[seconds(settings | {"sanitize": is_on}) for is_on in (False, True)] for _ in range(BOOTS)]
        print(f"    each pair of boots, in seconds: {boots}", file=sys.stderr)
        stock, sanitized = map(min, zip(*boots, strict=True))
        print(f"| {name} | {stock * 1000:.1f} | {sanitized * 1000:.1f} | {sanitized / stock - 1:+.1%} |", flush=True)


def traffic_on(name):
    """Send a hunt's traffic to one launch. No failure is reduced or bisected."""
    scenario = harness.load_scenario(examples.find("cpu-sanitize-hunt"), {"matrix.variant": [name]})
    left_out = LEFT_OUT | (LEFT_OUT_WITH_A_DRAFT if "speculative" in scenario.variants[name] else set())
    kept = tuple(option for option in options.GENERATION if option.name not in left_out)

    def stop_when_enough(hunter, find=None, earlier=None):
        if hunter._state.requests >= REQUESTS:
            raise KeyboardInterrupt
        return find

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(options, "GENERATION", kept),
        patch.object(Hunter, "_reduce", stop_when_enough),
        patch.object(Hunter, "_show_coverage", stop_when_enough),
    ):
        return harness.hunt(scenario, out=folder, seed=1, max_time=600)


def alarms(names):
    print("| Launch | Requests | Alarms | Other failures |\n|---|---|---|---|")
    hunts = []
    for name in names or harness.load_scenario(examples.find("cpu-sanitize-hunt")).variants:
        hunts.append(hunt := traffic_on(name))
        failures = [find.failure for find in hunt.finds]
        print(f"| `{name}` | {hunt.requests} | {sum(bool(each.check) for each in failures)} |", end=" ")
        print(sum(not each.check for each in failures), "|", hunt.coverage[0].trouble or "")
        for signature, count in Counter(each.signature for each in failures).items():
            first = next(find for find in hunt.finds if find.failure.signature == signature)
            print(f"    {count} x {one_line(first.failure)} {json.dumps(first.traffic) if first.failure.check else ''}")
        sys.stdout.flush()
    print(sum(hunt.requests for hunt in hunts), "requests.", about_checks(in_all(h.coverage[0].looked for h in hunts)))


def first_hit():
    print("| Seed | Requests | Boot | First alarm |\n|---|---|---|---|")
    server = harness.load_scenario(examples.find("cpu-short-draft"), SILENT | {"sanitize": True}).server
    for seed in (1, 2, 3):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "launch.yaml").write_text(json.dumps({"server": server.model_dump(mode="json")}))
            scenario = harness.load_scenario(Path(folder, "launch.yaml"))
            finds = harness.hunt(scenario, out=Path(folder, "hunt"), seed=seed, max_boots=1).finds
        hits = [f"{find.requests} | {find.boot} | {one_line(find.failure)}" for find in finds if find.failure.check]
        print(f"| {seed} | {hits[0] if hits else '| | none'} |", flush=True)


if __name__ == "__main__":
    demo.set_up(print)
    {"--alarms": lambda: alarms(sys.argv[2:]), "--first-hit": first_hit, "": cost}["".join(sys.argv[1:2])]()
