"""The kinds of axis. The phases ask an axis about costs, freshness and values, and never which kind it is.

To add a kind, subclass `Axis` in a file of its own, and choose it in `choose.py`.
"""
