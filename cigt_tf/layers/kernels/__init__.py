"""Faster equivalents of TensorFlow operations, for training on a CPU."""
