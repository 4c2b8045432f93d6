"""The outputs of a network's frozen stages, computed once for a few views of each image."""

import tempfile
import threading
import weakref
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from cigt_tf import files
from cigt_tf.config import Config
from cigt_tf.console import create_progress_bar
from cigt_tf.data.batches.augmentation import augment_batch
from cigt_tf.data.dataset import Split
from cigt_tf.data.images.cache import get_cache_directory

_MAX_VIEWS = 4
_MAX_AUGMENTED_IMAGES = 12_000  # larger data needs no augmentation, and gets fewer views
_BATCH_SIZE = 16


class FeatureCache:
    """Stores features in float16 in a temporary file, so memory does not grow with the data.

    View 0 is the image itself. The others are augmented, by the seed alone.

    Args:
        extract: From raw pixels to features.
        split: The images.
        config: Gives the augmentation, the seed and the number of epochs.
    """

    def __init__(
        self, extract: Callable[[tf.Tensor], tf.Tensor], split: Split, config: Config
    ) -> None:
        affordable_views = 1 + _MAX_AUGMENTED_IMAGES // len(split)
        self.view_count = min(_MAX_VIEWS, affordable_views, config.training.epochs)
        self._positions = {row: position for position, row in enumerate(split.rows.tolist())}
        self._lock, directory = threading.Lock(), get_cache_directory()
        self._stream = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        weakref.finalize(self, self._stream.close)
        rng, settings = (
            np.random.default_rng(config.seed),
            config.augment.model_copy(update={"mixup": 0}),
        )
        with (
            files.translate_write_errors(directory),
            create_progress_bar("Frozen stages", self.view_count * len(split), "image") as bar,
        ):
            for view in range(self.view_count):
                for start in range(0, len(split), _BATCH_SIZE):
                    batch = split.select(slice(start, start + _BATCH_SIZE))
                    aliased = rng.random(len(batch)) < settings.aliasing * bool(view)
                    images = tf.constant(batch.read_images(aliased=aliased))
                    if view:
                        seed = tf.constant(rng.integers(2**31, size=2))
                        images, _ = augment_batch(images, None, settings, 128.0, seed)
                    features = tf.cast(extract(tf.cast(images, tf.float32)), tf.float16).numpy()
                    self._stream.write(features.tobytes())
                    bar.update(len(batch))
            self._stream.flush()
        self.shape = features.shape[1:]

    def read_features(self, rows: np.ndarray, views: np.ndarray | int) -> np.ndarray:
        """`rows` are those of a `Split`. `views` are taken modulo `view_count`."""
        features = np.empty((len(rows), *self.shape), np.float16)
        positions = np.array([self._positions[row] for row in rows.tolist()])
        with self._lock:
            for item, index in zip(
                features, views % self.view_count * len(self._positions) + positions, strict=True
            ):
                self._stream.seek(int(index) * item.nbytes)
                self._stream.readinto(item.data)
        return features
