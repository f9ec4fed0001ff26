"""Debugging for sessions of the graph engine."""
