"""What the history has of a PyTorch step, and the states that `rewind` puts back."""
