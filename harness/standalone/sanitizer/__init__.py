"""The sanitizer, which runs inside vLLM's processes. It compares each index with its table before the access.

A bad access is noted and left out, so the server goes on. `POST /sanitizer` answers with what was seen since it was
last asked. To use it, write its `files` into a folder on PYTHONPATH, and start vLLM with `--enforce-eager`.
"""

from pathlib import Path

PACKAGE = "crashladder_sanitizer"
ROUTE = "/sanitizer"
LOGGED = "The sanitizer saw: "  # in the log, before a fault as JSON
TRITON = "3.9.0"  # the one whose interpreter it was tested with
ACCESSES, UNTRACED = "Triton accesses", "untraced Triton accesses"  # what the check on kernels counts


def files() -> dict[str, str]:
    """Return the text of each of the sanitizer's files, by its path in a folder on PYTHONPATH.

    Python imports `sitecustomize` as it starts, so each of the server's processes gets the sanitizer.
    """
    modules = {f"{PACKAGE}/{file.name}": file.read_text() for file in sorted(Path(__file__).parent.glob("*.py"))}
    return {"sitecustomize.py": f"from {PACKAGE} import attach\n\nattach.install()\n", **modules}
