"""Everything that a server loads by name, and which files of a Hub repository vLLM reads for it."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from harness.models import hub
from harness.scenario.schema import Server
from harness.scenario.values import as_list

_DOCUMENTS = ("*.md", "*.pdf", "*.png", "*.jpg", "*.jpeg", "*.gif", "*.svg", "*.webp", "*.mp4", ".*")
_LEGAL = ("LICENSE*", "LICENCE*", "NOTICE*", "USAGE_POLICY*")
_OTHER_FORMATS = ("*.h5", "*.msgpack", "*.ot", "*.tflite", "*.onnx*", "*.mlmodel", "*.mlpackage/*")
_SPARE_COPIES = ("original/*", "metal/*", "onnx/*", "coreml/*")
_PICKLES = ("*.bin", "*.pt", "*.pth")
_WEIGHTS = ("*.safetensors", "*.gguf", *_PICKLES)
_MISTRAL = "consolidated*.safetensors"
# `org/repo:Q4_K_M` and `org/repo/file.gguf` each choose some of a repository's GGUF files.
_GGUF_NAME = re.compile(r"(?P<repo>[\w.-]+/[\w.-]+)(?::(?P<quant>[\w-]+)|/(?P<file>.+\.gguf))")


@dataclass(frozen=True)
class Source:
    """A folder or a Hub repository that a server loads."""

    name: str  # as the launch gives it
    revision: str | None = None
    role: Literal["model", "settings", "adapter"] = "model"  # "settings" is a tokenizer or a config, without weights

    @property
    def repo(self) -> str | None:
        """Return the repository on the Hub, or None for a path or a URL."""
        if gguf := _GGUF_NAME.fullmatch(self.name):
            return gguf["repo"]
        return self.name if hub.is_hub_name(self.name) else None


def sources(server: Server) -> list[Source]:
    """Return what a server's launch names for loading: its models, tokenizer, config and LoRA adapters."""
    named = [Source(model, revision) for model, revision in hub.models(server)]
    model_revision = named[0].revision
    for flag, revision_flag in (("tokenizer", "tokenizer-revision"), ("hf-config-path", "revision")):
        name = server.args.get(flag)
        if isinstance(name, str):
            # Without a revision of its own, it has the model's, but only if it is the model's own repository.
            revision = server.args.get(revision_flag) or (model_revision if name == server.model else None)
            named.append(Source(name, revision and str(revision), role="settings"))
    return named + [Source(name, role="adapter") for name in _adapters(server)]


def needed_files(server: Server, source: Source, names: Collection[str]) -> list[str]:
    """Return the files that vLLM reads, out of the `names` of all the files in a repository."""
    if source.role == "adapter":
        return list(names)  # vLLM asks for the whole repository
    usable = [name for name in names if not _matches(name, *_DOCUMENTS, *_LEGAL, *_OTHER_FORMATS, *_SPARE_COPIES)]
    weights = _chosen_weights(server, source, usable) if has_weights(server, source) else []
    return [name for name in usable if name in weights or not is_weights(name)]


def has_weights(server: Server, source: Source) -> bool:
    """Return True if the server loads weights from this source."""
    return source.role == "adapter" or (source.role == "model" and server.args.get("load-format") != "dummy")


def is_weights(name: str) -> bool:
    """Return True if a file's name is that of a file of weights."""
    return _matches(name, *_WEIGHTS)


def _chosen_weights(server: Server, source: Source, names: list[str]) -> list[str]:
    """Return the files of weights that vLLM loads, out of the `names` of a repository's files.

    A repository often has its weights in several formats. A GGUF name, such as `org/repo:Q4_K_M`, chooses its own files
    and the multimodal projector. Otherwise, unless --load-format chooses, vLLM prefers Mistral's consolidated files,
    then other safetensors, and then PyTorch's pickles.
    """

    def matching(*patterns: str) -> list[str]:
        return [name for name in names if _matches(name, *patterns)]

    if gguf := _GGUF_NAME.fullmatch(source.name):
        quant = gguf["quant"]
        return matching(*([f"*-{quant}.gguf", f"*-{quant}-*.gguf"] if quant else [gguf["file"]]), "mmproj*.gguf")
    load_format = server.args.get("load-format", "auto")
    if load_format in ("pt", "npcache"):
        return matching(*_PICKLES)
    mistral = matching(_MISTRAL)
    if mistral and load_format in ("auto", "mistral"):
        return mistral
    return [name for name in matching("*.safetensors") if name not in mistral] or mistral or matching(*_PICKLES)


def _adapters(server: Server) -> Iterator[str]:
    """Yield the path or name of each of --lora-modules, which is written as NAME=PATH or as JSON."""
    for module in as_list(server.args.get("lora-modules") or ()):
        # JSON may have an `=` too, so text with a comma is read as JSON.
        if isinstance(module, str) and "=" in module and "," not in module:
            yield module.partition("=")[2]  # the PATH of NAME=PATH
            continue
        with suppress(ValueError, KeyError, TypeError):  # vLLM will say what is wrong with it
            yield str((json.loads(module) if isinstance(module, str) else module)["path"])


def _matches(name: str, *patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
