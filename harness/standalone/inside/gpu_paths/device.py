"""Imitates a GPU's streams and its memory."""

from __future__ import annotations

import contextlib
from typing import Any

from ..wrapping import around


class _Finished(contextlib.nullcontext):  # type: ignore[type-arg]
    """A stream or an event. The CPU has always finished its work, so no method does anything."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(self)

    def __getattr__(self, name: str) -> Any:
        return lambda *arguments, **keywords: True


def add_streams(torch: Any) -> None:
    """Give PyTorch streams and events, with which async scheduling copies its results."""
    torch.Event = torch.cuda.Event = torch.cuda.Stream = _Finished
    torch.cuda.stream = torch.cuda.current_stream = torch.accelerator.device_index = _Finished
    torch.accelerator.synchronize = lambda *_: None
    torch.accelerator.empty_cache = lambda: None


def fill_new_memory_with_nan(torch: Any) -> None:
    """From now on, fill each uninitialised tensor of floats with NaN.

    On a GPU it holds whatever was there before, so a read of it fails only now and then. Here it always does.
    """

    def filled(allocate: Any, *arguments: Any, **keywords: Any) -> Any:
        tensor = allocate(*arguments, **keywords)
        if tensor.is_floating_point():
            tensor.detach().fill_(float("nan"))
        return tensor

    around(torch, "empty", "empty_like", "empty_strided")(filled)
    around(torch.Tensor, "new_empty")(filled)
