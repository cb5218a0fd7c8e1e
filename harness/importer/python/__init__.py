"""Follows pasted Python code to learn the arguments of its calls. The code is parsed, and never run."""
