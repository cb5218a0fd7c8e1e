"""Chooses the lines of a traceback and of a log that are worth quoting."""

import re
from itertools import pairwise

from harness.records.failure import Failure

_HEADER = "Traceback (most recent call last):"
_FRAME = re.compile(r'\s*File "([^"]*)", line \d+, in ')
_INSTALLED_AT = re.compile(r'(?<=File ")[^"]*/(?:site|dist)-packages/')
_VLLM = re.compile(r'["/]vllm/')
_UNDERLINE = re.compile(r"\s*[~^]+\s*")
# The modules of vLLM that run only if some feature is on, the most telling first. A model's own file comes last.
_FEATURES = [
    re.compile(rf"vllm/(?:.*/)?(?:{names})[/.]")
    for names in (
        "spec_decode|rejection_sampler",
        "lora|structured_output|multimodal|kv_transfer|kv_offload|pool|pooler",
        "sample|quantization|fused_moe|mamba|fla|attention",
        "models",
    )
]
_OUTSIDE_FRAMES = 3  # lines to keep before the frames, and after them
_SETTINGS = re.compile(r"non-default args|with config: ")
_LOG_LINES = 20
_LONGEST_LOG_LINE = 3000


def whole_traceback(failure: Failure) -> list[str]:
    """Return the lines of a failure's excerpt, without underlines and without the folder that vLLM is installed in."""
    return [_INSTALLED_AT.sub("", line) for line in failure.excerpt.splitlines() if not _UNDERLINE.fullmatch(line)]


def short_traceback(failure: Failure, most_frames: int) -> list[str]:
    """Return the root error with a few frames: where it was raised, and those that say which feature was running."""
    lines = whole_traceback(failure)
    if not (frames := _root_frames(lines, failure.exception)):
        return _both_ends(lines)
    kept = _most_informative([lines[start] for start, _ in frames])[:most_frames]
    before = [line for line in lines[: frames[0][0]] if line.strip() and _HEADER not in line]
    shown = [] if _HEADER in lines[0] else before[:1]
    last = -1
    for index in sorted(kept):
        start, end = frames[index]
        if index > last + 1:
            shown.append("  ...")
        shown = shown + lines[start:end][:2]
        last = index
    message = "\n".join(lines[frames[-1][1] :][:_OUTSIDE_FRAMES]).partition("\n\n")[0]
    return shown + message.splitlines()


def _root_frames(lines: list[str], exception: str | None) -> list[tuple[int, int]]:
    """Return where each frame starts and ends, in the first traceback that raises `exception`, or else the first."""
    tracebacks: list[list[tuple[int, int]]] = []
    starts = [number for number, line in enumerate(lines) if _FRAME.match(line)]
    for start, following in pairwise([*starts, len(lines)]):
        end = next((n for n in range(start + 1, following) if not lines[n].startswith(" ")), following)
        if not tracebacks or tracebacks[-1][-1][1] != start:
            tracebacks.append([])
        tracebacks[-1].append((start, end))
    raising = (each for each in tracebacks if (exception or "") in "".join(lines[each[-1][1] :][:1]))
    return next(raising, tracebacks[0] if tracebacks else [])


def _most_informative(frames: list[str]) -> list[int]:
    """Return the indexes of the frames that say the most, in that order.

    Those are the last frame, the innermost frame of each feature that was running, and the innermost one in vLLM.
    """

    def innermost(pattern: re.Pattern[str]) -> list[int]:
        return [index for index, line in enumerate(frames) if pattern.search(line)][-1:]

    of_features = [index for feature in _FEATURES for index in innermost(feature)]
    return list(dict.fromkeys([len(frames) - 1, *of_features[:1], *innermost(_VLLM), *of_features[1:]]))


def _both_ends(lines: list[str]) -> list[str]:
    """Return the first and the last lines of a text that has no Python traceback."""
    if len(lines) <= 2 * _OUTSIDE_FRAMES + 1:
        return lines
    return [*lines[:_OUTSIDE_FRAMES], "...", *lines[-_OUTSIDE_FRAMES:]]


def log_before(log: str, failure: Failure) -> str:
    """Return vLLM's settings and the last lines up to a failure, without its traceback."""
    lines = _up_to([line for line in log.splitlines() if line.strip()], failure.excerpt)
    shown = lines[-_LOG_LINES:]
    if earlier := lines[:-_LOG_LINES]:
        settings = [line for line in earlier if _SETTINGS.search(line)][:2]
        shown = [*settings, "...", *shown]
    return "\n".join(line if len(line) <= _LONGEST_LOG_LINE else f"{line[:_LONGEST_LOG_LINE]} ..." for line in shown)


def _up_to(lines: list[str], excerpt: str) -> list[str]:
    """Return a log's lines before an excerpt of it, and the excerpt's last. Return all if it is not in the log."""
    quoted = [line.strip() for line in excerpt.splitlines() if len(line.strip()) > 1]
    if not quoted:
        return lines
    end = next((n for n, line in enumerate(lines) if line.rstrip().endswith(quoted[-1])), None)
    if end is None:
        return lines
    start = next((n for n in range(end, -1, -1) if lines[n].rstrip().endswith(quoted[0])), end)
    if start == end:
        return lines[: end + 1]
    return [*lines[:start], "...", lines[end]]
