"""The supervisor, which starts, watches and clears away one member of a server on one host.

crashladder imports it for its own host. For any other node, `runtime/cluster/host.py` sends these files to `python3`
there with each call, so nothing is installed. They import only each other and the standard library of Python 3.9.

Start with `member.py`. `remote.py` adds what a member needs when crashladder is on another node.
"""
