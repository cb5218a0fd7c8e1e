"""Reads what a reporter sent to the server: a curl, Python code, or a `vllm bench serve` line."""
