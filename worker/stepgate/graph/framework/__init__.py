"""The graph's data structure, and how ops are added to it."""
