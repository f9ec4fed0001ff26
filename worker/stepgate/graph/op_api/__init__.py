"""The op library under TensorFlow's names, for `stepgate.tf` and the layers above."""
