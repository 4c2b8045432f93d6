"""Keras layers that support routing. `cigt_tf.model` exports the public ones."""

from cigt_tf.startup import load_tensorflow

load_tensorflow()
