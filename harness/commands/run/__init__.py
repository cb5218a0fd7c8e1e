"""Finds where a scenario starts to fail.

`plan.py` turns the ladder into a problem for the search, and `bisect.py` sends the probes that the search asks for.
The other modules add to what was found.
"""
