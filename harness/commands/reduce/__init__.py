"""Makes a failing case smaller.

`reducer.py` holds the best case so far and tests each step. The passes propose the steps: `model.py`, `limits.py`,
`traffic.py`, `replay.py` and `settings.py`. `command.py` is the command, which runs them all.
"""
