"""Turns a pasted launch into a scenario. Nothing in a paste is ever executed."""
