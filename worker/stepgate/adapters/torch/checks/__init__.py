"""What the adapter diagnoses by itself, one file to a kind."""
