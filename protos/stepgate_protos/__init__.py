"""The wire: the .proto files and their stubs, and nothing else."""
