"""Drives the real search against a simulated server, on a virtual clock."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf

from harness.search import hints
from harness.search.model import Observation, Problem, Score, Verdict
from harness.search.strategy import decide


@dataclass(frozen=True)
class Hardware:
    boot: float
    prefill: float  # tokens a second
    decode: float
    chunk: int = 8192


H200 = Hardware(boot=180, prefill=10_000, decode=100)
SPARK = Hardware(boot=300, prefill=2_000, decode=31)

# The ladder of the H200 report.
MAX_TOKENS, K = 64, 15
PROBLEM = Problem((8_000, 120_000, 150_000, 260_000, 350_000), reaches=(0, MAX_TOKENS + K), can_sweep=True)

# What a fault may answer, besides None for a pass and any other word for a crash with that signature.
REJECT, REFUSE, LOSE, STUCK, DIES_AT_BOOT = "reject", "refuse", "lose", "stuck", "dies at boot"


@dataclass(frozen=True)
class Late:
    """A crash that shows only after the request has been answered: so many requests later, or so many seconds."""

    signature: str = "bug"
    requests: float = inf
    seconds: float = inf


class Server(list):
    """The values that one boot has run, with its number and the seed of the request that it is given now."""

    def __init__(self, boot):
        self.boot, self.seed, self.doom = boot, 0, None

    def answer(self, fault, value, now):
        if self.doom:
            late, requests, since = self.doom
            if len(self) - requests >= late.requests or now - since >= late.seconds:
                return late.signature
        answer = fault(value, self)
        answer = Late("hang", requests=1) if answer == STUCK else answer
        if isinstance(answer, Late):
            self.doom = self.doom or (answer, len(self), now)
            return None
        return answer


Fault = Callable[[int, Server], str | Late | None]


@dataclass
class Search:
    verdict: Verdict | None = None
    observations: list[Observation] = field(default_factory=list)
    boots: int = 0
    seconds: float = 0


def threshold(first, rate=1.0, seed=0, signature="bug"):
    dice = random.Random(seed)
    return lambda value, history: signature if value >= first and dice.random() < rate else None


def by_position(first, hardware, max_tokens=64, k=15, accepted=(1,)):
    """What a crash shows when the fault is a read past some position, `first` being the shortest prompt to get there.

    `accepted` are the numbers of tokens that a decode step may yield.
    """
    limit = first + max_tokens + k - 1
    dice = random.Random(first)

    def shows(trial):
        if trial.value + 1 + k > limit:
            computed = min(limit, trial.value - 1) // hardware.chunk * hardware.chunk
            end = min(computed + hardware.chunk, trial.value)
            return hints.from_prefill(trial.value, computed, end - computed, max_tokens, k), end, 0
        generated = 1
        while trial.value + generated + (step := dice.choice(accepted)) + k <= limit:
            generated += step
        pointer = hints.from_decode(trial.value, generated, max(accepted), max_tokens) if trial.span else None
        return pointer, trial.value, generated

    return shows


def simulate(problem, fault, hardware=H200, max_tokens=64, look_for=None, shows=None, steady=True, first_boot=0):
    """`shows` turns a crashed trial into the hint that it gives, and the tokens prefilled and generated first.

    `steady` says that the failures are Python exceptions, and not device faults.
    """
    search = Search()
    history = None
    while len(search.observations) < 20_000:
        step = decide(problem, search.observations, live=history is not None)
        if isinstance(step, Verdict):
            search.verdict = step
            return search
        other_server = problem.needs_boot and history and history[-1] != step.value
        booted = history is None or other_server or (step.fresh and problem.can_restart)
        if booted:
            search.boots += 1
            history = Server(first_boot + search.boots)

        history.seed = len(search.observations) if step.seed is None else step.seed
        search.seconds += step.idle + hardware.boot * bool(booted)
        answer = history.answer(fault, step.value + (step.span if shows else 0), search.seconds)
        outcomes = {None: Score.PASS, LOSE: Score.LOST}
        outcome = Score.SKIP if answer in (REJECT, REFUSE) else outcomes.get(answer, Score.FAIL)
        length = 1000 if problem.needs_boot else step.value
        pointer, generated = None, (max_tokens + step.span) * (outcome == Score.PASS)
        if shows and outcome == Score.FAIL:
            pointer, length, generated = shows(step)
        seconds = length / hardware.prefill + generated / hardware.decode
        seen = Observation(
            step.value,
            step.purpose,
            outcome,
            boot=search.boots,
            fresh=not history,
            seed=history.seed,
            replay=step.replay,
            span=step.span,
            idle=step.idle,
            at=search.seconds + seconds,
            seconds=seconds,
            steady=steady,
            token_seconds=(generated > 1) / hardware.decode,
            served=generated > 0,
            pointer=pointer,
            boot_seconds=hardware.boot * bool(booted),
            at_boot=answer in (REFUSE, DIES_AT_BOOT),
            signature=answer if outcome == Score.FAIL else "",
            wanted=look_for in (None, answer),
        )
        search.observations.append(seen)
        search.seconds += seconds
        history.append(step.value)
        history = history if answer in (None, REJECT) else None
    raise AssertionError("the search does not end")


def search_by_chance(rate, seed):
    """Search for a seeded threshold that fails at this rate. Return the first failing value and the search."""
    first = random.Random(f"{rate} {seed}").randint(120_001, 150_000)
    return first, simulate(Problem((120_000, 150_000), repeats=9, spare_boots=40), threshold(first, rate, seed))
