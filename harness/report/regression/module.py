"""A run's failure as a regression test, in the style of vLLM's own tests and with nothing of crashladder's."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import ceil
from typing import Any

from harness.base.errors import UsageError
from harness.base.terms import Conclusion, Symptom, Variation
from harness.probe.traffic import prompts
from harness.records.result import Case, Finding
from harness.records.traits import TRAITS
from harness.report import wording
from harness.report.markup import showable
from harness.report.regression import traffic
from harness.report.regression.parameters import Parameters, TooDifferentError
from harness.report.regression.server import Fixture, Statements
from harness.report.regression.source import WIDTH, Slot, call, code, statement
from harness.report.regression.traffic import DoesNotFitError
from harness.report.repro.client import longest_silence, times_to_send
from harness.report.repro.script import main_case
from harness.report.repro.sent import Sent, sent_by
from harness.report.templating import TEMPLATES
from harness.report.view import PublicResult
from harness.scenario.axes import VERSION_AXES
from harness.scenario.schema import Scenario

MOST_LINES = 80
_LONGEST_TITLE = 200  # characters
_DEFAULT_BOOT_SECONDS = 480  # RemoteOpenAIServer's
_SLOWER = 3  # times as long as the run's slowest boot or served probe, for a slower machine
# Each import, and the text in the test that needs it.
_IMPORTS = {
    "import json": "json.",
    "import os": "os.",
    "import random": "random.",
    "import shutil": "shutil.",
    "import time": "time.",
    "from bisect import bisect_left": "bisect_left(",
    "from concurrent.futures import ThreadPoolExecutor": "ThreadPoolExecutor(",
    "from functools import partial": "partial(",
    "from unittest.mock import patch": "patch.dict(",
    "from uuid import uuid4": "uuid4(",
}
_STRING = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|#.*""")


@dataclass(frozen=True)
class _Layout:
    """What is given up to make a test shorter."""

    tight: bool = False  # brackets get no lines of their own
    any_ids: bool = False  # a generated prompt keeps its length, but not its token ids


_LAYOUTS = (_Layout(), _Layout(tight=True), _Layout(tight=True, any_ids=True))


@dataclass
class _Test:
    """What a test does, before it is laid out in lines."""

    server: Statements
    calls: list[Any]
    local: dict[str, str]  # the variables that name local models
    of_server: list[str] = field(default_factory=list)  # the parameters that the fixture takes
    parameters: dict[str, tuple[Any, Any]] = field(default_factory=dict)


def render_test(result: PublicResult) -> str:
    """Return a test of a run's main finding for vLLM's repository. Raises UsageError if no short one can be made."""
    finding, case = main_case(result)
    try:
        _require_exportable(result, finding, case)
        writer = _Writer(result, finding, case)
        for layout in _LAYOUTS:
            if (lines := (text := writer.text(layout)).count("\n")) <= MOST_LINES:
                return text
        raise DoesNotFitError(f"it would have {lines} lines")
    except DoesNotFitError as error:
        raise UsageError(
            f"the run does not fit in a test of {MOST_LINES} lines: {error}. "
            "`crashladder reduce` may find a simpler case, and repro.sh repeats this one as it is"
        ) from None


def _require_exportable(result: PublicResult, finding: Finding, case: Case) -> None:
    """Raise DoesNotFitError for a failure that no test of this kind can show."""
    if not TRAITS[result.runtime].starts_server:
        raise DoesNotFitError("it used a server that was already running, whose launch is not known")
    if case.failure.symptom == Symptom.WRONG_OUTPUT:
        raise DoesNotFitError("its failure is wrong output, and the test checks only that requests are served")
    if finding.shrunk and not finding.shrunk.requests:
        raise DoesNotFitError("its requests are private, and it was not seen to fail with generated text")
    if case.masked:
        raise DoesNotFitError("a secret in its request was masked")


class _Writer:
    """Writes the test for one case."""

    def __init__(self, result: PublicResult, finding: Finding, case: Case) -> None:
        self._result, self._finding, self._case = result, finding, case
        self._scenario, self._to_set = Scenario.model_validate(result.settings), set[str]()
        sent = [sent_by(saved, self._scenario, finding, case) for saved in (*case.history, case.failing)]
        # A test runs on one build, and the passing side of a shrunk replay is the whole of it.
        other = None if finding.axis in VERSION_AXES or finding.shrunk else case.passing
        passing = other and sent_by(other, self._scenario, finding, case)
        self._sent, alone = sent, self._side(sent, counted=False)
        both = (self._with_passing(passing, counted=counted) for counted in (False, True) if passing)
        self._test = next(filter(None, both), alone)

    def _side(self, sent: list[Sent], *, counted: bool) -> _Test:
        """Return the test that sends these probes to one server."""
        last = sent[-1]
        if (last.point.server.nodes or 1) > 1:
            raise DoesNotFitError("its server spans several nodes")
        fixture = Fixture(last.point.server, self._finding.environment, self._result.references)
        probes = [] if self._case.at_boot else [each.probe for each in sent]
        calls = [each for probe in probes for each in traffic.calls(probe["part"], probe["seed"], counted=counted)]
        statements = fixture.statements(last.saved.launch)
        self._to_set |= fixture.to_set
        return _Test(statements, calls, fixture.local)

    def _with_passing(self, sent: Sent, *, counted: bool) -> _Test | None:
        """Return the test of both sides, or None if the passing side needs other code, as a whole replay does."""
        found = Parameters()
        try:
            passing, failing = self._side([sent], counted=counted), self._side(self._sent, counted=counted)
            if list(passing.server) != list(failing.server):
                return None
            server = {name: found.merged(passing.server[name], value, name) for name, value in failing.server.items()}
            of_server = list(found.values)
            calls = found.merged(passing.calls, failing.calls, "calls")
        except (DoesNotFitError, TooDifferentError):
            return None
        return _Test(server, calls, passing.local | failing.local, of_server, found.values)

    def text(self, layout: _Layout) -> str:
        """Return the test's file."""
        rest = self._functions(layout)
        names = _STRING.sub("", rest)
        return TEMPLATES.get_template("regression_head.py.j2").render(
            about=textwrap.wrap(" ".join(self._about(any_ids=layout.any_ids and "make_prompt(" in names)), WIDTH - 2),
            imports=[line for line, sign in _IMPORTS.items() if re.search(rf"(?<![\w.]){re.escape(sign)}", names)],
            downloads="snapshot_download(" in names,
            rest=rest,
        )

    def _functions(self, layout: _Layout) -> str:
        """Return the fixture, the helpers that are used, and the test itself."""
        test, case, tight = self._test, self._case, layout.tight
        boots, times = self._repeats()
        options = self._server_options()
        assigned = test.server | ({"options": {"env_dict": code("env")} | options} if options else {})
        fixture = [line for name, value in assigned.items() for line in statement(f"{name} = ", value, 4, tight=tight)]
        body = [line for each in test.calls for line in statement("", each, 8 if times > 1 else 4, tight=tight)]
        in_fixture, in_body = (set(re.findall(r"\w+", _STRING.sub("", "\n".join(each)))) for each in (fixture, body))
        of_server = ["tmp_path_factory"] if "copy_model" in in_fixture else []
        of_server += [*test.of_server, *(["boot"] if boots > 1 else [])]
        name = "test_server_starts" if case.at_boot else "test_requests_are_served"
        return TEMPLATES.get_template("regression.py.j2").render(
            used=in_fixture | in_body,
            per_test=bool(test.of_server or case.needs_fresh or boots > 1),
            fixture_header=_header("server", of_server),
            fixture=fixture,
            ids=[] if layout.any_ids else statement("ids = ", _ids(case), 4, tight=tight),
            head=prompts.HEAD,
            period=prompts.BODY_PERIOD,
            timeout=self._timeout(),
            generates=any("completions" in line or "responses" in line for line in body),
            parametrize=self._parametrize(tight=tight),
            boots=boots,
            test_header=_header(name, ["server", *(each for each in test.parameters if each in in_body)]),
            times=times,
            body=body,
            idle_seconds=ceil(case.lag.seconds),
        )

    def _repeats(self) -> tuple[int, int]:
        """Return how many servers each side gets, and how often its traffic is sent to each."""
        case, variation = self._case, self._finding.variation
        if case.needs_fresh:
            return case.boots if case.by_chance else 1, 1
        return case.boots if variation == Variation.BOOT else 1, times_to_send(self._finding, case)[0]

    def _parametrize(self, *, tight: bool) -> list[str]:
        """Return the decorator with the passing and the failing values."""
        if not (found := self._test.parameters):
            return []
        sides = list(zip(*found.values(), strict=True))
        values = sides if len(found) > 1 else [side[0] for side in sides]
        given = (Slot("names", ", ".join(found)), Slot("values", values))
        return statement("@", call("pytest.mark.parametrize", *given), tight=tight)

    def _server_options(self) -> dict[str, Any]:
        """Return the arguments of RemoteOpenAIServer for which its defaults will not do."""
        slowest = max((boot.ready - boot.began for boot in self._result.boot_log if boot.ready), default=0)
        seed = self._sent[-1].point.server.args.get("seed")
        found = {} if seed is None else {"seed": seed}
        return found | ({"max_wait_seconds": wait} if (wait := ceil(_SLOWER * slowest)) > _DEFAULT_BOOT_SECONDS else {})

    def _timeout(self) -> int:
        """Return the seconds of silence after which a request has hung. A reply may come only at its end."""
        slowest = max((row.seconds or 0 for row in self._finding.tested), default=0)
        return longest_silence(self._finding, self._sent, self._scenario.timeouts.stall) + ceil(_SLOWER * slowest)

    def _about(self, *, any_ids: bool) -> Iterator[str]:
        """Yield the sentences of the comment at the top: the failure, and what the reader must know to run the test."""
        finding, test = self._finding, self._test
        version = f" in vLLM {finding.resolved['vllm']}" if "vllm" in finding.resolved else ""
        title = textwrap.shorten(wording.title(self._result).removeprefix("[Bug]: "), _LONGEST_TITLE)
        said = [f"Seen{version}: {title}."]
        if test.parameters and finding.conclusion != Conclusion.BAND:
            said.append("The first case passed, and the second failed.")
        if any_ids or any(traffic.has_other_words(each.probe["part"]) for each in self._sent):
            said.append("The prompts have the lengths that were tested, but other words.")
        if patches := self._sent[-1].point.server.patch:
            said.append(f"That vLLM had {wording.listed([file.rpartition('/')[2] for file in patches])} applied.")
        if local := [f"{variable} to the folder {name!r}" for variable, name in test.local.items()]:
            said.append(f"Set {' and '.join(local)}.")
        if self._to_set:
            said.append(f"Set {', '.join(sorted(self._to_set))}, whose values are not in this file.")
        return (" ".join(showable(each).split()) for each in said)


def _ids(case: Case) -> bytes | list[int]:
    """Return the token ids that prompts are drawn from. Those of a byte-level tokenizer are shorter as text."""
    ids = list(case.tokens or prompts.FALLBACK_TOKENS)
    return bytes(ids) if all(ord(" ") <= each <= ord("~") for each in ids) else ids


def _header(name: str, arguments: list[str]) -> str:
    """Return the first line of a function, or the lines that vLLM's formatter makes of a long one."""
    if len(line := f"def {name}({', '.join(arguments)}):") <= WIDTH:
        return line
    return f"def {name}(\n" + "".join(f"    {each},\n" for each in arguments) + "):"
