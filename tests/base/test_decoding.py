"""Every kind of file that a user gives is read as the same text, or refused with the cause."""

import bz2
import gzip
import io
import json
import lzma
import os
from pathlib import Path

import pytest

import harness
from harness.standalone.replayer.prompts import start_of_file
from harness.traffic.captured_file import read_captured
from harness.traffic.input_files import require_text_file
from tests.support import ROOT

LOG = (ROOT / "tests/logs/real/short-draft-index-error.log").read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_texts_and_replays_in_any_encoding(encoding):
    Path("file").write_bytes('{"prompt": "café"}\r\n'.encode(encoding))
    assert start_of_file("file", 10) == '{"prompt": "café"}\n'
    assert read_captured("file")[1]["body"] == {"prompt": "café"}


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ('{"prompt": "a"}\n{"prompt": "café"}'.encode("cp1252"), "file:2: this is not UTF-8"),
        (b'{"prompt": "\\ud83d"}', "file:1: this has half of a character"),
        (b'{"prompt": "a", "temperature": NaN}', "file:1: JSON has no NaN"),
    ],
)
def test_a_replay_that_cannot_be_sent_is_refused(content, said):
    Path("file").write_bytes(content)
    with pytest.raises(ValueError, match=said):
        read_captured("file")


@pytest.mark.parametrize("read", [read_captured, require_text_file])
def test_a_huge_or_endless_file_is_refused_unread(read):
    Path("huge").touch()
    os.truncate("huge", 2**35)
    for file, said in (("huge", "may be at most"), ("/dev/zero", "must be an ordinary file")):
        with pytest.raises(ValueError, match=said):
            read(file)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        *((pack(LOG.encode()), "not UTF-8 or UTF-16") for pack in (gzip.compress, bz2.compress, lzma.compress)),
        (LOG.encode("utf-16-le"), "not UTF-8 or UTF-16"),
        (json.dumps(LOG.splitlines()).encode(), "JSON array"),
    ],
    ids=range(5),
)
def test_a_log_that_is_not_lines_of_text_is_refused(content, said):
    with pytest.raises(harness.UsageError, match=said):
        harness.explain(io.BytesIO(content))


def test_a_log_that_was_rotated_by_truncation_is_read():
    assert harness.explain(io.BytesIO(b"\0" * 100_000 + LOG.encode())).exception == "IndexError"
