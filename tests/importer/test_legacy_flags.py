"""Flags that only the newest releases of vLLM have lost."""

import pytest

from harness.releases import facts
from tests.importer.test_import import imported, server


@pytest.mark.parametrize(("flag", "value"), [("mamba-cache-mode", "all"), ("disable-cascade-attn", "")])
def test_a_flag_that_the_newest_release_lacks_is_kept_with_a_caution(flag, value):
    assert [facts.shipped()[each].has(facts.Sort.FLAG, flag) for each in ("0.34.0", "0.35.0")] == [True, False]
    paste, caution = f"vllm serve org/m --{flag} {value}", f"0.35.0 and later refuse --{flag}"
    assert server(paste)["args"] == {flag: value or True}
    assert any(caution in each for each in imported(paste).cautions)
    pinned = imported(f"docker run vllm/vllm-openai:v0.29.0 org/m --{flag} {value}")
    assert not any(caution in each for each in pinned.cautions)
