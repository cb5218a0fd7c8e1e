"""The embeddings API."""

from harness.standalone.replayer.replay import Data, Piece
from harness.traffic.apis.api import Api


def read_vectors(event: Data) -> list[Piece]:
    """Return the one piece of a reply that has vectors or scores, and so no tokens."""
    usage = event.get("usage")
    return [Piece(is_output=bool(event.get("data")), usage={**usage, "completion_tokens": 0} if usage else None)]


API = Api("embeddings", "/v1/embeddings", "input", takes="ids", read=read_vectors, generates=False)
