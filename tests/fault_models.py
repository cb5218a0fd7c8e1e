"""Faults that behave as they might on a GPU, each with the answer that is right for it.

The models and their rates are assumptions: none was measured on a GPU. Each takes seeded dice, and returns a `Planted`.
"""

import random
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace

from harness.journal.cases import clearance_of
from harness.records.failure import Failure
from harness.records.problem import Hint, KnownFailure, Problem
from harness.records.result import Finding, Rate
from harness.search.axes.builds import spare_boots_for
from harness.search.verdicts import Verdict
from tests.simulation import DIES_AT_BOOT, PROBLEM, Fault, Late, simulate

LENGTH = replace(PROBLEM, linger=8)
SHORT = Problem((128, 256, 1024, 2048), reaches=(16, 1, 0), linger=8)
K = Problem((1, 15), needs_boot=True, linger=8)
COMMITS = replace(K, rungs=(0, 199), versions=True, spare_boots=spare_boots_for(200), known=KnownFailure(199, 3, 4))
MODELS = {}


@dataclass(frozen=True)
class Planted:
    problem: Problem
    fault: Fault
    is_right: Callable[[Verdict], bool]
    is_true: Callable[[Verdict], bool] = lambda verdict: False  # of an answer that says less, and nothing false


def model(name):
    return lambda function: MODELS.setdefault(name, function)


def run(name, seed, fleet=None):
    """Return a model's seeded fault, and its search. Every failure is taken for a device fault."""
    planted = (MODELS | TOO_HARD)[name](random.Random(f"{name} {seed}"))
    return planted, simulate(planted.problem, planted.fault, steady=False, fleet=fleet)


def run_as_exception(name, seed, *, recovers):
    """Return a model's seeded fault, and its search, where each failure is a Python exception in the engine's step."""
    planted = (MODELS | TOO_HARD)[name](random.Random(f"{name} {seed}"))
    return planted, simulate(planted.problem, planted.fault, recovers=recovers)


def grade(planted, search):
    """Return `right`, `wrong` (and confirmed), `unseen` if no probe met the fault, or else `unsure`."""
    verdict = search.verdict
    if not any(probe.signature == "bug" for probe in search.probes):
        return "unseen"
    if not verdict.confirmed:
        return "unsure"
    if verdict.failure.signature == "bug" and planted.is_right(verdict):
        return "right"
    return "unsure" if planted.is_true(verdict) else "wrong"


def length(dice):
    return dice.randint(20_000, 330_000)


def each_boot(dice, draw):
    """Return a function from a server to what was drawn for it when it started."""
    drawn = {}
    return lambda server: drawn.setdefault(server.boot, draw())


def bug(condition):
    return "bug" if condition else None


def edge(first, *conclusions):
    expected = conclusions or ("boundary", "flaky")
    return lambda verdict: (
        verdict.conclusion in expected and (verdict.passes_at, verdict.fails_at) == (first - 1, first)
    )


def band(first, last):
    """A band is right if its first failure lies in the true one, and its passing side is less than half way up."""
    return lambda verdict: (
        verdict.conclusion == "band" and first <= verdict.fails_at and verdict.passes_at < first + (last - first) / 2
    )


def is_band(verdict):
    return verdict.conclusion == "band"


@model("A plain threshold")
def plain(dice):
    first = length(dice)
    return Planted(LENGTH, lambda value, server: bug(value >= first), edge(first, "boundary"))


@model("A plain threshold in k")
def plain_k(dice):
    first = dice.randint(2, 15)
    return Planted(K, lambda value, server: bug(value >= first), edge(first, "boundary"))


@model("A threshold above an innocent hint")
def innocent_hint(dice):
    planted = plain(dice)
    return replace(planted, problem=replace(LENGTH, limits=(dice.randint(9_000, 19_000),)))


@model("The threshold moves by 4k to 12k between boots")
def jitter(dice):
    first, width = length(dice), dice.randint(4_000, 12_000)
    edge_of = each_boot(dice, lambda: first + dice.randint(0, width))
    problem = replace(LENGTH, limits=dice.choice([(), (first,)]))
    return Planted(problem, lambda value, server: bug(value >= edge_of(server)), band(first, first + width), is_band)


@model("A warm server faults later than a fresh one")
def warm(dice):
    first, later = length(dice), dice.randint(1_000, 12_000)

    def is_right(verdict):
        return verdict.variation == "warmth" and verdict.passes_at < first <= verdict.fails_at

    return Planted(LENGTH, lambda value, server: bug(value >= first + (later if server else 0)), is_right, is_band)


def immune(problem, first, share, dice):
    is_immune = each_boot(dice, lambda: dice.random() < share)
    return Planted(problem, lambda value, server: bug(not is_immune(server) and value >= first), edge(first))


model("k axis; 30% of boots are immune")(lambda dice: immune(K, dice.randint(2, 15), 0.3, dice))
model("k axis; 10% of boots are immune")(lambda dice: immune(K, dice.randint(2, 15), 0.1, dice))
model("200 commits")(lambda dice: immune(COMMITS, dice.randint(1, 199), 0, dice))
model("200 commits; 30% of boots are immune")(lambda dice: immune(COMMITS, dice.randint(1, 199), 0.3, dice))
# The search often runs out of boots on these, or meets three immune boots in a row. So they are only measured.
TOO_HARD = {"200 commits; 50% of boots are immune": lambda dice: immune(COMMITS, dice.randint(1, 199), 0.5, dice)}
model("Length axis; 10% of boots are immune")(lambda dice: immune(LENGTH, length(dice), 0.1, dice))


def guessed(dice):
    first = dice.randint(2, 15)
    guess = min(max(first + dice.choice([-1, 0, 0, 1]), 2), 15)
    return immune(replace(K, neighbour=Hint(guess - 1, guess)), first, 0.3, dice)


TOO_HARD["k axis; 30% of boots are immune, and another variant gives a guess"] = guessed


def ramp(problem, first, width, dice):
    def fault(value, server):
        return bug(dice.random() * width < value - first + 1)

    def is_right(verdict):
        return band(first, first + width)(verdict) or edge(first, "flaky")(verdict)

    return Planted(problem, fault, is_right, lambda verdict: is_band(verdict) or edge(first)(verdict))


model("The rate ramps with k")(lambda dice: ramp(K, dice.randint(3, 10), dice.randint(4, 8), dice))
model("The rate ramps over 20k tokens")(lambda dice: ramp(LENGTH, length(dice), 20_000, dice))


def of_prompt(server, salt):
    return random.Random(f"{salt} {server.seed}")


@model("Accepted drafts blur the edge by up to k")
def blur(dice):
    last = length(dice)
    problem = replace(LENGTH, limits=dice.choice([(), (last,)]))

    def fault(value, server):
        return bug(value >= last - of_prompt(server, last).randint(0, 15))

    def is_right(verdict):
        return band(last - 15, last)(verdict) or edge(last - 15, "flaky")(verdict)

    return Planted(problem, fault, is_right, is_band)


@model("Half of all prompts fail")
def half_of_prompts(dice):
    first = length(dice)

    def fault(value, server):
        return bug(value >= first and of_prompt(server, first).random() < 0.5)

    return Planted(LENGTH, fault, lambda verdict: edge(first)(verdict) and verdict.variation == "prompt", edge(first))


@model("30% of requests fail")
def by_chance(dice):
    first = length(dice)
    return Planted(LENGTH, lambda value, server: bug(value >= first and dice.random() < 0.3), edge(first))


def late(dice, **when):
    first = length(dice)
    return Planted(LENGTH, lambda value, server: Late(**when) if value >= first else None, edge(first, "boundary"))


model("The error surfaces one request later")(lambda dice: late(dice, requests=1))
model("The error surfaces two requests later")(lambda dice: late(dice, requests=2))
model("The engine dies 5 s after its reply")(lambda dice: late(dice, seconds=5))


def beside(dice, problem, first, noise):
    return Planted(problem, lambda value, server: noise(server) or bug(value >= first), edge(first, "boundary"))


@model("A threshold, and 3% of any request crash alike")
def strays(dice):
    return beside(dice, LENGTH, length(dice), lambda server: bug(dice.random() < 0.03))


@model("A threshold, and 3% unrelated out-of-memory")
def unrelated(dice):
    return beside(dice, LENGTH, length(dice), lambda server: "memory" if dice.random() < 0.03 else None)


@model("k axis; 10% of boots fail to start")
def bad_boots(dice):
    return beside(dice, K, dice.randint(2, 15), lambda server: None if server or dice.random() > 0.1 else DIES_AT_BOOT)


@model("A leak and a threshold")
def leak(dice):
    lasts, signature = dice.randint(12, 40), dice.choice(["memory", "bug"])
    return beside(dice, LENGTH, length(dice), lambda server: signature if len(server) >= lasts else None)


@model("One bug shows as an illegal access, a cuBLAS status or an assert")
def wordings(dice):
    first, kinds = length(dice), ("illegal-memory-access", "gpu-fault", "device-side-assert")
    signatures = [Failure(symptom="crash", kind=kind).signature for kind in kinds]
    words = ["bug" if each == signatures[0] else each for each in signatures]
    return Planted(
        LENGTH, lambda value, server: dice.choice(words) if value >= first else None, edge(first, "boundary")
    )


@model("A window starts at the config's hint")
def window_at_hint(dice):
    first, width = dice.randint(300, 900), dice.randint(4, 100)

    def is_right(verdict):
        return edge(first, "boundary", "scattered")(verdict)

    return Planted(replace(SHORT, limits=(first,)), lambda value, server: bug(first <= value < first + width), is_right)


@model("A window covers a lower rung, beside a hinted limit")
def window_below(dice):
    low, high, limit = dice.randint(200, 256), dice.randint(256, 300), dice.randint(500, 1000)

    def is_right(verdict):
        return verdict.failing_ranges[:1] == ((low, high),) and verdict.failing_ranges[-1][0] == limit

    return Planted(
        replace(SHORT, limits=(limit,)), lambda value, server: bug(low <= value <= high or value >= limit), is_right
    )


@model("16 of every 128 lengths fail")
def periodic(dice):
    offset = dice.randrange(128)
    return Planted(
        LENGTH, lambda value, server: bug((value + offset) % 128 < 16), lambda v: v.conclusion == "scattered"
    )


FIRST = Problem((8, 64, 1024), reaches=(79, 1, 0), linger=8)


def only_first(dice, share=1.0):
    value, has_it = dice.randint(9, 40), each_boot(dice, lambda: dice.random() < share)

    def is_right(verdict):
        return verdict.failing_ranges == ((value, value),) and verdict.variation == "first-request"

    def is_true(verdict):
        return verdict.fails_at == value

    def fault(sent, server):
        return bug(sent == value and not server and has_it(server))

    return Planted(replace(FIRST, suspect=value), fault, is_right, is_true)


model("Only a first request of k + 1 tokens fails")(only_first)
TOO_HARD["Only a first request of k + 1 tokens fails, on 70% of boots"] = lambda dice: only_first(dice, 0.7)


@model("30% of requests fail, from k + 1 tokens on")
def by_chance_from_the_suspect(dice):
    first = dice.randint(9, 40)

    def is_right(verdict):
        return edge(first)(verdict) and verdict.variation != "first-request"

    return Planted(
        replace(FIRST, suspect=first), lambda value, _: bug(value >= first and dice.random() < 0.3), is_right
    )


def is_cleared(planted, verdict):
    """Return whether the unchanged fault passes all that its measured rate calls for, on new boots.

    `verify`, `--minimize`, suites and `--git-bisect` all go by this clearance.
    """
    finding = Finding(
        variant={},
        axis=None,
        conclusion=verdict.conclusion,
        variation=verdict.variation,
        failure=Failure(symptom="crash", kind="illegal-memory-access"),
        failure_rate=Rate(failures=verdict.failures, trials=verdict.tries),
        boot_rate=Rate(failures=verdict.boots[0], trials=verdict.boots[1]),
    )
    known = KnownFailure(verdict.always_fails_from or verdict.fails_at, *astuple(clearance_of(finding)))
    problem = replace(planted.problem, rungs=(known.value,), limits=(), neighbour=None, known=known, first_failure=True)
    return simulate(problem, planted.fault, steady=False, first_boot=1000).verdict.conclusion == "no-failure"
