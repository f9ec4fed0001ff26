"""What `stepgate trace` writes and `stepgate compare` reads: sketches, and their files."""
