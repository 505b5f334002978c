"""Showing results: in the terminal, and as a web page."""
