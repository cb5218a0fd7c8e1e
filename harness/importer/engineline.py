"""Reads a launch from the `with config:` line that vLLM's engine logs when it starts and when it dies."""

import re
from typing import Any

from harness.importer import flags
from harness.importer.launch import Paste, PastedLaunch
from harness.scenario.speculative import K

_START = re.compile(r"with config: (?=model=)")
_LONGEST = 20_000
_FIELD = re.compile(r"""(\w++)=(?:'([^']*+)'|"([^"]*+)"|([^\s,()\[\]{}'"]++)(?=[,)]))""")
_DRAFT = re.compile(r"speculative_config=SpeculativeConfig\(([^()]*+)\)?")
_END = re.compile(r"\n(?:[\s(\[`]|INFO|ERROR|WARNING|DEBUG|\d{4}-)|compilation_config=")
# The fields that are also flags, each with the value that needs no flag.
_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("model", "revision", "tokenizer_revision", "quantization", "max_seq_len"), None),
    **dict.fromkeys(("enable_prefix_caching", "reasoning_parser"), None),
    **dict.fromkeys(("tokenizer_mode", "dtype", "load_format", "kv_cache_dtype"), "auto"),
    **dict.fromkeys(("skip_tokenizer_init", "trust_remote_code", "disable_custom_all_reduce", "enforce_eager"), False),
    **{f"{kind}_parallel_size": 1 for kind in ("tensor", "pipeline", "data", "decode_context")},
    "enable_return_routed_experts": False,
    "enable_chunked_prefill": True,
    "seed": 0,
}
_OTHER_NAMES = {"chunked_prefill_enabled": "enable_chunked_prefill", "reasoning_backend": "reasoning_parser"}
_WORDS = {"None": None, "": None, "True": True, "False": False}


def read(text: str, paste: Paste) -> list[PastedLaunch]:
    """Return a launch for each distinct configuration that the engine has logged."""
    launches: list[PastedLaunch] = []
    for match in list(_START.finditer(text))[:20]:  # every worker and every restart repeats the line
        source = _END.split(text[match.end() : match.end() + _LONGEST], 1)[0].replace("\n", "")
        launch = _launch_from(source + ",", text.count("\n", 0, match.start()) + 1)
        if "model" not in launch.flags:
            paste.problems.append(f"line {launch.line}: the engine's `with config:` line is cut short or damaged")
        elif all(launch.flags != each.flags for each in launches):
            launches.append(launch)
    return launches


def _fields(source: str) -> dict[str, Any]:
    """Return the first value of each `name=value` in the text of a Python repr."""
    found: dict[str, Any] = {}
    for name, single, double, bare in re.findall(rf"\b{_FIELD.pattern}", source):
        bare = re.sub(r"^torch\.|^LoadFormat\.(\w+)", lambda match: (match[1] or "").lower(), bare)
        value = single or double or (int(bare) if re.fullmatch(r"[0-9]{1,18}", bare) else _WORDS.get(bare, bare))
        found.setdefault(_OTHER_NAMES.get(name, name), value)
    return found


def _launch_from(source: str, line: int) -> PastedLaunch:
    """Build a launch from the fields that differ from vLLM's defaults."""
    fields = _fields(_DRAFT.sub("", source))
    model = fields.get("model")
    defaults = _DEFAULTS | {"tokenizer": model, "served_model_name": model}
    given = {name: value for name, value in fields.items() if value != defaults.get(name, value)}
    given["max_model_len"] = given.pop("max_seq_len", None)
    if draft := _DRAFT.search(source):
        found = _fields(draft[1] + ",")
        path = found.get("model") or found.get("draft_model")
        method = found.get("method")
        if path in ("[ngram]", "ngram", "suffix"):
            method = method or path.strip("[]")
            path = None
        same = path == model and method != "draft_model"  # the target's own layers draft
        given["speculative_config"] = {
            "method": method,
            "model": None if same else path,
            K: found.get("num_spec_tokens"),
        }
    launch = PastedLaunch(line, flags=flags.from_mapping(given), logged=True)
    launch.cautions.append(
        f"line {line} gives only some settings, and those as vLLM worked them out; ask for the command. It lacks "
        "the limits on memory and batches, the variables, and the other speculative keys"
    )
    launch.left_out.append(f"the nested configs on line {line}, such as compilation_config: vLLM fills those in itself")
    if "enable_prefix_caching" not in fields:
        launch.cautions.append(f"line {line} is cut short, so its later settings are missing")
    return launch
