"""What a directive means: when a worker must stop, and for what."""
