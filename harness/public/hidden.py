"""The values that one view hides, each behind a reference such as `${NAME}`, and the finding of their echoes."""

import re
from collections.abc import Iterable, Iterator
from urllib.parse import urlsplit

from harness.base import fingerprints
from harness.base.credentials import REFERENCE, is_secret, unused_reference, variable_for
from harness.base.fingerprints import NAME, SHORTEST_ODD, is_odd
from harness.base.redact import MASK, Pattern, echoes_of, replaced
from harness.public.places import Places, is_public

_RUN = re.compile(r"[A-Za-z0-9]+")
_REFERENCE_OR_NAME = re.compile(rf"{REFERENCE.pattern}|{NAME.pattern}")
_URL = re.compile(r"\w+://[\w.:@%${}-]+")


class Hidden:
    """Learns which values are shown and which are hidden, and then takes the hidden ones out of any text."""

    def __init__(self, private: Iterable[str], places: Places) -> None:
        """`private` has the fingerprints of the values in the run's shell."""
        self._places = places
        self.names: set[str] = set()  # of the variables that stand for a value
        self._private = set(private)
        self._references: dict[tuple[str, str], str] = {}  # by the variable's name, and its value
        self._shown: set[str] = set()
        self._patterns: list[Pattern] | None = None
        self._stretches: dict[str, str] = {}  # the reference for each short stretch of a value's odd pieces
        self._all_shown = ""

    def show(self, value: str) -> str:
        """Note that a value is posted, and return it. It may have references in place of secrets."""
        self.names.update(name for name in REFERENCE.findall(value) if is_secret(name, "a value"))
        if value not in self._shown:
            self._shown.add(value)
            self._patterns = None
        return value

    def hide(self, name: str, value: str) -> str:
        """Return the reference that stands for the value of a variable, a flag or a key."""
        if (masked := REFERENCE.fullmatch(value)) and is_secret(masked[1], "a value"):
            return self.show(value)
        variable = variable_for(name)
        if (variable, value) not in self._references:
            reference = unused_reference(variable, {f"${{{each}}}" for each in self.names})
            self._references[variable, value] = reference
            self.names.add(reference[2:-1])
            self._patterns = None
        return self._references[variable, value]

    def reference_for(self, name: str, value: str) -> str | None:
        """Return the reference of a value that is already hidden under this name, or None."""
        return self._references.get((variable_for(name), value))

    def is_shown(self, value: str) -> bool:
        return value in self._shown

    def whole(self, text: str) -> str:
        """Return a text with `${NAME}` for each hidden value that stands in it in full, though perhaps escaped."""
        if self._patterns is None:
            self._patterns = self._prepare()
        # Home folders go first, since one is no longer recognised once a part of its path is hidden.
        return replaced(self._places.own_home(text), self._patterns)

    def text(self, text: str) -> str:
        """Return a text without hidden values, places, and any part of a value that can be recognised."""
        return _REFERENCE_OR_NAME.sub(self._without_pieces, self._places.text(self.whole(text)))

    def _prepare(self) -> list[Pattern]:
        """Return the patterns that find the hidden values in a text, and index the recognisable pieces of each.

        Whatever is also part of a shown value is left out, since it is public anyway.
        """
        self._all_shown = "\n".join(self._shown)
        self._stretches = {}
        patterns = []
        for (_, value), reference in self._references.items():
            if value in self._all_shown:
                continue
            forms = {value, value.upper(), value.lower(), self._places.own_home(value), *_hosts_in(value)}
            for form in sorted(forms):
                if form not in self._all_shown:
                    patterns += echoes_of(form, reference)
            for piece in _RUN.findall(REFERENCE.sub(" ", value)):
                if is_odd(piece) and piece not in self._all_shown:
                    self._stretches |= dict.fromkeys(_stretches(piece), reference)
        return sorted(patterns, key=lambda each: -len(each[0]))

    def _without_pieces(self, match: re.Match[str]) -> str:
        """Return a name without any piece of a hidden value, such as a server prints when it shortens or splits one."""
        name = match[0]
        if len(name) < SHORTEST_ODD or match[1]:
            return name
        return MASK if self._is_of_the_shell(name) else _RUN.sub(lambda run: self._piece(run[0]), name)

    def _piece(self, run: str) -> str:
        """Return what is posted for one run of characters in a text.

        That is the reference of a hidden value that it shares a stretch with, a mask if it is part of a value from the
        user's shell, or else the run itself.
        """
        if len(run) < SHORTEST_ODD:
            return run
        reference = next(filter(None, map(self._stretches.get, _stretches(run))), None) if self._stretches else None
        if reference and run not in self._all_shown:
            return reference
        return MASK if self._is_of_the_shell(run) else run

    def _is_of_the_shell(self, piece: str) -> bool:
        """Return True if a piece of text comes from a variable of the user's shell, and is not shown elsewhere."""
        return fingerprints.of_value(piece) in self._private and piece not in self._all_shown


def _stretches(piece: str) -> Iterator[str]:
    """Yield each stretch of a piece that is just long enough to recognise it by."""
    return (piece[start : start + SHORTEST_ODD].lower() for start in range(len(piece) - SHORTEST_ODD + 1))


def _hosts_in(value: str) -> Iterator[str]:
    """Yield the private host of each URL in a value. A server that cannot reach it names it alone."""
    for url in _URL.findall(value):
        if (host := urlsplit(url).hostname) and not is_public(host):
            yield host
