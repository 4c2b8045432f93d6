"""The network, its public layers and its loss. Importing this lets Keras open `model.keras`."""

from cigt_tf.layers.composite import Bottleneck, Cbam, Residual, Unit
from cigt_tf.layers.normalization import BatchNorm
from cigt_tf.layers.pooling import Pool
from cigt_tf.layers.projection import Conv, Dense, Depthwise
from cigt_tf.layers.routing import Router, TrellisBlock
from cigt_tf.model.cascade import Cascade
from cigt_tf.model.information_gain import InformationGainLoss, information_gain
from cigt_tf.model.trellis import Trellis

__all__ = [
    "BatchNorm",
    "Bottleneck",
    "Cascade",
    "Cbam",
    "Conv",
    "Dense",
    "Depthwise",
    "InformationGainLoss",
    "Pool",
    "Residual",
    "Router",
    "Trellis",
    "TrellisBlock",
    "Unit",
    "information_gain",
]
