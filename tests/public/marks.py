"""Plants marks wherever a user, a host or a customer controls a value, and looks for them in all that is posted."""

import importlib
import inspect
import json
import pkgutil
import random
import re
import socket
import string
from collections.abc import Sequence
from pathlib import Path
from typing import get_origin

import harness
import harness.report
from harness.public import files, views
from harness.records.followups import Verification
from harness.records.hunt import Hunt
from harness.records.result import Result
from harness.records.suite import Suite
from harness.report import view

# Any other file in a folder of results is for posting.
PRIVATE = re.compile(
    r"journal\.jsonl|(result|verify|hunt|suite)\.json|(scenario|minimal.*)\.yaml|shrunk.*\.jsonl|.*\.log|\..*"
)


class Marks:
    """Unique values, by the place that each was made for."""

    def __init__(self, seed):
        self.random, self.places = random.Random(seed), {}

    def draw(self, place, characters, length):
        mark = "".join(self.random.choices(characters, k=length))
        self.places[mark.lower()] = place
        return mark

    def weak(self, place):
        """A mark that looks like a word, as `swordfish` does."""
        return self.draw(place, string.ascii_lowercase, 9)

    def strong(self, place):
        return "x7" + self.draw(place, string.ascii_letters + string.digits, 18)

    def any(self, place):
        return self.random.choice([self.weak, self.strong])(place)

    def digits(self, place):
        return self.draw(place, "123456789", 10)

    def variables(self):
        names = ["PGPASSWORD", "REDIS_PWD", "TEAM", "NCCL_PLUGIN_TOKEN", self.random.choice(["TENANT", "X", "DB_URI"])]
        return {name: self.any(name) for name in names} | {
            "GITLAB_PAT": f"glpat-{self.strong('a token')}",
            "AZURE_STORAGE": f"AccountName={self.strong('an account')};AccountKey={self.strong('a key')}==",
            "SENTRY_DSN": f"https://{self.strong('a DSN')}@{self.weak('its host')}.example.com/1",
            "WEBHOOK": f"https://hooks.example.com/services/{self.strong('a webhook')}",
            "VLLM_HOST_IP": self.ipv4("VLLM_HOST_IP"),
            "DOOR_PIN": self.digits("a number under a secret's name"),
            "NOTE": f'it\'s "{self.strong("a quoted value")}" é\\',
        }

    def flags(self):
        extra = {"secretKey": self.any("secretKey"), "store": {"bucket": self.any("a nested key")}, "port": 6379}
        return {
            "api-key": self.weak("api-key"),
            "kv-transfer-config": {"kv_connector": "NixlConnector", "kv_connector_extra_config": extra},
            "additional-config": json.dumps({"owner": self.any("JSON in a text")}),
            "otlp-traces-endpoint": f"grpc://{self.weak('a collector')}.corp:4317",
            "plugin-licence": self.any("an unknown flag"),
        }

    def ipv4(self, place):
        address = "10." + ".".join(str(self.random.randrange(100, 255)) for _ in range(3))
        self.places[address] = place
        return address

    def chat(self, text=""):
        said = f"{text}I am {self.weak('a chat')}, on {self.digits('a telephone')}.\n{self.any('its second line')} too"
        tool = {"name": self.any("a tool"), "parameters": {"properties": {self.any("a property"): {"type": "string"}}}}
        return {
            "messages": [{"role": "system", "content": self.any("a system prompt")}, {"role": "user", "content": said}],
            "user": f"{self.weak('an end user')}@{self.weak('their domain')}.invalid",
            "request_id": self.any("a request's id"),
            "metadata": {self.any("a key of metadata"): self.any("metadata")},
            "cache_salt": self.any("a salt"),
            "stop": [self.any("a stop string")],
            "tools": [{"type": "function", "function": tool}],
            "tool_choice": "none",
            "max_tokens": 4,
        }

    def move_host(self, monkeypatch, folder):
        """Give this host a marked name, home folder and shell. Return the name."""
        (home := folder / self.weak("the home folder")).mkdir()
        name = f"{self.weak('the host')}-7"
        monkeypatch.setenv("HOME", str(home))
        monkeypatch.setattr(socket, "gethostname", lambda: name)
        monkeypatch.setenv("OF_THE_SHELL", self.strong("a variable of the shell"))
        return name

    def found_in(self, outputs):
        """Return the place of each mark that some output has, with that output's name and the text around it."""
        return {
            (place, name): outputs[name][max(at - 120, 0) : at + 30]
            for name, lower in zip(outputs, map(str.lower, outputs.values()), strict=True)
            for mark, place in self.places.items()
            if (at := lower.find(mark)) >= 0
        }

    def assert_none_in(self, outputs):
        assert outputs
        found = self.found_in(outputs)
        assert not found, "\n".join(f"{place} is in {name}: {around!r}" for (place, name), around in found.items())


def renderers():
    """Yield each function in `harness.report` whose name says that it renders, with the type that it takes first."""
    for module in pkgutil.walk_packages(harness.report.__path__, "harness.report."):
        for name, function in inspect.getmembers(importlib.import_module(module.name), inspect.isfunction):
            if name.startswith("render") and function.__module__ == module.name:
                yield function, next(iter(inspect.signature(function).parameters.values())).annotation


def takes_a_view(kind):
    return getattr(kind, "__module__", None) == view.__name__ or get_origin(kind) is Sequence  # of a view's lines


def rendered(record, run=None):
    """Return a record's public view as data, and what each renderer that takes such a view makes of it."""
    make = {
        Result: lambda: views.public_result(record, with_logs=True),
        Verification: lambda: views.public_verification(record, run, ()),
        Hunt: lambda: views.public_hunt(record),
        Suite: lambda: views.public_suite(record),
    }
    public = make[type(record)]()
    found = {f"the view of a {type(record).__name__}": repr(public)}
    for function, kind in renderers():
        required = [each for each in inspect.signature(function).parameters.values() if each.default is each.empty]
        if kind is type(public) and len(required) == 1:
            try:
                found[f"{function.__module__}.{function.__name__}"] = str(function(public))
            except harness.UsageError as refusal:
                found[function.__name__] = str(refusal)
    return found


def for_posting(folder):
    """Return each file under a folder that is not private, and each format of each run there, by name."""
    paths = [each for each in Path(folder).rglob("*") if each.is_file() and not PRIVATE.fullmatch(each.name)]
    found = {str(each.relative_to(folder)): each.read_text(errors="replace") for each in paths}
    for saved in Path(folder).rglob("result.json"):
        result = harness.load_result(saved.parent)
        found |= {f"{saved.parent.name}: {name}": text for name, text in rendered(result).items()}
        for format in files.FORMATS:
            try:
                found[f"{saved.parent.name} as {format}"] = harness.render(result, format)
            except harness.UsageError as refusal:
                found[f"{saved.parent.name} as {format}"] = str(refusal)
    return found
