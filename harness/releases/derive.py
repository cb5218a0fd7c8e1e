"""Derives a release's facts from its source."""

import ast
import re
from collections.abc import Iterable, Iterator

from harness.releases.facts import Behaviour, Facts, Name, Sort
from harness.releases.source import Source

_ENGINE_FLAGS = r"vllm/engine/arg_utils\.py"
_SERVER_FLAGS = r"vllm/entrypoints/(?:\w+/)*cli_args\.py|vllm/entrypoints/cli/serve\.py|vllm/scripts\.py"
_CONFIGS = r"vllm/config(?:/.*)?\.py"
_ENVS = r"vllm/envs\.py"
_VARIABLE = r"""["'](VLLM_[A-Z\d_]*[A-Z\d])["']"""
_RELEASE_SCRIPTS = r"\.buildkite/.*"
# The code that shows each behaviour, and the files in which to look for it.
_SIGNS = {
    Behaviour.PAIRS_SWITCHES: (r"class EnableDisableAction\b", r"vllm/utils/.*"),
    Behaviour.YARN_IS_UNSCALED: (r'if rope_type not in \([^)]*"yarn"', _CONFIGS),
    Behaviour.DRAFTS_APART: (r"draft in a separate query pass", _CONFIGS),
    Behaviour.FITS_SHORT_DRAFT: (r"def _limit_max_model_len_to_draft\b", _CONFIGS),
    Behaviour.ROPE_REACHES_DRAFT: (r"def _select_draft_hf_overrides\b", _CONFIGS),
}


def facts_in(source: Source) -> Facts:
    """Return the facts of the release with this source."""
    configs = [ast.parse(text) for text in source.matching(_CONFIGS)]
    tables = source.found(r"(?ms)^removed_environment_variables\b.*?^\}", _ENVS)
    refused = set(re.findall(rf"(?m)^    {_VARIABLE}:", "".join(tables)))
    listed: dict[Sort, Iterable[str]] = {
        Sort.VARIABLE: set(source.found(_VARIABLE)) - refused,
        Sort.REFUSED_VARIABLE: refused,
        Sort.SPECULATIVE_KEY: dict(_fields(configs, "SpeculativeConfig")),
        Sort.SPECULATIVE_METHOD: _choices(configs, "SpeculativeMethod"),
        Sort.MODEL_CLASS: source.found(r'(?m)^    "([A-Z]\w+)":\s', r"vllm/model_executor/models/registry\.py"),
        Sort.METRIC: source.found(r'"(vllm:\w+)"'),
        Sort.ROUTE: source.found(r'(?:\.get|\.post|\.api_route|Mount)\(\s*"(/[\w/]+)"', r"vllm/entrypoints/.*"),
        Sort.DEFAULT: _defaults(source),
        Sort.IMAGE: source.found(r'(?:RELEASE_VERSION\}|_family ")-(cu\d+)', _RELEASE_SCRIPTS),
        Sort.NIGHTLY_IMAGE: source.found(r"push-nightly-builds\.sh (cu\d+)", _RELEASE_SCRIPTS),
        Sort.BEHAVIOUR: _behaviours(source),
    }
    names = {(sort, name) for sort, its in listed.items() for name in its}
    return Facts(source.release, frozenset({*names, *_flags(source, configs)}))


def _behaviours(source: Source) -> Iterator[Behaviour]:
    """Yield each behaviour whose sign is in a release's source."""
    yield from (behaviour for behaviour, sign in _SIGNS.items() if source.found(*sign))
    if "vllm/v1/worker/gpu/model_runner.py" in source.files and not source.found("VLLM_USE_V2_MODEL_RUNNER", _ENVS):
        yield Behaviour.ONE_RUNNER


def _defaults(source: Source) -> Iterator[str]:
    """Yield the CUDA version that the release is built for, and the time limits at which it gives up."""
    for version in source.found(r'VLLM_MAIN_CUDA_VERSION: str = "([\d.]+)"', _ENVS):
        yield f"cuda=cu{version.replace('.', '')}"
    for name in ("VLLM_ENGINE_READY_TIMEOUT_S", "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"):
        yield from (f"{name}={seconds}" for seconds in source.found(rf"{name}: int = (\d+)", _ENVS))


def _flags(source: Source, configs: list[ast.Module]) -> Iterator[Name]:
    """Yield the flags of `vllm serve`, with their short forms and whether they are switches."""
    engine = [ast.parse(text) for text in source.matching(_ENGINE_FLAGS)]
    server = [ast.parse(text) for text in source.matching(_SERVER_FLAGS)]
    booleans = {name for name, hint in _fields(configs, r"\w+") if _is_boolean(hint)}
    for tree in engine + server:
        for call in _add_argument_calls(tree):
            yield from _added_by(call, booleans)
    # Each field of these classes becomes a flag.
    for field, hint in _fields(server, r"\w*FrontendArgs"):
        yield Sort.FLAG, field.replace("_", "-")
        if _is_boolean(hint):
            yield Sort.SWITCH, field.replace("_", "-")


def _add_argument_calls(tree: ast.Module) -> Iterator[ast.Call]:
    """Yield each call of a parser's `add_argument` in a module."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(attr="add_argument")):
                yield node


def _added_by(call: ast.Call, booleans: set[str]) -> Iterator[Name]:
    """Yield the long and short flags that one `add_argument` adds. `booleans` has the configs' boolean fields."""
    spellings = [each.value for each in call.args if isinstance(each, ast.Constant) and isinstance(each.value, str)]
    flags = [spelling[2:] for spelling in spellings if spelling.startswith("--")]
    for flag in flags:
        yield Sort.FLAG, flag
        if _is_switch(call, booleans):
            yield Sort.SWITCH, flag
    for spelling in spellings:
        if re.fullmatch(r"-[a-z]+", spelling):
            yield Sort.SHORT_FLAG, f"{spelling[1:]}={flags[0]}"


def _is_switch(call: ast.Call, booleans: set[str]) -> bool:
    """Return True if a call adds a flag with a `--no-` form. Most take their action from a config's field."""
    keywords = " ".join(map(ast.unparse, call.keywords))
    field = re.search(r"kwargs\['(\w+)'\]", keywords)
    return "BooleanOptionalAction" in keywords or bool(field and field[1] in booleans)


def _is_boolean(hint: str) -> bool:
    return bool(re.fullmatch(r"(?:\w+\[)?bool(?: \| None)?\]?", hint))


def _fields(trees: list[ast.Module], classes: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the type of each public field of the classes whose names match a pattern."""
    for node in (node for tree in trees for node in tree.body):
        if isinstance(node, ast.ClassDef) and re.fullmatch(classes, node.name):
            for field in (each for each in node.body if isinstance(each, ast.AnnAssign)):
                if not (name := ast.unparse(field.target)).startswith("_"):
                    yield name, ast.unparse(field.annotation)


def _choices(trees: list[ast.Module], name: str) -> Iterator[str]:
    """Yield the strings of a `Literal` type, with those of the other such types that it names."""
    assignments = (node for tree in trees for node in tree.body if isinstance(node, ast.Assign))
    for node in (each for each in assignments if ast.unparse(each.targets[0]) == name):
        for part in ast.walk(node.value):
            if isinstance(part, ast.Constant):
                yield str(part.value)
            elif isinstance(part, ast.Name):
                yield from _choices(trees, part.id)
