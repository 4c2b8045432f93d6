"""Make the bundled sample: the first 600 training and 100 test images of each class.

python tools/make_sample.py   # needs the whole Fashion-MNIST, as training on it does
"""

from typing import Any

import numpy as np

from cigt_tf.config.schema import DataSettings
from cigt_tf.data.preparation import prepare_dataset
from cigt_tf.data.sources import SAMPLE_FILE, open_source


def main() -> None:
    data = prepare_dataset(open_source("fashion_mnist"), "fashion_mnist", DataSettings())
    arrays: dict[str, Any] = {"class_names": np.array(data.class_names)}
    for name, split, count in (("train", data.train, 600), ("test", data.test, 100)):
        first_indices = [np.flatnonzero(split.labels == label)[:count] for label in range(10)]
        sample = split.select(np.sort(np.concatenate(first_indices)))
        arrays[f"x_{name}"] = sample.read_images()[..., 0]
        arrays[f"y_{name}"] = sample.labels.astype(np.uint8)
    np.savez_compressed(SAMPLE_FILE, **arrays)


if __name__ == "__main__":
    main()
