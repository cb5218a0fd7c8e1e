"""Finds the version of vLLM that a report is about."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from harness.importer import captions, prose
from harness.importer.launch import Command, Paste, PastedLaunch
from harness.importer.text import line_at
from harness.scenario import versions

_VERSION = (
    r"(?P<version>0\.\d{1,3}(?:\.\d{1,3}){0,2}(?:\.?rc\d+)?(?:\.post\d+)?(?:\.dev\d+)?(?:\+[a-z\d.]*[a-z\d])?)(?!\.?\d)"
)
# What vLLM logged is what ran, while collect_env may have been run elsewhere. The surest come first.
_STATED = [
    re.compile(rf"(?:API server version |LLM engine \(v|\u2588 +version ){_VERSION}"),
    re.compile(rf"^[^`]{{0,60}}(?:install|--with) .{{0,200}}?(?<![\w/-])vllm(?:\[[\w,]+\])?(?:==|@){_VERSION}"),
    re.compile(rf"^\W*vLLM Version *: *{_VERSION}"),
    re.compile(rf"^(?:\[\w+\] )?vllm(?:==| +){_VERSION}\s*$|^'(?P<printed>0\.\d+\.\d+\.dev\d+\+g\w+)'$"),
]
_IN_PROSE = [
    re.compile(
        rf"(?i)(?<![\w/-])vllm\b(?![-/])(?:\W{{0,4}}(?:version|release|nightly|is|版本))*\W{{0,40}}v? ?{_VERSION}"
    ),
    # After a longer label, only a development build counts, since the words may name another program.
    re.compile(rf"(?i)(?<![\w/-])vllm version [a-z ]{{1,60}}:\W{{1,4}}(?=[\d.]+dev\d+\+g){_VERSION}"),
    re.compile(r"(?i)\bcommit(?: id| hash)?\W{1,4}(?P<version>[0-9a-f]{7,40})\b"),
    # A bare number counts only where no other program's name comes before it.
    re.compile(
        r"(?i)(?:^\W*|\b(?:in|on|to|since|from|with|using|and|or|the|latest) )(?:version )?\W?v?"
        rf"(?=0\.\d+\.\d){_VERSION}"
    ),
]
_LABELLED = re.compile(r"(?i)\W*vllm\b(?![-/])(?! serve)")
_PACKAGE = r"(?<![\w.-])(?:transformers|torch|triton|flashinfer[\w-]*|mistral.common|xgrammar|lmcache|nixl)"
_PIN = re.compile(rf"{_PACKAGE}[=>]=\d[\w.]*\w")
_OF_A_PACKAGE = re.compile(rf"(?i){_PACKAGE}(?:\W{{1,4}}(?:from|to|and|or|version|v?\d[\w.]*+)\b)+")
_THEN_TO_ANOTHER = re.compile(r"\W{0,2} ?(?:to|->|\u2192) ?(?:vllm )?\W{0,2}v?0\.\d", re.I)  # as in an upgrade
_MOVING_TAG = re.compile(r"(vllm/vllm-openai)(?::latest)?")
_FOR_CUDA = re.compile(r"vllm/vllm-openai(?![\w-])")
_NOT_CUDA = re.compile(
    r"(?i:\brocm(?: used to build PyTorch| version)? *+[:\uff1a]? *+\d)|\bMI\d{3}X\b"
    r"|detected platform (?!cuda)(\w{3,20})|\b([ctx]pu)_(?:worker|model_runner)\.py|(?i:vllm[ _-](ascend|gaudi))"
)
_MOST_NOTES = 8


@dataclass(frozen=True)
class _Mention:
    text: str
    line: int
    is_guess: bool
    works: bool

    @property
    def name(self) -> str | None:
        return build_name(self.text)


def build_name(version: str) -> str | None:
    """Return a version as `server.vllm` takes it, or None if it names no release and no commit."""
    commit = re.search(r"\+g([0-9a-f]{7,40})", version)
    name = commit[1] if commit else re.sub(r"^(0\.\d+)$", r"\1.0", version.partition("+")[0].replace(".rc", "rc"))
    return name if versions.is_release(name) or versions.is_commit(name) else None


def choose(paste: Paste, launch: PastedLaunch) -> None:
    """Give a launch the version that the paste states, unless it has a build of its own. Note each other version."""
    mentions = list(_mentions(paste))
    # If the surest statement names no build that can be had, a less sure one is no better.
    if surest := next((each for each in mentions if not each.works), None):
        launch.stated_version = surest.text
        if surest.name:
            _carry(surest, surest.name, launch)
    if not launch.image or _FOR_CUDA.match(launch.image):
        launch.cautions += _other_hardware(paste.text)
    own_build = launch.image or launch.venv or launch.version or "".join(launch.command or ())
    others = {each.text: each for each in reversed(mentions) if (each.name or each.text) not in own_build}
    for each in list(reversed(others.values()))[:_MOST_NOTES]:
        launch.left_out.append(f"vLLM {each.text} (line {each.line}): {_why_not(each, own_build)}")


def installs(paste: Paste) -> list[Command]:
    """Return a command that installs each other package to which a sentence gives a version, as in `torch==2.9`."""
    return [
        Command(number, ["pip", "install", pin], source=shlex.join(["pip", "install", pin]))
        for number, line in prose.sentences(paste)
        for pin in _PIN.findall(line)
        if not re.search(r"install|^\[(?:pip3?|conda)\]", line)  # a command, or what collect_env lists
    ][:_MOST_NOTES]


def _carry(mention: _Mention, name: str, launch: PastedLaunch) -> None:
    """Make a version the launch's build, if it has none, or only the image `latest` or a virtual environment."""
    moving = _MOVING_TAG.fullmatch(launch.image or "")
    if moving and versions.is_release(name):
        launch.cautions.append(f"{launch.image} changes with time, so it became the release on line {mention.line}")
        launch.image = f"{moving[1]}:v{name}"
    elif not (launch.image or "/" in "".join(launch.command or ())):
        if launch.venv:
            launch.left_out.append(f"the reporter's environment {launch.venv}: server.vllm takes its place")
        launch.version, launch.venv = name, None
        launch.guesses |= {"vllm": mention.line} if mention.is_guess else {}
        if re.search(r"\+(?!g[0-9a-f]+$)", mention.text):
            launch.cautions.append(
                f"vLLM {mention.text} (line {mention.line}) is a special build; this is the usual one"
            )


def _other_hardware(text: str) -> list[str]:
    """Return a caution if the paste names a platform that the usual builds are not for."""
    if "detected platform cuda" in text or not (match := _NOT_CUDA.search(text)):
        return []
    platform, line = next(filter(None, match.groups()), "rocm").lower(), line_at(text, match.start())
    return [f"the reporter's vLLM is for {platform} (line {line}), and the usual one for cuda; choose such a build"]


def _why_not(mention: _Mention, own_build: str) -> str:
    if mention.works:
        return "it seems to work there"
    if not mention.name:
        return "it names no release and no commit, so set server.vllm yourself"
    return f"the scenario has {'another build' if own_build else 'no build'}; --set vllm={mention.name} runs this one"


def _mentions(paste: Paste) -> Iterator[_Mention]:
    """Yield each version of vLLM that the paste names, the surest first."""
    lines = paste.text.split("\n")
    with_version = [(number, line[:2000]) for number, line in enumerate(lines, 1) if "0." in line][:5000]
    for pattern in _STATED:
        for number, line in with_version:
            if match := pattern.search(line):
                is_remedy = "install" in line and captions.claim_about(lines, number) == "works"
                yield _Mention(match[match.lastgroup or 0], number, is_guess=False, works=is_remedy)
    labelled = [(number, line) for number, line in with_version if _LABELLED.match(line)]  # in a code block too
    about_vllm = ((number, _OF_A_PACKAGE.sub("_", line)) for number, line in (*labelled, *prose.sentences(paste)))
    clauses = [(number, each) for number, line in about_vllm for each in prose.clauses(line)]
    for pattern in _IN_PROSE:
        for number, clause in clauses[:5000]:
            for match in pattern.finditer(clause):
                works = captions.claim_in(clause) == "works" or bool(_THEN_TO_ANOTHER.match(clause, match.end()))
                yield _Mention(match["version"], number, is_guess=True, works=works)
