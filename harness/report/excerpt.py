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
    """Return the lines of a failure's root error, with at most `most_frames` frames and `...` for those left out.

    The frames that are kept show where it was raised, and which feature was running. Each has its `File` line and one
    line of code. An excerpt without frames is cut down to its first and last lines.
    """
    lines = whole_traceback(failure)
    if not (frames := _root_frames(lines, failure.exception)):
        return _both_ends(lines)
    kept_indexes = _most_informative([lines[start] for start, _ in frames])[:most_frames]
    frames_start, _ = frames[0]
    _, frames_end = frames[-1]
    lead_in = [line for line in lines[:frames_start] if line.strip() and _HEADER not in line]
    # If the excerpt opens with other words than the "Traceback" header, its first line of text is kept.
    shown = [] if _HEADER in lines[0] else lead_in[:1]
    previous_index = -1
    for index in sorted(kept_indexes):
        start, end = frames[index]
        if index > previous_index + 1:
            shown.append("  ...")
        shown = shown + lines[start:end][:2]
        previous_index = index
    # The error's message follows the frames: take its first few lines, up to any blank one.
    message = "\n".join(lines[frames_end:][:_OUTSIDE_FRAMES]).partition("\n\n")[0]
    return shown + message.splitlines()


def _root_frames(lines: list[str], exception: str | None) -> list[tuple[int, int]]:
    """Return the frames of the first traceback that raises `exception`, or else of the first traceback.

    A frame is its `File` line with the indented lines below it. It is given as the start and the end of its slice of
    `lines`.
    """
    tracebacks: list[list[tuple[int, int]]] = []
    starts = [number for number, line in enumerate(lines) if _FRAME.match(line)]
    previous_end = None
    for start, next_start in pairwise([*starts, len(lines)]):
        end = next((n for n in range(start + 1, next_start) if not lines[n].startswith(" ")), next_start)
        if start != previous_end:  # other lines came between, so another traceback begins
            tracebacks.append([])
        tracebacks[-1].append((start, end))
        previous_end = end
    for frames in tracebacks:
        _, frames_end = frames[-1]
        error_line = lines[frames_end] if frames_end < len(lines) else ""
        if (exception or "") in error_line:
            return frames
    return tracebacks[0] if tracebacks else []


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
    if len(lines) <= 2 * _OUTSIDE_FRAMES + 1:  # "..." in place of one line would save nothing
        return lines
    return [*lines[:_OUTSIDE_FRAMES], "...", *lines[-_OUTSIDE_FRAMES:]]


def log_before(log: str, failure: Failure) -> str:
    """Return the last lines of a log up to a failure, without its traceback, and with very long lines cut short.

    If earlier lines are left out, up to two of them that give vLLM's settings are put first.
    """
    lines = _lines_up_to_excerpt([line for line in log.splitlines() if line.strip()], failure.excerpt)
    shown = lines[-_LOG_LINES:]
    if earlier := lines[:-_LOG_LINES]:
        settings = [line for line in earlier if _SETTINGS.search(line)][:2]
        shown = [*settings, "...", *shown]
    return "\n".join(line if len(line) <= _LONGEST_LOG_LINE else f"{line[:_LONGEST_LOG_LINE]} ..." for line in shown)


def _lines_up_to_excerpt(lines: list[str], excerpt: str) -> list[str]:
    """Return the lines of a log before an excerpt of it, then `...` and the excerpt's last line.

    Return all the lines if the excerpt is not in the log. Lines are compared by their ends, since the log's have
    prefixes.
    """
    # A line of one character, such as ")", would match the end of too many others.
    excerpt_lines = [line.strip() for line in excerpt.splitlines() if len(line.strip()) > 1]
    if not excerpt_lines:
        return lines
    end = next((n for n, line in enumerate(lines) if line.rstrip().endswith(excerpt_lines[-1])), None)
    if end is None:
        return lines
    start = next((n for n in range(end, -1, -1) if lines[n].rstrip().endswith(excerpt_lines[0])), end)
    if start == end:
        return lines[: end + 1]
    return [*lines[:start], "...", lines[end]]
