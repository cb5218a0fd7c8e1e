"""The commands, which decide what to try next. Each has one module, or one folder that starts at `command.py`.

`shared/` has what several of them use. They reach servers and the journal only through `runner/runner.py`.
"""
