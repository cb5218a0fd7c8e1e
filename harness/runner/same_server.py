"""Ends a run whose server has become another one between two boots, since two servers must not share a bracket."""

from harness.base.errors import UntestableError
from harness.journal.state import BootRecord


def require_same_build(first: BootRecord, now: BootRecord) -> None:
    """Raise UntestableError if two boots are known to have different versions or images of vLLM."""
    versions = first.resolved.get("vllm"), now.resolved.get("vllm")
    images = first.handle.get("image"), now.handle.get("image")
    for old, new in (versions, images):
        if old and new and old != new:
            raise UntestableError(f"vLLM has changed since this run began, from {old} to {new}", cure="start a new run")


def require_same_model(first: BootRecord, now: BootRecord) -> None:
    """Raise UntestableError if a server that someone else restarts has come back with another model or length."""
    pairs = {
        "model": (first.model, now.model),
        "max_model_len": (first.resolved.get("max_model_len"), now.resolved.get("max_model_len")),
    }
    for what, (old, new) in pairs.items():
        if old and new and old != new:
            raise UntestableError(f"the server came back as another: its {what} was {old}, and is now {new}")
