"""Blocks as text for a terminal, or as HTML for a notebook."""
