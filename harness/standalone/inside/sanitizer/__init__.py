"""The sanitizer, which compares each index with its table before the access.

A bad access is noted and left out, so the server goes on. `POST /sanitizer` answers with what was seen since it was
last asked. A real CUDA graph runs no Python, so vLLM needs `--enforce-eager`, unless `gpu_paths` imitates its graphs.
"""

ROUTE = "/sanitizer"
LOGGED = "The sanitizer saw: "  # in the log, before a fault as JSON
ACCESSES, UNTRACED = "Triton accesses", "untraced Triton accesses"  # what the check on kernels counts
