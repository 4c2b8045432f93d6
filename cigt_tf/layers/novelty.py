"""Scoring how far an image is from the training images."""

from typing import override

import tensorflow as tf

from cigt_tf.layers.base import BaseLayer, Shape
from cigt_tf.layers.projection import Dense
from cigt_tf.layers.weight_sharing import DEFAULT_CONTEXT, CallContext


class UnknownScorer(BaseLayer):
    """The squared Mahalanobis distance of pooled features. Its weights are fitted, not trained.

    Input shape:
        [N, height, width, channels]

    Output shape:
        [N]
    """

    @override
    def list_sublayers(self) -> list[BaseLayer]:
        return [self.whitening]

    @override
    def build(self, input_shape: Shape) -> None:
        self.whitening = Dense(input_shape[-1], relu=False, name="whitening")
        self.whitening.build((None, input_shape[-1]))
        self.trainable = False

    @override
    def call(self, features: tf.Tensor, context: CallContext = DEFAULT_CONTEXT) -> tf.Tensor:
        whitened = self.whitening(tf.reduce_mean(features, (1, 2)), context=context)
        return tf.reduce_sum(whitened * whitened, 1)
