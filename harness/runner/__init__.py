"""Decides which server gets a probe, and journals what happens.

Commands use `runner.py`, and the values that they give it: `options.py`, `budget.py`, `progress.py` and `site.py`.
The other modules are private to this package, and import-linter checks that.
"""
