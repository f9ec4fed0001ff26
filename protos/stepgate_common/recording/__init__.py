"""Recordings: the format that servers and dumping workers write, and consoles read."""
