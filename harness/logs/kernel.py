"""The name of the GPU kernel that faulted, from the few kinds of log line that give it."""

import re

_NAMED_BY = (
    # A device assert. Triton's kernels are called `unknown` here, and a lambda is called `operator()`.
    re.compile(r":\d+: (.+): block: \[[\d,]+\], thread: \[[\d,]+\] Assertion"),
    # compute-sanitizer. Older releases put the address and the source line first.
    re.compile(r"^=========\s+at (?:0x[0-9a-f]+ in (?:\S+:\d+:)?)?(.+)"),
    # A frame of a CUDA core dump. The innermost comes first, and after an assert it is CUDA's own handler.
    re.compile(r"coredump:\s+#\d+\s+0x[0-9a-f]+\s+(\S+)"),
)
_NAMELESS = re.compile(r"unknown$|operator$|__assert_?fail|__cuda_|\W")
_MANGLED = re.compile(r"_ZZ?N?K?L?(?=\d)")  # a lambda's symbol starts with that of the function around it
_LENGTH = re.compile(r"\d{1,4}")


def kernel_in(text: str) -> str | None:
    """Return the GPU kernel that a log line names, without namespace, template arguments or parameters, or None."""
    match = next(filter(None, (pattern.search(text) for pattern in _NAMED_BY)), None)
    if match is None:
        return None
    declaration = _demangle(match[1]).replace("(anonymous namespace)::", "").replace("<unnamed>::", "")
    # `void vllm::norm<float>(int)` is cut to `void vllm::norm`, and then to `norm`.
    before_arguments = re.split(r"[<(+]| in ", declaration, maxsplit=1)[0]
    name = before_arguments.split(" ")[-1].rpartition("::")[-1]
    return name if name and not _NAMELESS.match(name) else None


def _demangle(symbol: str) -> str:
    """Return the function's name in a mangled C++ symbol: `norm` for `_ZN4vllm4normEv`. Other text is unchanged."""
    prefix = _MANGLED.match(symbol)
    if prefix is None:
        return symbol
    # Each namespace, and then the function, is written as a length and that many characters.
    name = symbol
    position = prefix.end()
    while length := _LENGTH.match(symbol, position):
        position = length.end() + int(length[0])
        name = symbol[length.end() : position]
        if "N" not in prefix[0]:  # it is in no namespace, so its parameters follow
            break
    return name
