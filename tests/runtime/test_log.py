"""The copy of a server's log in the run folder."""

from pathlib import Path

from harness.base.redact import Redactor
from harness.runtime.log import Log


def test_a_secret_split_between_two_reads_is_masked():
    log = Log(Path("log"), Redactor([("HF_TOKEN", "abc4efgh")]))
    log.follow([b"token abc4", b"efgh here\nand abc4efgh"])
    log.close()
    assert Path("log").read_text() == "token ${HF_TOKEN} here\nand ${HF_TOKEN}\n"
