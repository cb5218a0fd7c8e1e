"""The values that one view hides, each behind a reference such as `${NAME}`, and the finding of their echoes."""

import re
from collections.abc import Iterable, Iterator
from urllib.parse import urlsplit

from harness.base import fingerprints
from harness.base.credentials import REFERENCE, is_secret, unused_reference, variable_for
from harness.base.fingerprints import NAME, SHORTEST_ODD, is_odd
from harness.base.redact import MASK, Pattern, echoes_of, replaced
from harness.public.places import Places, is_public

_ALPHANUMERIC_RUN = re.compile(r"[A-Za-z0-9]+")
_REFERENCE_OR_NAME = re.compile(rf"{REFERENCE.pattern}|{NAME.pattern}")
_URL = re.compile(r"\w+://[\w.:@%${}-]+")


class Hidden:
    """Learns which values are shown and which are hidden, and then takes the hidden ones out of any text."""

    def __init__(self, private: Iterable[str], places: Places) -> None:
        """Start with no value shown or hidden.

        `private` has the hashes of the values in the run's shell, and `places` hides host names and home folders.
        """
        self._places = places
        self.names: set[str] = set()  # the NAME of each `${NAME}` that stands for a value
        self._private = set(private)
        self._references: dict[tuple[str, str], str] = {}  # by the variable's name, and its value
        self._shown: set[str] = set()
        self._echo_patterns: list[Pattern] | None = None  # find the hidden values; None if out of date
        self._reference_by_fragment: dict[str, str] = {}  # for each fragment by which a hidden value can be recognised
        self._shown_text = ""  # all the shown values, one to a line

    def show(self, value: str) -> str:
        """Note that a value is posted, so that it is not hidden in other text, and return it.

        The value may have a `${NAME}` where a secret was masked when the run was saved. Those names are noted too.
        """
        self.names.update(name for name in REFERENCE.findall(value) if _names_a_secret(name))
        if value not in self._shown:
            self._shown.add(value)
            self._echo_patterns = None
        return value

    def hide(self, name: str, value: str) -> str:
        """Hide the value of the variable, flag or key `name`, and return the `${NAME}` that stands for it.

        The same name and value always get the same reference. A secret that is already masked keeps the one that it
        has.
        """
        if (masked := REFERENCE.fullmatch(value)) and _names_a_secret(masked[1]):
            return self.show(value)
        variable = variable_for(name)
        if (variable, value) not in self._references:
            reference = unused_reference(variable, {f"${{{taken}}}" for taken in self.names})
            self._references[variable, value] = reference
            self.names.add(reference.removeprefix("${").removesuffix("}"))
            self._echo_patterns = None
        return self._references[variable, value]

    def reference_for(self, name: str, value: str) -> str | None:
        """Return the reference of a value that is already hidden under this name, or None."""
        return self._references.get((variable_for(name), value))

    def is_shown(self, value: str) -> bool:
        return value in self._shown

    def whole(self, text: str) -> str:
        """Return a text with `${NAME}` for each hidden value that stands in it in full, though perhaps escaped."""
        if self._echo_patterns is None:
            self._echo_patterns = self._index_hidden_values()
        # Home folders go first, since one is no longer recognised once a part of its path is hidden.
        return replaced(self._places.own_home(text), self._echo_patterns)

    def text(self, text: str) -> str:
        """Return a text without hidden values, places, and any part of a value that can be recognised."""
        return _REFERENCE_OR_NAME.sub(self._without_pieces, self._places.text(self.whole(text)))

    def _index_hidden_values(self) -> list[Pattern]:
        """Return the patterns that find the hidden values in a text, those for the longest text first.

        Also index the fragments of each odd piece of a value, which is a piece so unlike a word or a number that it can
        be recognised anywhere. Whatever is also part of a shown value is left out, since it is public anyway.
        """
        self._shown_text = "\n".join(self._shown)
        self._reference_by_fragment = {}
        patterns = []
        for (_, value), reference in self._references.items():
            if value in self._shown_text:
                continue
            forms = {value, value.upper(), value.lower(), self._places.own_home(value), *_hosts_in(value)}
            for form in sorted(forms):
                if form not in self._shown_text:
                    patterns += echoes_of(form, reference)
            for piece in _ALPHANUMERIC_RUN.findall(REFERENCE.sub(" ", value)):
                if is_odd(piece) and piece not in self._shown_text:
                    self._reference_by_fragment |= dict.fromkeys(_fragments(piece), reference)
        return sorted(patterns, key=lambda pattern: -len(pattern[0]))  # its first item is the text that it finds

    def _without_pieces(self, match: re.Match[str]) -> str:
        """Return a matched name without any piece of a hidden value, as a server prints when it shortens or splits one.

        A `${NAME}` stays as it is, and so does a name that is too short to recognise a value by.
        """
        name = match[0]
        is_reference = bool(match[1])
        if len(name) < SHORTEST_ODD or is_reference:
            return name
        if self._comes_from_the_shell(name):
            return MASK
        return _ALPHANUMERIC_RUN.sub(lambda run: self._public_run(run[0]), name)

    def _public_run(self, run: str) -> str:
        """Return what is posted in place of one unbroken run of letters and digits.

        That is the `${NAME}` of a hidden value that it shares a fragment with, a mask if it is part of a value from the
        user's shell, or else the run itself. A run that is too short to recognise a value by always stays.
        """
        if len(run) < SHORTEST_ODD:
            return run
        index = self._reference_by_fragment
        reference = next((index[part] for part in _fragments(run) if part in index), None) if index else None
        if reference and run not in self._shown_text:
            return reference
        return MASK if self._comes_from_the_shell(run) else run

    def _comes_from_the_shell(self, piece: str) -> bool:
        """Return True if a piece of text comes from a variable of the user's shell, and is not shown elsewhere."""
        return fingerprints.of_value(piece) in self._private and piece not in self._shown_text


def _names_a_secret(name: str) -> bool:
    """Return True if a variable of this name holds a credential, to judge by the name alone."""
    return is_secret(name, "a value")


def _fragments(piece: str) -> Iterator[str]:
    """Yield each substring of a piece that is just long enough to recognise it by, in lower case."""
    return (piece[start : start + SHORTEST_ODD].lower() for start in range(len(piece) - SHORTEST_ODD + 1))


def _hosts_in(value: str) -> Iterator[str]:
    """Yield the private host of each URL in a value. A server that cannot reach it names it alone."""
    for url in _URL.findall(value):
        if (host := urlsplit(url).hostname) and not is_public(host):
            yield host
