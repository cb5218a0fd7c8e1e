"""`--diagnose`: the failing point once more, with every kernel launch waited for."""

from harness.answers import Retrial
from harness.followups.bench import Bench

# A CUDA graph replays its kernels as one launch, so blocking alone would still name the wrong frame.
_SYNCHRONOUS = {
    "server.env.CUDA_LAUNCH_BLOCKING": "1",
    "server.args.enforce-eager": True,
    "server.args.no-enforce-eager": None,
}


def diagnose(bench: Bench) -> Retrial:
    trials = 1 if bench.case.needs_fresh else None  # it may cost one boot, and passes are cheap
    found = bench.retry("diagnosis", _SYNCHRONOUS, trials)
    exact = found.failure and found.failure.model_copy(update={"asynchronous": False})
    return found.model_copy(update={"failure": exact})
