"""A step op by op: the tape that can run it again, and the trace that observes it."""
