"""Layers, losses and metrics, in the styles of tf.layers and tf.keras."""
