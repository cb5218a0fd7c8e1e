"""Lets the engine go on after a Python exception in its step, so that a failure costs no boot.

The error is logged as stock vLLM logs it, and every request fails. If the engine is not then as it was at its start,
it dies after all. Such a server is not vLLM as it is, so what it shows is only a hint.
"""

STEP = "_process_engine_step"  # the method of vLLM's engine that runs one step
RECOVERED = "crashladder made the engine recover, where stock vLLM ends"  # in the log, after the error
