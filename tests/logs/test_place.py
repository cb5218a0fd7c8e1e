"""An error is named by its file as well as its function."""

import io
import json
from pathlib import Path

import harness
from harness.logs.bug import Bug
from harness.records.failure import Failure
from harness.scenario.schema import FailurePattern
from tests.forked import command

LOG = """\
Traceback (most recent call last):
  File "/home/u/vllm/.venv/lib/python3.12/site-packages/vllm/model_executor/models/gpt2.py", line 233, in forward
    position_embeds = self.wpe(position_ids)
  File "/home/u/vllm/.venv/lib/python3.12/site-packages/torch/nn/modules/sparse.py", line 191, in forward
    return F.embedding(
IndexError: index out of range in self
"""


def test_explain_names_the_file_and_the_line():
    Path("server.log").write_text(LOG)
    assert "in forward of models/gpt2.py:233" in command("explain", "server.log").stdout
    found = json.loads(command("explain", "server.log", "--json").stdout)
    assert (found["file"], found["line"]) == ("vllm/model_executor/models/gpt2.py", 233)


def test_an_imported_look_for_tells_one_forward_from_another():
    assert "file: gpt2.py" in harness.import_launch(io.BytesIO(f"vllm serve org/m\n\n{LOG}".encode())).yaml
    Path("server.log").write_text(LOG)
    bug = Bug(Failure(**dict(harness.explain("server.log")), symptom="crash"))
    files = ("gpt2.py", "models/gpt2.py", "t2.py", "llama.py")
    assert [bug.fits(FailurePattern(file=each)) for each in files] == [True, True, False, False]
