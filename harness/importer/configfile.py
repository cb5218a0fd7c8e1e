"""Reads vLLM's own `--config` file, and tells it from other YAML that has a `model` key."""

import re
from typing import Any

from harness.importer import flags
from harness.importer.launch import Paste, PastedLaunch
from harness.scenario.schema import OWN_KEYS

KEY = re.compile(r"(?m)^[ \t]*+(?:model|(?:no[-_])?(?:max|tensor|gpu|enable|speculative)[-_][\w.-]+) ?:")
# A description of a machine, or a client's settings, look like a --config file. Few of vLLM's flags are one word.
_NO_FLAG = re.compile(
    r"(?!(?:model|tokenizer|dtype|quantization|revision|seed|runner|convert|task|device|host|port|uds|headless"
    r"|middleware|nnodes|config|grpc|watermark|O)$)[^-.]+|\w+-version"
    r"|(?:num-)?gpus?(?:-(?:type|count|model|name|memory))?"
    r"|max-(?:new-|completion-)?tokens|top-[pk]|\w+-penalty|api-base|base-url"
)
_ANNOTATION = re.compile(r"(?:str|int|float|bool|string|Any|[A-Za-z.]+\[.*\])(?: *[|=;].*)?")


def _may_be_a_config(given: dict[str, Any]) -> bool:
    """Return True if a mapping has a typical flag of vLLM, and is neither a scenario nor the fields of a class."""
    has_flag = any(flag in OWN_KEYS or KEY.match(f"{flag}:") for flag in given)
    has_type = any(isinstance(value, str) and _ANNOTATION.fullmatch(value[:200]) for value in given.values())
    return has_flag and not has_type and "server" not in given


def read(data: dict[str, Any], line: int, paste: Paste) -> bool:
    """Record a YAML mapping as a --config file. Return False if it is something else."""
    given = flags.from_mapping(data)
    if not _may_be_a_config(given):
        return False
    config = PastedLaunch(line, flags={name: value for name, value in given.items() if not _NO_FLAG.fullmatch(name)})
    if others := [name for name in given if name not in config.flags]:
        is_of_a_client = config.flags.keys() <= {"model", "api-key", "seed"} and "/" not in str(given.get("model"))
        if is_of_a_client:
            return False
        config.doubtful = True
        config.left_out.append(f"{', '.join(others)} (line {line} on): vLLM has no such flag")
        config.cautions.append(f"the YAML on line {line} may be a description, and not a --config file")
    paste.configs.append(config)
    return True
