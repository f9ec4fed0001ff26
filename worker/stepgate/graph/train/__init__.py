"""Optimizers, checkpoints, summaries, queues and monitored sessions."""
