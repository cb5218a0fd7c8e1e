"""Finds what crashladder relies on, and a release of vLLM no longer has."""

import ast
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from harness.releases import facts
from harness.releases.facts import Facts, Sort
from harness.releases.source import Source
from harness.standalone.inside.sanitizer import operators, route

_PACKAGE = Path(__file__).parent.parent
# How a name of each sort stands in our own code and scenarios.
_MENTIONS = {
    Sort.FLAG: r"""(?:--|["'.]|^ +)(?=([a-z][a-z\d]*(?:-[a-z\d]+)*)(?![\w-]))""",
    Sort.VARIABLE: r"\b(VLLM_[A-Z\d_]+)",
    Sort.METRIC: r"\b(vllm:\w+?)(?:_total|_sum|_count)?\b",
    Sort.ROUTE: r"""["'](/[a-z][\w/]*)""",
    Sort.SPECULATIVE_METHOD: r"""(?:method: |["'])(\w+)""",
}
# These tables list names so as to recognise them in any release, and so rely on none.
_MERE_LISTS = ("releases/", "base/listed.py", "base/vocabulary.py", "importer/")

# The words of vLLM's own by which a log is read.
LOG_LINES = (
    "EngineCore encountered a fatal error",
    "EngineCore encountered an issue",
    "EngineCore failed to start",
    "WorkerProc hit an exception",
    "WorkerProc failed to start",
    "Engine core initialization failed",
    "WorkerProc initialization failed",
    "Worker failed with error",
    "died unexpectedly",
    "RPC call to ",
    "shutdown triggered",
    "failed to be inspected",
    "Dumping input data",
    "Dumping scheduler output",
    "non-default args:",
    "Starting vLLM server",
    "Initializing a V1 LLM engine",
    "KV cache size",
    "Setting attention block size to",
    "enabled with max_num_batched_tokens=",
    "num_spec_tokens=",
    "enable_prefix_caching=",
    "Using V2 Model Runner",
    "No available shared memory broadcast block",
    "Avg prompt throughput",
    "Avg generation throughput",
    "KV cache usage",
    "SpecDecoding metrics",
    "Dynamo bytecode transform",
    "Compiling a graph for",
    "User-specified max_model_len",
    "No available memory for the cache blocks",
    "Free memory on device",
    "Failed to infer device type",
    "FlashInfer kernels are disabled",
    "Launching Rust frontend",
    "Dumped stack to",
    "feed timeout",
    "top-p/top-k sampling unavailable",
    "probe_timeout",
)
# The functions and classes by which a traceback is read, and those that an exported test or the recovery calls.
FUNCTIONS = (
    "run_busy_loop",
    "_process_engine_step",
    "_send_error_outputs_to_client",
    "create_engine_config",
    "build_async_engine_client",
    "get_kv_cache_config_from_groups",
    "_initialize_kv_caches",
    "load_model",
    "init_device",
    "setup_server",
    "capture_model",
    "EngineDeadError",
    "EngineGenerateError",
    "RemoteOpenAIServer",
    "url_for",
)
# What a release may lack, since crashladder reads something else in its place.
_ONLY_IN_OLDER = {"Using V2 Model Runner"}
_SANITIZER_SINCE = "0.27.1"  # the first release that it knows


@dataclass(frozen=True)
class Gone:
    """One thing that crashladder relies on, and that a release lacks."""

    sort: str
    name: str
    is_news: bool  # False if it is known to be gone, and is kept for the releases that have it


def gone_in(source: Source, release: Facts) -> Iterator[Gone]:
    """Yield each flag, variable, metric, route, log line or function that crashladder uses and a release lacks.

    Also yield the behaviours and defaults that it has lost. `source` is the source of that `release` of vLLM.
    """
    earlier = [each for each in facts.shipped().values() if Version(each.release) < Version(release.release)]
    if earlier:
        yield from _lost_names(release, earlier)
        yield from _lost_behaviours_and_defaults(release, earlier[-1])
    # Join strings that follow each other, since a long log message is written as several.
    text = re.sub(r'"\s*\n\s*f?"', "", "\n".join(source.matching(r".*\.py")))
    yield from (Gone("log line", each, is_news=each not in _ONLY_IN_OLDER) for each in LOG_LINES if each not in text)
    defined = set(re.findall(r"(?:def|class) (\w+)", text))
    yield from (Gone("function", each, is_news=True) for each in FUNCTIONS if each not in defined)
    is_news = Version(release.release) >= Version(_SANITIZER_SINCE)
    yield from (Gone("hook of the sanitizer", each, is_news) for each in lost_hooks(source))


def lost_hooks(source: Source) -> Iterator[str]:
    """Name each function, argument and attribute that the sanitizer uses, and that this source of vLLM lacks."""
    wanted: dict[tuple[str, str], set[str]] = {place: set() for place in route.RELIED_ON}
    for hook in operators.HOOKS:
        wanted[hook.module, hook.function] = set(inspect.signature(hook.check).parameters) - {"result"}
    for (module, function), arguments in wanted.items():
        found = _arguments_of(function, source.files.get(f"{module.replace('.', '/')}.py", ""))
        if found is None:
            yield f"{module}.{function}"
        else:
            yield from (f"{module}.{function}({name})" for name in sorted(arguments - found))
    for module, attribute in (*operators.ATTRIBUTES, *route.ATTRIBUTES):
        if not source.found(rf"(?m)(?:self\.|^ +){attribute}(?::| =)", rf"{module.replace('.', '/')}\.py"):
            yield f"{module}: {attribute}"


def _arguments_of(function: str, text: str) -> set[str] | None:
    """Return the arguments of a `function` or a `Class.method` in a module's text, or None if it is not there."""
    node: ast.AST | None = ast.parse(text)
    for name in function.split("."):
        node = next((inner for inner in getattr(node, "body", ()) if getattr(inner, "name", None) == name), None)
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return None
    return {argument.arg for argument in (*node.args.args, *node.args.kwonlyargs)}


def _lost_names(release: Facts, earlier: list[Facts]) -> Iterator[Gone]:
    """Yield each flag, variable or other name of vLLM that crashladder mentions, and that `release` has lost.

    `earlier` has the releases before it, oldest first. The loss is news if the last of them still had the name.
    """
    our_code = own_text()
    for sort, pattern in _MENTIONS.items():
        for name in sorted(set(re.findall(pattern, our_code, re.MULTILINE)) - release[sort]):
            # A plain word such as `task` may stand in our code for something else than the flag that it once was.
            is_plain_word = sort == Sort.FLAG and name.isalpha()
            if earlier[-1].has(sort, name):
                yield Gone(sort, name, is_news=True)
            elif not is_plain_word and any(each.has(sort, name) for each in earlier):
                yield Gone(sort, name, is_news=False)


def _lost_behaviours_and_defaults(release: Facts, previous: Facts) -> Iterator[Gone]:
    """Yield each behaviour and default that was found in the `previous` release of vLLM, and not in `release`.

    They are found by searching vLLM's source, so the code may only have been reworded. A changed value is no loss.
    """
    for sort in (Sort.BEHAVIOUR, Sort.DEFAULT):
        before = {name.partition("=")[0] for name in previous[sort]}
        now = {name.partition("=")[0] for name in release[sort]}
        yield from (Gone(sort, name, is_news=True) for name in sorted(before - now))


def own_text() -> str:
    """Return crashladder's code and its shipped scenarios."""
    files = [*_PACKAGE.rglob("*.py"), *_PACKAGE.rglob("*.j2"), *_PACKAGE.parent.glob("scenarios/*.yaml")]
    return "\n".join(file.read_text() for file in files if not any(each in file.as_posix() for each in _MERE_LISTS))
