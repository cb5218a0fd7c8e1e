"""An error inside a stream, on a server that goes on serving."""

import io

import pytest

import harness

LOG = """\
(APIServer pid=1) ERROR 01-02 03:04:05 [serving.py:498] Error in completion stream generator.
(APIServer pid=1) ERROR 01-02 03:04:05 [serving.py:498] Traceback (most recent call last):
(APIServer pid=1) ERROR 01-02 03:04:05 [serving.py:498]   File "/lib/vllm/v1/engine/input.py", line 5, in check
(APIServer pid=1) ERROR 01-02 03:04:05 [serving.py:498]     raise error
(APIServer pid=1) ERROR 01-02 03:04:05 [serving.py:498] {}
(APIServer pid=1) INFO:     127.0.0.1:46114 - "POST /v1/completions HTTP/1.1" 200 OK
"""


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ("KeyError: 111", "python-exception"),
        ("vllm.exceptions.VLLMValidationError: Token id 1000000 is out of vocabulary", "none"),
    ],
)
def test_it_is_a_failure_unless_the_request_was_rejected(error, kind):
    assert harness.explain(io.BytesIO(LOG.format(error).encode())).kind == kind
