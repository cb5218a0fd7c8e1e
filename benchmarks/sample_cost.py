"""What the default sample adds to a healthy run. The whole harness runs against the stand-in, at an H200's prices."""

import math
import os
import random
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from unittest import mock

from benchmarks.figures import Table, line
from harness.base import timing
from harness.runtime import registry
from tests import memory, noise, standin
from tests.clock import Clock
from tests.support import DRAFT, NO_SAMPLE, Rig

BOOT, PREFILL, DECODE = 180, 10_000, 100  # seconds, and tokens a second
NOISE = noise.GPUS["Experts"]
SEEDS = 5
TABLE = Table(
    ("Healthy run", "Without", "Boots added", "Time added, mean", "At most", "Sampled at"),
    naming=1,
    at_most=("Boots added", "At most"),
)
LOAD = {"concurrency": 32, "requests": 200}
CASES = {
    "One prompt of 100 tokens": {"ladder": {"prompt_tokens": [100]}},
    "Prompts up to 32k": {"ladder": {"prompt_tokens": ["1k", "8k", "32k"]}},
    "Prompts up to 350k": {"ladder": {"prompt_tokens": ["8k", "120k", "150k", "260k", "350k"]}},
    "One prompt of 1M": {"ladder": {"prompt_tokens": [1_000_000]}},
    "Replies of 4,000 tokens": {"ladder": {"prompt_tokens": [500]}, "request": {"max_tokens": 4000}},
    "k of 1, 7 and 15, at 60k": {"ladder": {"num_speculative_tokens": [1, 7, 15]}, "request": {"prompt_tokens": "60k"}},
    "200 prompts of 4k, 32 at once": {"ladder": {"prompt_tokens": ["4k"]}, "workload": LOAD},
}


def priced_run(blocks, seed):
    """Return the result of a healthy run on a simulated GPU, and how long it took on that GPU's clock."""
    clock, askings = Clock(), defaultdict(count)
    planted, scores_at = standin.StandIn.planted, standin.scores_at

    def charged(server, *, at_boot, **seen):
        if not at_boot:
            batch = blocks.get("workload", {}).get("concurrency", 1) if seen["prompt"] > noise.SHORT else 1
            clock.skip((seen["prompt"] - seen["cached"]) / PREFILL + seen["max_tokens"] / DECODE / batch)
        return planted(server, at_boot=at_boot, **seen)

    def noisy(*arguments):
        # The noise follows the token and how often it was asked for, since requests come in no fixed order.
        chance = random.Random(f"{seed} {arguments[:3]} {next(askings[arguments[:3]])}")
        # Each of the two paths gets half of the variance.
        size = chance.lognormvariate(math.log(NOISE.median), NOISE.sigma) * chance.gauss() / math.sqrt(2)
        return {token: score + size for token, score in scores_at(*arguments).items()}

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for change in (
            timing.given(timing.Timing(clock, timing.Waits(poll=0.01))),
            mock.patch.dict(os.environ, HF_HUB_OFFLINE="1", CRASHLADDER_CACHE=folder),
            mock.patch.dict(registry.RUNTIMES, process="tests.memory:MemoryRuntime"),
            mock.patch.object(memory.MemoryRuntime, "clock", clock),
            mock.patch.object(memory, "BOOT_SECONDS", BOOT),
            mock.patch.object(standin.StandIn, "planted", charged),
            mock.patch.object(standin, "scores_at", noisy),
            mock.patch("harness.runner.runner.Runner.gpus", ["an H200"]),
            mock.patch("harness.runner.options.Job.is_on_cpu", return_value=False),
            mock.patch("harness.public.files.render_chart", return_value=b""),
        ):
            stack.enter_context(change)
        clock.freeze()
        began, server = clock.monotonic(), DRAFT | {"max_model_len": 2_000_000}
        result = Rig(Path(folder)).run(server=server, env={"STANDIN_RECORD": ""}, **blocks)
        assert result.exit_status == 0
        return result, clock.monotonic() - began


def row(name, blocks):
    plain, seconds = priced_run(blocks | {"checks": NO_SAMPLE}, 0)
    sampled = [priced_run(blocks, seed) for seed in range(SEEDS)]
    shares = [each / seconds - 1 for _, each in sampled]
    boots = max(result.boots for result, _ in sampled) - plain.boots
    length = min(result.findings[0].sample.prompt_tokens for result, _ in sampled)
    return line([name, f"{seconds:.0f} s", boots, f"{sum(shares) / SEEDS:.1%}", f"{max(shares):.1%}", f"{length:,}"])


def main():
    TABLE.show(row(name, blocks) for name, blocks in CASES.items())


if __name__ == "__main__":
    main()
