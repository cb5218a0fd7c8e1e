"""What crashladder needs to know of a kind of content."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from harness.traffic.portable import require_portable


@dataclass(frozen=True)
class Content:
    """What fills a generated prompt. Its functions must give the same for the same arguments, in every release.

    An export carries their source, so they may use only builtins, `random`, and what they import inside themselves.
    """

    name: str  # as `request.text` gives it
    text: Callable[[], str]  # a prompt is a stretch of its tokens, from a place that the seed chooses
    # If it is given, it is used where the API takes token ids. It gets some ordinary ids, a length and a seed.
    draw: Callable[[Sequence[int], int, str], list[int]] | None = None

    def __post_init__(self) -> None:
        for function in filter(None, (self.text, self.draw)):
            require_portable(function)
