"""Using a trained model, in any format. TFLite files need no TensorFlow."""

from cigt_tf.inference.predictor import FilePrediction, Predictor, load

__all__ = ["FilePrediction", "Predictor", "load"]
