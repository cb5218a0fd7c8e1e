"""Programs that run elsewhere. Each is one file for the standard library of Python 3.9, and imports nothing of ours."""
