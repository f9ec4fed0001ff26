"""What is wrapped in PyTorch and DeepSpeed. Each wrapper only hands over to the session."""
