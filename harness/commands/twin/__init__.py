"""`crashladder twin`: a tiny scenario for the CPU that is like one for a GPU, made from the models' configs alone.

`models.py` cuts the configs, `server.py` chooses the settings that stay, and `traffic.py` what is sent. Each adds what
it cannot keep to a list, which names settings and never their values. `command.py` joins them, at one `scale.py`.
"""
