"""Process groups, their collectives, and tensors that are spread over ranks."""
