"""Faults in a loss that any framework can have: their words, and their signs in a static graph."""
