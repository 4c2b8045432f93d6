"""The fraction of images that `--reject_unknown` rejects.

    python benchmarks/unknown.py MODEL DIRECTORY...

It prints a row for the model's own test images, for blank and noise frames, and for each directory.
"""

import sys

import numpy as np
from common import format_markdown

import cigt_tf

model = cigt_tf.load(sys.argv[1])
shape, rng = model.preprocessing.shape, np.random.default_rng(0)
colors = np.r_[np.linspace([0] * 3, [255] * 3, 10), rng.integers(0, 256, (40, 3))]
deviations = np.geomspace(5, 200, 50)[:, None, None, None]
arrays = {
    "Its test images": model.load_evaluation_split().read_images(),
    "Blank frames": np.broadcast_to(colors[:, None, None], (50, *shape)),
    "Noise frames": (colors[:, None, None] + deviations * rng.normal(size=(50, *shape))).clip(
        0, 255
    ),
}
rejections = {
    name: list(model.predict(images.astype(np.uint8)).unknown_scores > model.card.unknown_threshold)
    for name, images in arrays.items()
}
for directory in sys.argv[2:]:
    predictions = model.predict_files(directory, reject_unknown=True)
    rejections[directory] = [prediction.label is None for prediction in predictions]
rows = [[name, len(values), f"{np.mean(values):.1%}"] for name, values in rejections.items()]
print(format_markdown(["Images", "Count", "Rejected"], rows))
