"""Answers about one run, computed from its frame."""
