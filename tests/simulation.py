"""Drives the real search against a simulated server, on a virtual clock."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import inf
from types import SimpleNamespace

from harness.records.problem import Problem
from harness.search import explore, hints, prices
from harness.search.ahead import spares
from harness.search.evidence.tally import read_evidence
from harness.search.probes import NextProbe, Score, ScoredProbe
from harness.search.strategy import decide
from harness.search.verdicts import Verdict


@dataclass(frozen=True)
class Hardware:
    boot: float
    prefill: float  # tokens a second
    decode: float
    chunk: int = 8192


H200 = Hardware(boot=180, prefill=10_000, decode=100)
SPARK = Hardware(boot=300, prefill=2_000, decode=31)
IN_COMPANY = 1.2

# The ladder of the H200 report.
MAX_TOKENS, K = 64, 15
PROBLEM = Problem((8_000, 120_000, 150_000, 260_000, 350_000), reaches=(0, MAX_TOKENS + K), can_sweep=True)

# What a fault may answer, besides None for a pass and any other word for a crash with that signature.
REJECT, REFUSE, LOSE, STUCK, DIES_AT_BOOT = "reject", "refuse", "lose", "stuck", "dies at boot"
ABSENT = "absent"
SCORES = {None: Score.PASS, LOSE: Score.LOST, REJECT: Score.SKIP, REFUSE: Score.SKIP, ABSENT: Score.SKIP}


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


class Fleet:
    """Up to `size` servers that are up or booting. A boot is slower for as long as another server shares the host."""

    def __init__(self, hardware, size=1, slowdown=lambda: 1.0):
        self.hardware, self.size, self.slowdown = hardware, size, slowdown
        self.now, self.gpu_seconds, self.started, self.live, self.spares = 0.0, 0.0, 0, None, []

    def start(self, key):
        self.started += 1
        work = self.hardware.boot * self.slowdown()
        return SimpleNamespace(key=key, number=self.started, began=self.now, left=work, seconds=0)

    def take(self, key):
        self.live = next((each for each in self.spares if each.key == key), None) or self.start(key)
        self.spares = [each for each in self.spares if each is not self.live]

    def keep(self, wanted):
        stop, start = spares.arrange([each.key for each in self.spares], wanted, self.size - 1)
        self.spares = [*(each for index, each in enumerate(self.spares) if index not in stop), *map(self.start, start)]

    @property
    def pace(self):
        return IN_COMPANY if self.spares else 1

    def spend(self, seconds):
        for each in (self.live, *self.spares):
            if each.left and seconds >= each.left * self.pace:
                each.seconds = round(self.now + each.left * self.pace - each.began, 6)
            each.left = 0 if each.seconds else each.left - seconds / self.pace
        self.now, self.gpu_seconds = self.now + seconds, self.gpu_seconds + seconds * (1 + len(self.spares))

    def wait(self, boot_seconds):
        return prices.wait_with_spares(boot_seconds, [self.now - each.began for each in self.spares], self.size)


@dataclass
class Search:
    verdict: Verdict | None = None
    probes: list[ScoredProbe] = field(default_factory=list)
    explored: list[ScoredProbe] = field(default_factory=list)  # on a server that recovers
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

    def shows(probe):
        if probe.value + 1 + k > limit:
            computed = min(limit, probe.value - 1) // hardware.chunk * hardware.chunk
            end = min(computed + hardware.chunk, probe.value)
            return hints.from_prefill(probe.value, computed, end - computed, max_tokens, k), end, 0
        generated = 1
        while probe.value + generated + (stride := dice.choice(accepted)) + k <= limit:
            generated += stride
        pointer = hints.from_decode(probe.value, generated, max(accepted), max_tokens) if probe.span else None
        return pointer, probe.value, generated

    return shows


def simulate(
    problem,
    fault,
    hardware=H200,
    max_tokens=64,
    look_for=None,
    shows=None,
    steady=True,
    first_boot=0,
    fleet=None,
    variant=0,
    then=None,
    recovers=False,
):
    """`shows` turns a crashed probe into the hint that it gives, and the tokens prefilled and generated first.

    `steady` says that the failures are Python exceptions, and not device faults. The searches of a matrix share a
    `fleet`, and `then` is the next one's problem. With `recovers`, a server can be changed to go on after a failure.
    """
    search, fleet = Search(), fleet or Fleet(hardware)
    server, boot_seconds = None, 0

    def boot(key, wanted=None):
        search.boots += 1
        fleet.take(key)
        if wanted is not None:
            fleet.keep(wanted)
        fleet.spend(fleet.live.left * fleet.pace)
        return Server(first_boot + fleet.live.number)

    def send(probe, server, *, changed=False):
        server.seed = len(search.probes) + len(search.explored) if probe.seed is None else probe.seed
        fleet.spend(probe.idle)
        answer = server.answer(fault, probe.value + (probe.span if shows else 0), fleet.now)
        outcome = SCORES.get(answer, Score.FAIL)
        pointer, prefilled, generated = work_done(problem, probe, outcome, max_tokens, shows)
        seconds = prefilled / hardware.prefill + generated / hardware.decode
        fleet.spend(seconds)
        recoverable = recovers and answer == "bug"
        scored = ScoredProbe(
            probe.value,
            probe.purpose,
            outcome,
            boot=fleet.live.number,
            fresh=not server,
            seed=server.seed,
            replay=probe.replay,
            span=probe.span,
            idle=probe.idle,
            at=fleet.now,
            seconds=seconds,
            steady=steady,
            recoverable=recoverable,
            fatal=answer not in (None, REJECT) and not (changed and recoverable),
            token_seconds=(generated > 1) / hardware.decode,
            served=generated > 0,
            pointer=pointer,
            boot_seconds=fleet.live.seconds * (not server),
            at_boot=answer in (REFUSE, DIES_AT_BOOT, ABSENT),
            absent=answer == ABSENT,
            signature=answer if outcome == Score.FAIL else "",
            wanted=look_for in (None, answer),
        )
        search.seconds = fleet.now
        server.append(probe.value)
        server.doom = None if outcome == Score.FAIL else server.doom
        return scored

    while len(search.probes) < 20_000:
        priced = replace(problem, wait=fleet.wait(boot_seconds)) if fleet.spares else problem
        probe = decide(priced, search.probes, live=server is not None)
        if isinstance(probe, Verdict):
            search.verdict = probe
            return search
        if recovers and server is None and explore.is_worthwhile(read_evidence(problem, search.probes, False), probe):
            changed = boot("changed", [(variant, False)] * (explore.BOOTS - 1))
            while isinstance(probe := explore.decide(problem, search.probes, search.explored), NextProbe):
                search.explored.append(send(probe, changed, changed=True))
            problem = replace(problem, explored=probe)
            continue
        if needs_boot(problem, server, probe):
            wanted = None
            if fleet.size > 1:
                evidence = read_evidence(problem, search.probes, live=server is not None)
                ahead = spares.ahead(evidence, probe, fleet.size - 1, then)
                wanted = [(variant + is_next, problem.needs_boot and value) for value, is_next in ahead]
            server = boot((variant, problem.needs_boot and probe.value), wanted)
            boot_seconds = fleet.live.seconds
        search.probes.append(send(probe, server))
        if search.probes[-1].fatal:
            server = None
    raise AssertionError("the search does not end")


def needs_boot(problem, server, probe):
    if server is None or (probe.fresh and problem.can_restart):
        return True
    return problem.needs_boot and server[-1] != probe.value


def work_done(problem, probe, outcome, max_tokens, shows):
    """Return the hint that a probe gives, and the tokens that it prefills and generates."""
    if shows and outcome == Score.FAIL:
        return shows(probe)
    prefilled = 1000 if problem.needs_boot else probe.value
    return None, prefilled, max_tokens + probe.span if outcome == Score.PASS else 0


def search_by_chance(rate, seed):
    """Search for a seeded threshold that fails at this rate. Return the first failing value and the search."""
    first = random.Random(f"{rate} {seed}").randint(120_001, 150_000)
    return first, simulate(Problem((120_000, 150_000), repeats=9, spare_boots=40), threshold(first, rate, seed))
