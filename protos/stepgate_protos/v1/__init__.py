"""The `stepgate.v1` contract. `make stubs` generates the Python from the .proto files."""
