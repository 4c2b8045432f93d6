"""Augmented training batches. This package imports TensorFlow."""
