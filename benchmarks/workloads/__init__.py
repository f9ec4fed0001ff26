"""Training steps to time. `build(size, variant, address)` returns one step as a function."""
