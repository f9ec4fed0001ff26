"""What the JAX and Keras adapters share: a step that runs whole, and is shown by a replay."""
