"""Reads the launch from a script that runs vLLM offline. The script is parsed, and never run."""
