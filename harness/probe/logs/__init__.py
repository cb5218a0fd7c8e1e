"""Finds the failure in the text of a log."""
