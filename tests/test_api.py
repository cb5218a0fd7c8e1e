"""The names that `harness` exports."""

import harness
from tests.support import ROOT


def test_the_public_api_is_what_the_docs_list():
    docs = (ROOT / "docs" / "api.md").read_text()
    assert all(getattr(harness, name) and f"`{name}" in docs for name in harness.__all__)
