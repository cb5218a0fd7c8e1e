"""Guesses at what a search will do next. They save time or fill the progress display, and never change an answer."""
