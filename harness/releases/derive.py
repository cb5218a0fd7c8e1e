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
    """Return the facts of a release of vLLM: the flags, variables, metrics and other names that its source has.

    The source is searched as text and parsed, and is never run.
    """
    configs = [ast.parse(text) for text in source.matching(_CONFIGS)]
    # A release may have a table of removed variables, with which it refuses to start. Their names are its keys.
    removed_variable_tables = source.found(r"(?ms)^removed_environment_variables\b.*?^\}", _ENVS)
    refused = set(re.findall(rf"(?m)^    {_VARIABLE}:", "".join(removed_variable_tables)))
    names_by_sort: dict[Sort, Iterable[str]] = {
        Sort.VARIABLE: set(source.found(_VARIABLE)) - refused,
        Sort.REFUSED_VARIABLE: refused,
        Sort.SPECULATIVE_KEY: dict(_fields(configs, "SpeculativeConfig")),  # only the keys are used
        Sort.SPECULATIVE_METHOD: _literal_choices(configs, "SpeculativeMethod"),
        Sort.MODEL_CLASS: source.found(r'(?m)^    "([A-Z]\w+)":\s', r"vllm/model_executor/models/registry\.py"),
        Sort.METRIC: source.found(r'"(vllm:\w+)"'),
        Sort.ROUTE: source.found(r'(?:\.get|\.post|\.api_route|Mount)\(\s*"(/[\w/]+)"', r"vllm/entrypoints/.*"),
        Sort.DEFAULT: _defaults(source),
        # The CUDA variants, such as cu129, for which the release scripts push an image.
        Sort.IMAGE: source.found(r'(?:RELEASE_VERSION\}|_family ")-(cu\d+)', _RELEASE_SCRIPTS),
        Sort.NIGHTLY_IMAGE: source.found(r"push-nightly-builds\.sh (cu\d+)", _RELEASE_SCRIPTS),
        Sort.BEHAVIOUR: _behaviours(source),
    }
    names = {(sort, name) for sort, names_of_sort in names_by_sort.items() for name in names_of_sort}
    return Facts(source.release, frozenset({*names, *_flags(source, configs)}))


def _behaviours(source: Source) -> Iterator[Behaviour]:
    """Yield each behaviour whose sign is in a release's source."""
    yield from (behaviour for behaviour, sign in _SIGNS.items() if source.found(*sign))
    if "vllm/v1/worker/gpu/model_runner.py" in source.files and not source.found("VLLM_USE_V2_MODEL_RUNNER", _ENVS):
        yield Behaviour.ONE_RUNNER


def _defaults(source: Source) -> Iterator[str]:
    """Yield a release's defaults as `name=value`: the CUDA version that it is built for, and two of its time limits."""
    for version in source.found(r'VLLM_MAIN_CUDA_VERSION: str = "([\d.]+)"', _ENVS):
        yield f"cuda=cu{version.replace('.', '')}"
    for name in ("VLLM_ENGINE_READY_TIMEOUT_S", "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"):
        yield from (f"{name}={seconds}" for seconds in source.found(rf"{name}: int = (\d+)", _ENVS))


def _flags(source: Source, configs: list[ast.Module]) -> Iterator[Name]:
    """Yield (sort, name) for each flag of `vllm serve` in a release's source, each short form and each switch.

    A switch is a flag that also has a `--no-` form. `configs` has the parsed modules of vLLM's config classes.
    """
    engine_modules = [ast.parse(text) for text in source.matching(_ENGINE_FLAGS)]
    server_modules = [ast.parse(text) for text in source.matching(_SERVER_FLAGS)]
    boolean_fields = {name for name, hint in _fields(configs, r"\w+") if _is_boolean(hint)}
    for tree in engine_modules + server_modules:
        for call in _add_argument_calls(tree):
            yield from _added_by(call, boolean_fields)
    # Each field of these classes becomes a flag.
    for field, hint in _fields(server_modules, r"\w*FrontendArgs"):
        yield Sort.FLAG, field.replace("_", "-")
        if _is_boolean(hint):
            yield Sort.SWITCH, field.replace("_", "-")


def _add_argument_calls(tree: ast.Module) -> Iterator[ast.Call]:
    """Yield each call of a parser's `add_argument` in a module."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(attr="add_argument")):
                yield node


def _added_by(call: ast.Call, boolean_fields: set[str]) -> Iterator[Name]:
    """Yield (sort, name) for the flags that one `add_argument` call in vLLM's source adds.

    A flag with a `--no-` form is yielded as a switch too, and a short form as `tp=tensor-parallel-size`.
    `boolean_fields` has the names of the boolean fields of vLLM's configs, whose flags are switches.
    """
    spellings = [each.value for each in call.args if isinstance(each, ast.Constant) and isinstance(each.value, str)]
    flags = [spelling[2:] for spelling in spellings if spelling.startswith("--")]
    for flag in flags:
        yield Sort.FLAG, flag
        if _is_switch(call, boolean_fields):
            yield Sort.SWITCH, flag
    for spelling in spellings:
        if re.fullmatch(r"-[a-z]+", spelling):
            yield Sort.SHORT_FLAG, f"{spelling[1:]}={flags[0]}"


def _is_switch(call: ast.Call, boolean_fields: set[str]) -> bool:
    """Return True if an `add_argument` call in vLLM's source adds a flag that also has a `--no-` form.

    The call says so itself, or passes on `kwargs['name']` for one of the `boolean_fields` of vLLM's configs.
    """
    keywords = " ".join(map(ast.unparse, call.keywords))
    field = re.search(r"kwargs\['(\w+)'\]", keywords)
    return "BooleanOptionalAction" in keywords or bool(field and field[1] in boolean_fields)


def _is_boolean(hint: str) -> bool:
    return bool(re.fullmatch(r"(?:\w+\[)?bool(?: \| None)?\]?", hint))


def _fields(trees: list[ast.Module], class_pattern: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the type of each public field of the classes whose names match a pattern."""
    for node in (node for tree in trees for node in tree.body):
        if isinstance(node, ast.ClassDef) and re.fullmatch(class_pattern, node.name):
            for field in (each for each in node.body if isinstance(each, ast.AnnAssign)):
                if not (name := ast.unparse(field.target)).startswith("_"):
                    yield name, ast.unparse(field.annotation)


def _literal_choices(trees: list[ast.Module], name: str) -> Iterator[str]:
    """Yield the strings of the type alias `name = Literal[...]` in these modules, and of the aliases that it names."""
    assignments = (node for tree in trees for node in tree.body if isinstance(node, ast.Assign))
    for node in (each for each in assignments if ast.unparse(each.targets[0]) == name):
        for part in ast.walk(node.value):
            if isinstance(part, ast.Constant):
                yield str(part.value)
            elif isinstance(part, ast.Name):
                yield from _literal_choices(trees, part.id)
