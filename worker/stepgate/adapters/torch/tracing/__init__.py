"""What `stepgate trace` records of a PyTorch step: its ops, by the capture, and its weights."""
