"""Reads saved runs: the result of one, the findings of many, and the trend over them."""
