"""`crashladder twin`: a tiny scenario for the CPU that is like one for a GPU, made from the models' configs alone.

`models.py` cuts the configs, `server.py` chooses the settings that stay, and `command.py` scales the traffic to match.
Each adds what it cannot keep to a list, which names settings and never their values.
"""
