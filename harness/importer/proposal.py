"""Proposes all of a scenario but its server: what to send, what counts as failure, and what to vary."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from packaging.version import Version

from harness.base.errors import ScenarioError
from harness.base.terms import Symptom
from harness.importer.failure import Reported
from harness.importer.prose import Cue
from harness.importer.requests.found import FoundRequest
from harness.importer.text import in_lists_of, line_at
from harness.scenario import axes, release, validate
from harness.scenario.schema import Scenario, Server
from harness.scenario.values import dig
from harness.traffic.input_files import require_something_to_judge

_DEFAULT_RUNGS = (256, 2048, 16384, 131072)
_LIKELY_LIMIT = 4096  # almost every model accepts this many tokens
_SOME_LOAD = 64  # requests at once, for "under load"
_SOME_SECONDS = 120  # of sound: several of the 30 s that a model usually hears at once
_LONGEST_SOAK = 4 * 3600  # seconds
_MOST_IMAGES = 64
_MOST_RUNGS = 4
_SEEN_BY_CHECK = {"degenerate": "loops or is blank", "consistent": "disagrees with a prefill on the same server"}
_BENCHMARK_SAMPLES = Version("0.15.0")  # before it, `vllm bench serve` was greedy unless it was given a temperature
_HAS_TOKEN_IDS = Version("0.10.2")  # `checks.consistent` needs `return_token_ids`
_GUESS = "A proposal. Put rungs on both sides of the length that the report names; max is the longest that fits."
_FOR_LITERAL = (
    "The prompt is sent as it is. For a ladder over generated prompts, add this to `crashladder run`:\n"
    "--set {unset} --set api={api} --set ignore_eos=true --set 'ladder.prompt_tokens=[{rungs}]'"
)
# With no request in the paste, its log or its traceback may still show the route.
_ROUTES = {
    "transcriptions": re.compile(r"/audio/transcriptions|speech_to_text|serving_transcription"),
    "chat": re.compile(
        r"/chat/completions|chat_utils|serving_chat|chat_completion|ChatTemplate|TemplateError|tool_parsers/"
        r"|chatcmpl-|(?i:\bchat (?:completion|api|endpoint|request))"
    ),
    "embeddings": re.compile(r"/v1/embeddings|serving_embedding"),
}
_MEDIA_IN_TRACEBACK = {"audio": re.compile(r"audio|speech"), "images": re.compile(r"image|vision|visual|multimodal/")}
_UNNAMED = {"crash", "reply", "route", "speculation"}  # topics that set no key, so are not named as left out
_HEARS = re.compile(r"(?i)whisper|audio|speech|vox|\basr\b")  # in the name of a model
_IN_LIST_OF_ROUTES = ("Route: ", "Route: /v1")  # which vLLM logs as it starts


@dataclass
class Proposal:
    """The blocks of a scenario after `server`, and notes for the user."""

    server: Server
    cues: list[Cue]  # those that have not been used yet
    blocks: dict[str, dict[str, Any]] = field(default_factory=dict)
    guesses: dict[tuple[str, ...], int] = field(default_factory=dict)  # by path of keys, the line it is guessed from
    comments: dict[str, str] = field(default_factory=dict)  # by the block that each stands above
    cautions: list[str] = field(default_factory=list)

    def fill(self, pasted: FoundRequest | None, from_dump: dict[str, Any], reported: Reported, text: str) -> None:
        """Fill in the blocks from the paste's own request or the scheduler's dump, and then from its prose."""
        self.blocks = {name: {} for name in ("request", "workload", "checks", "look_for", "ladder")}
        if pasted:
            self.blocks |= {"request": dict(pasted.request), "workload": dict(pasted.workload)}
            self.guesses |= pasted.guesses
            # The benchmark is the first part of a mix.
            benchmark = pasted.workload.get("mix", [self.blocks["request"]])[0] if pasted.is_benchmark else {}
            if benchmark.get("temperature", 0) is None and self._release < _BENCHMARK_SAMPLES:
                benchmark["temperature"] = 0
            self.comments["request"] = f"From line {pasted.line} of the paste."
        elif reported.lengths:
            self.blocks["request"] = from_dump
            self.blocks["workload"] = {"concurrency": len(reported.lengths)} if reported.lengths[1:] else {}
            self.comments["request"] = "As in the step that failed, by the scheduler's dump."
        self._caution_of_what_is_missing()
        if video := self._cue("video"):
            self.cautions.append(f"line {video.line} speaks of a video, and crashladder generates none")
            self._used(video)
        elif not (pasted or reported.is_at_start or self.server.args.get("language-model-only")):
            self.cues += _media_in(reported.traceback, text, self.server.model)
        self._guess_media(is_only_guess=not pasted)
        if not pasted:
            self._guess_api(text)
        self._guess_load()
        self._choose_failure(reported)
        self._choose_ladder(reported)

    def _caution_of_what_is_missing(self) -> None:
        """Say so if the report speaks of a route that gets no request, or of speculation that the launch lacks."""
        if route := self._cue("route"):
            self.cautions.append(f"line {route.line} speaks of {route.words}, and the scenario sends nothing there")
        if (method := self._cue("speculation")) and not (self.server.speculative or self.server.is_pair):
            self.cautions.append(f"line {method.line} speaks of {method.words}, and the server has no `speculative`")

    @property
    def _release(self) -> Version:
        """The server's release. Its name comes first, since a few releases have no facts of their own."""
        named = re.search(r"(?:^|vllm-openai:v)(0\.\d+\.\d+)$", self.server.vllm or self.server.image or "")
        return Version(named[1] if named else release.build_of(self.server).facts.release)

    @property
    def _limit(self) -> int | None:
        return self.server.max_model_len if isinstance(self.server.max_model_len, int) else None

    @property
    def _long_prompt(self) -> int:
        return max(min(self._limit or _LIKELY_LIMIT, _LIKELY_LIMIT) // 2, 16)

    def left_out(self) -> list[str]:
        """Name the words on a load or a symptom that led to nothing. A crash needs no key, since any failure counts."""
        is_about_images = "images" in self.blocks["request"]
        cues = [each for each in self.cues if each.topic not in _UNNAMED and (each.topic != "size" or is_about_images)]
        named = list({each.words.lower(): f"`{each.words}` (line {each.line})" for each in cues}.values())
        return [f"from the prose: {each}" for each in in_lists_of(5, named[:20])]

    def _cue(self, topic: str) -> Cue | None:
        """Return the words on a topic that are not said to work: those with the largest number, or else the first."""
        failing = (each for each in self.cues if each.topic == topic and not each.works)
        return max(failing, key=lambda each: each.numbers, default=None)

    def _guess(self, block: str, key: str, value: Any, cue: Cue) -> bool:
        """Set a key from some words of the report, unless the paste gives it or the scenario would be refused."""
        is_given = key in self.blocks[block] and not (cue.numbers and (block, key) in self.guesses)
        if is_given or not self._set(block, key, value):
            return False
        self.guesses[block, key] = cue.line
        self._used(cue)
        return True

    def _used(self, cue: Cue) -> None:
        self.cues = [each for each in self.cues if each.topic != cue.topic or each.numbers not in ((), cue.numbers)]

    def _set(self, block: str, key: str, value: Any) -> bool:
        """Set a key and return True, unless the scenario would then be refused."""
        blocks = self.blocks | {block: self.blocks[block] | {key: value}}
        written = {"name": "proposal", "server": self.server} | {name: keys for name, keys in blocks.items() if keys}
        try:
            require_something_to_judge(axes.point_at(validate.normalised(Scenario.model_validate(written)), {}))
        except (ValueError, ScenarioError):
            return False
        self.blocks = blocks
        return True

    def _guess_media(self, is_only_guess: bool) -> None:
        """Guess the count, size and length of media. Only where the paste has no request may prose add any."""
        request = self.blocks["request"]
        images, size, audio = map(self._cue, ("images", "size", "audio"))
        if images and is_only_guess:
            most = dig(self.server.args, "limit-mm-per-prompt", "image")
            count = images.numbers[0] if images.numbers else 1
            # A larger number is that of all the requests together.
            fits = count <= (most if isinstance(most, int) else _MOST_IMAGES)
            self._refine("images", {"count": count if fits else 1}, images)
        if size and "images" in self.blocks["request"] and "width" not in request.get("images", {}):
            self._refine("images", dict(zip(("width", "height"), size.numbers, strict=True)), size)
        if audio and (is_only_guess or "audio" in request) and "seconds" not in request.get("audio", {}):
            self._refine("audio", {"seconds": audio.numbers[0]} if audio.numbers else {"count": 1}, audio)

    def _refine(self, key: str, settings: dict[str, int], cue: Cue) -> None:
        if self._set("request", key, self.blocks["request"].get(key, {}) | settings):
            self.guesses |= {("request", key, name): cue.line for name in settings}
            self._used(cue)

    def _guess_api(self, text: str) -> None:
        """Choose the API that the server's settings call for, or else the one whose route or code the paste names."""
        if {"embed", "embedding", "pooling"} & {
            str(self.server.args.get(flag)) for flag in ("task", "runner", "convert")
        }:
            self._set("request", "api", "embeddings")
        for api, pattern in _ROUTES.items():
            for match in pattern.finditer(text):
                if not text.endswith(_IN_LIST_OF_ROUTES, 0, match.start()):
                    line = line_at(text, match.start())
                    self._guess("request", "api", api, Cue("api", match[0], line))
                    break

    def _guess_load(self) -> None:
        if "mix" in self.blocks["workload"]:
            return
        if (soak := self._cue("duration")) and "requests" not in self.blocks["workload"]:
            self._guess("workload", "duration", min((*soak.numbers, _LONGEST_SOAK)), soak)
            if not self._cue("concurrency"):
                self._guess("workload", "concurrency", _SOME_LOAD, soak)
            if not self._cue("prompt_tokens"):
                self._guess("request", "prompt_tokens", {"min": 16, "max": self._long_prompt}, soak)
        for block, key in (
            ("workload", "concurrency"),
            ("workload", "rate"),
            ("workload", "requests"),
            ("request", "turns"),
            ("request", "max_tokens"),
        ):
            if cue := self._cue(key):
                self._guess(block, key, cue.numbers[0] if cue.numbers else _SOME_LOAD, cue)

    def _choose_failure(self, reported: Reported) -> None:
        """Set `look_for` from the paste's error. Without one, guess it or `checks` from the words for the symptom."""
        self.blocks["look_for"] = reported.look_for
        self.comments["look_for"] = "The failure that the paste shows. Any other is reported apart."
        self.cautions += filter(None, [reported.caution])
        if reported.guessed_from:
            self.guesses["look_for",] = reported.guessed_from
        garbage, wrong, hang, reply = map(self._cue, ("garbage", "wrong", "hang", "reply"))
        if reported.guessed_from and (garbage or wrong):  # an error that is only quoted must not hide the wrong output
            self.cautions.append(f"the error on line {reported.guessed_from} is not looked for, so any failure counts")
            self.blocks["look_for"] = {}
            del self.guesses["look_for",]
        elif reported.look_for and not reported.guessed_from:
            return
        is_loud = self._cue("crash") or (reported.traceback and not reported.guessed_from)
        if cue := wrong or garbage:
            self._guess_checks(cue, garbage)
        elif hang and not (is_loud or reported.look_for):
            self._guess("look_for", "symptom", Symptom.HANG.value, hang)
        elif reply and not (is_loud or reported.caution):
            self.cautions.append(
                f"the report seems to be about what a reply holds (line {reply.line}), which no check sees, "
                "so a run may pass; write the test as workload.script"
            )

    def _guess_checks(self, cue: Cue, garbage: Cue | None) -> None:
        """Turn on the checks that can see wrong output. `garbage` is any words for a reply that loops or is blank."""
        if garbage:
            self._guess("checks", "degenerate", True, garbage)
        if self._release >= _HAS_TOKEN_IDS:
            as_pasted = self.blocks
            # Only a greedy reply can be compared. Garbage is seen without that, so its request stays as it is.
            is_changed = not garbage and as_pasted["request"].get("temperature", 0) != 0
            if is_changed:
                self._set("request", "temperature", 0)
            if not self._guess("checks", "consistent", True, cue):
                self.blocks = as_pasted
            elif is_changed:
                self.guesses["request", "temperature"] = cue.line
        else:
            self.cautions.append(f"replies can be compared only from vLLM {_HAS_TOKEN_IDS} on")
        seen = " or ".join(_SEEN_BY_CHECK[name] for name in self.blocks["checks"])
        self.cautions.append(
            f"line {cue.line} reports wrong output; `checks` {f'sees only a reply that {seen}' if seen else 'is empty'}"
            ", so a run may pass; see docs/wrong-output.md for more checks"
        )

    def _choose_ladder(self, reported: Reported) -> None:
        """Vary the load or the media if there are any, or else the length of the prompt."""
        request, workload = self.blocks["request"], self.blocks["workload"]
        length = self._cue("prompt_tokens")
        if "duration" in workload:
            self.comments["ladder"] = "No ladder, since each probe is long. If this fails, `reduce` makes it smaller."
            return
        seconds = request["audio"].get("seconds", _SOME_SECONDS) if "audio" in request else 0
        for axis, low, high, comment in (
            ("concurrency", 1, workload.get("concurrency", 1), "From one request at a time to the reporter's load."),
            ("request.images.count", 0, request.get("images", {}).get("count", 0), "From no image to the reporter's."),
            ("request.audio.seconds", 1, math.ceil(seconds), "From a short sound to a long one."),
        ):
            if high > low and self._set("ladder", axis, [low, high]):
                self.comments["ladder"] = comment
                self._fix_length(reported.lengths, length)
                return
        self._ladder_of_lengths(reported, length)

    def _fix_length(self, dumped: tuple[int, ...], named: Cue | None) -> None:
        """Give the prompts the lengths in the scheduler's dump, or else one from prose, where no ladder varies them."""
        # The dump's lengths include the tokens of any media.
        if dumped and not self.blocks["request"].keys() & {"prompt_tokens", "images", "audio"}:
            span = {"min": min(dumped), "max": max(dumped)}
            self._set("request", "prompt_tokens", span if len(set(dumped)) > 1 else dumped[0])
        if named:
            is_longest = self._limit and named.numbers[0] >= self._limit
            self._guess("request", "prompt_tokens", "max" if is_longest else named.numbers[0], named)

    def _ladder_of_lengths(self, reported: Reported, length: Cue | None) -> None:
        """Vary the length of the prompt, around any that the paste gives. For a literal prompt, say how to do so."""
        request, workload = self.blocks["request"], self.blocks["workload"]
        given = request.get("prompt_tokens")
        if isinstance(given, dict):  # a range of lengths
            return
        if lengths := sorted({given} if given else set(reported.lengths))[-_MOST_RUNGS:]:
            # Add a rung well below them: a quarter of the shortest, and no higher than the lowest default rung.
            rungs: list[Any] = [*filter(None, [min(lengths[0] // 4, _DEFAULT_RUNGS[0])]), *lengths]
            comment = "The lengths that the paste shows, and one below them."
        else:
            rungs, comment = _proposed_rungs(self._limit, length), _GUESS
        if self._set("ladder", "prompt_tokens", rungs):
            self.comments["ladder"] = comment
            if length and length.numbers[0] in rungs and not lengths:
                self.guesses["ladder", "prompt_tokens"] = length.line
                self._used(length)
        elif key := next((key for key in ("prompt", "messages", "mix") if key in request | workload), None):
            unset = "'mix=[]'" if key == "mix" else f"{key}=null"
            is_chat = "messages" in str(request | workload) or request.keys() & {"images", "audio"}
            api = request.get("api", "chat" if is_chat else "completions")
            self.comments["ladder"] = _FOR_LITERAL.format(unset=unset, api=api, rungs=", ".join(map(str, rungs)))


def _media_in(traceback: str, text: str, model: str) -> list[Cue]:
    """Return a cue for sounds or for images, if the frames of the paste's traceback are in the code for them.

    Much of that code serves both, so a model that is named for sound gets a sound.
    """
    frames = [line.strip() for line in traceback.splitlines() if line.lstrip().startswith("File ")]
    for topic, pattern in _MEDIA_IN_TRACEBACK.items():
        if (frame := next(filter(pattern.search, frames), None)) and "video" not in traceback:
            medium = "audio" if _HEARS.search(model) else topic
            return [Cue(medium, medium, line_at(text, max(text.find(frame), 0)))]
    return []


def _proposed_rungs(limit: int | None, named: Cue | None) -> list[Any]:
    """Return the default rungs well below `max`, or else a quarter of the limit, and any length that is `named`."""
    reach = limit or _LIKELY_LIMIT
    rungs = {rung for rung in _DEFAULT_RUNGS if rung <= reach // 2} or {max(1, reach // 4)}
    if named and 0 < named.numbers[0] < (limit or float("inf")):
        rungs.add(named.numbers[0])
    return [*sorted(rungs), "max"]
