"""Classify photos with MediaPipe, which takes the flat layout of a color model.

python examples/mediapipe_classify.py model_flat.tflite photo.jpg...
"""

import sys

import mediapipe as mp
import numpy as np
from mediapipe.tasks.python import BaseOptions, vision
from PIL import Image, ImageOps

model_path, *image_paths = sys.argv[1:]
options = vision.ImageClassifierOptions(BaseOptions(model_asset_path=model_path), max_results=1)
with vision.ImageClassifier.create_from_options(options) as classifier:
    for path in image_paths:
        pixels = np.array(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))
        result = classifier.classify(mp.Image(mp.ImageFormat.SRGB, pixels))
        (category,) = result.classifications[0].categories
        print(category.category_name, f"{category.score:.3f}")
