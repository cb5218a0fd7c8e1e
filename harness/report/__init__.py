"""Renders results as text, tables, charts and scripts."""
