"""Makes up journal lines from a release's `formats.txt`: one for each thing that any field of any event could hold."""

import json
import zlib
from collections import defaultdict
from dataclasses import dataclass, field

ABSENT = object()
KEY = "7"  # of every mapping, since some have numbers as keys


@dataclass
class Shape:
    """What a release said of one field."""

    types: set = field(default_factory=set)
    values: list = field(default_factory=list)  # of an enum
    default: object = ABSENT
    required: bool = False
    fields: list = field(default_factory=list)


class Shapes:
    """The events of one release. `samples` has a value for fields that take only some, by the end of their path."""

    def __init__(self, snapshot, samples):
        self.samples, self.shapes = samples, defaultdict(Shape)
        # An event's finding was saved without a type, but it was the one that a result has.
        for line in snapshot.read_text().replace("Result.findings[]", "event:finding.finding").splitlines():
            if line.startswith("event:"):
                self._read(*line.removeprefix("event:").split(" ", 1))
        self.shapes = dict(self.shapes)
        for path in self.shapes:
            if "." in path and not path.endswith("[]"):
                self.shapes[path.rpartition(".")[0]].fields.append(path)

    def _read(self, path, fact):
        shape = self.shapes[path]
        if fact == "is required":
            shape.required = True
        elif fact.startswith("is "):
            shape.types.add(fact.removeprefix("is "))
        elif fact.startswith("may be "):
            shape.values.append(json.loads(fact.removeprefix("may be ")))
        else:
            shape.default = json.loads(fact.removeprefix("defaults to "))

    def lines(self, event):
        """Yield the event with all its fields, and then with each value of each field beside the required ones."""
        yield self._value(event, full=True)
        for value in self._each_value(event):
            yield value | {"event": event}

    def with_defaults(self, path, value):
        """Return a value as its release read it."""
        if isinstance(value, list):
            return [self.with_defaults(f"{path}[]", each) for each in value]
        if not isinstance(value, dict) or path not in self.shapes:
            return value
        if not (inner := self.shapes[path].fields):
            return {key: self.with_defaults(f"{path}[]", each) for key, each in value.items()}
        found = {name_of(each): value.get(name_of(each), self.shapes[each].default) for each in inner}
        return {name: self.with_defaults(f"{path}.{name}", each) for name, each in found.items() if each is not ABSENT}

    def _each_value(self, path):
        shape, plain = self.shapes[path], self._value(path)
        if "null" in shape.types:
            yield None
        if self._sample(path) is not ABSENT:
            yield from self._sample(path)
            return
        yield plain
        yield from [True, False] if "boolean" in shape.types else shape.values
        for inner in shape.fields:
            yield from (plain | {name_of(inner): value} for value in self._each_value(inner))
        if f"{path}[]" in self.shapes:
            yield from (self._holding(path, value) for value in self._each_value(f"{path}[]"))

    def _value(self, path, *, full=False):
        """Return one value for a field. Numbers and texts differ from field to field, so that a mix-up shows."""
        shape = self.shapes[path]
        if self._sample(path) is not ABSENT:
            return self._sample(path)[0]
        if shape.values:
            return shape.values[0]
        if shape.fields:
            wanted = [each for each in shape.fields if full or self.shapes[each].required]
            return {name_of(each): self._value(each, full=full) for each in wanted}
        if f"{path}[]" in self.shapes:
            return self._holding(path, self._value(f"{path}[]", full=full))
        if path.endswith(".event"):
            return shape.default
        number = zlib.crc32(path.encode()) + 1
        by_type = {"integer": number, "number": number + 0.5, "boolean": True, "object": {KEY: path}, "array": []}
        return next((value for name, value in by_type.items() if name in shape.types), path)

    def _holding(self, path, value):
        return [value] if "array" in self.shapes[path].types else {KEY: value}

    def _sample(self, path):
        return next((values for end, values in self.samples.items() if f".{path}".endswith(f".{end}")), ABSENT)


def name_of(path):
    return path.rpartition(".")[2]
