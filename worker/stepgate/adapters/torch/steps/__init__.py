"""Runs, steps and epochs, worked out from events. Nothing here imports PyTorch."""
