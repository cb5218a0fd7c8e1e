"""The one door to the public. Every file or output that is meant for posting is rendered from a view that is made here.

A value is posted because it is known to be safe. `views.py` makes the views, and `files.py` renders and writes them.
"""
