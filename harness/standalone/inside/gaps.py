"""Makes Triton's interpreter run what its compiler accepts, so that its own errors are not taken for vLLM's."""

from __future__ import annotations

import ast
import functools
import importlib
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from . import TRITON, bfloat16, block_pointers
from .wrapping import around

# Of CUDA's library. Under the interpreter, each returns None.
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "isnan", "isinf")},
    "fast_expf": np.exp,
    "fast_logf": np.log,
    "fast_log2f": np.log2,
    "erf": lambda values: np.vectorize(math.erf)(values).astype(values.dtype),
    "round": lambda values: np.trunc(values + np.copysign(0.5, values)),  # NumPy's own rounds a half to even
}
_AS_TENSORS = "_loop_values_as_tensors"


@functools.cache  # each part asks for it
def fill(interpreter: Any) -> None:
    """Fill the gaps of the module `triton.runtime.interpreter`, and spare it some work that changes no result."""
    if (version := sys.modules["triton"].__version__) != TRITON:
        raise ImportError(f"it needs Triton {TRITON}, and this is {version}")
    bfloat16.add(interpreter)
    _add_libdevice(interpreter)
    _make_loop_variables_tensors(interpreter)
    _type_comparisons(interpreter)
    _take_first_configuration()
    _patch_language_once(interpreter)
    _mend_launches(interpreter)
    # It computes each sum again in 64 bits, for an assert that the interpreter never makes.
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)


def _add_libdevice(interpreter: Any) -> None:
    """Give the functions of `libdevice` the results of NumPy's."""
    tl, libdevice = interpreter.tl, importlib.import_module("triton.language.extra.libdevice")

    def compute(function: Callable[..., Any], tensor: Any) -> Any:
        data = function(tensor.handle.data)
        dtype = tl.int1 if data.dtype == np.bool_ else tensor.dtype
        kind = tl.block_type(dtype, tensor.type.shape) if tensor.type.is_block() else dtype
        return tl.tensor(interpreter.TensorHandle(data, dtype), kind)

    for name, function in _LIBDEVICE.items():
        setattr(libdevice, name, functools.partial(compute, function))


def _make_loop_variables_tensors(interpreter: Any) -> None:
    """Make the variable of a loop a tensor, as it is in compiled code. Only that of `static_range` is a constant."""

    def as_tensors(values: range) -> Iterator[Any]:
        return map(interpreter.interpreter_semantic.to_tensor, values)

    def visit_for(transformer: ast.NodeTransformer, loop: ast.For) -> ast.AST:
        if isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func) in ("range", "tl.range"):
            loop.iter = ast.Call(ast.Name(_AS_TENSORS, ast.Load()), [loop.iter], [])
        return transformer.generic_visit(loop)

    setattr(interpreter, _AS_TENSORS, as_tensors)  # a kernel sees the interpreter's names
    interpreter.ASTTransformer.visit_For = visit_for


def _type_comparisons(interpreter: Any) -> None:
    """Give a comparison the type `int1`. It keeps that of its operands, and is then no mask once it is broadcast."""
    builder = interpreter.InterpreterBuilder

    @around(builder, *(name for name in vars(builder) if name.startswith(("create_icmp", "create_fcmp"))))
    def _(compare: Any, *arguments: Any) -> Any:
        result = compare(*arguments)
        result.dtype = interpreter.tl.int1
        return result


def _take_first_configuration() -> None:
    """Let a kernel with several configurations run with its first. Choosing one needs a GPU's timer."""

    @around(importlib.import_module("triton.runtime.autotuner").Autotuner, "run")
    def _(run: Any, tuner: Any, *arguments: Any, **keywords: Any) -> Any:
        tuner.configs = tuner.configs[:1]
        return run(tuner, *arguments, **keywords)


def _patch_language_once(interpreter: Any) -> None:
    """Switch Triton's language to the interpreter once for each module, and not at each call of a kernel or a helper.

    A module's own names for its functions, as from `exp = tl.exp`, are switched too.
    """
    switched: set[int] = set()
    add_block_pointers = functools.cache(lambda: block_pointers.add(interpreter.tl))

    @around(interpreter, "_patch_lang")
    def _(patch: Any, kernel: Any) -> Any:
        names = kernel.__globals__
        if id(names) not in switched:
            patch(kernel)
            add_block_pointers()
            switched.add(id(names))
            for name, value in list(names.items()):
                is_alias = isinstance(value, type(kernel)) and value.__module__ != kernel.__module__
                if is_alias and interpreter.tl.core.is_builtin(value) and not kernel.__module__.startswith("triton"):
                    names[name] = functools.partial(value, _semantic=interpreter.interpreter_semantic)
        return interpreter._LangPatchScope()  # an empty one, so nothing is switched back


def _mend_launches(interpreter: Any) -> None:
    """Take what a kernel's grid function gives as compiled code does, and silence NumPy's warnings while it runs."""

    @around(interpreter.GridExecutor, "__call__")
    def _(launch: Any, executor: Any, *arguments: Any, **keywords: Any) -> Any:
        if callable(grid := executor.grid):
            executor.grid = functools.partial(_grid_of, grid, interpreter._implicit_cvt)
        with np.errstate(all="ignore"):  # a kernel may divide by zero in a lane that it masks off
            return launch(executor, *arguments, **keywords)


def _grid_of(grid: Any, convert: Any, arguments: dict[str, Any]) -> tuple[int, ...]:
    """Call a kernel's grid function. It may put a tensor of PyTorch among the arguments, which is then converted."""
    sizes = grid(arguments)
    arguments.update({name: convert(value) for name, value in arguments.items() if hasattr(value, "data_ptr")})
    return tuple(sizes)
