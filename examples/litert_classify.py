"""Classify an image with LiteRT, Pillow and NumPy alone.

python examples/litert_classify.py model.tflite photo.jpg
python examples/litert_classify.py staged/ photo.jpg
"""

import json
import sys
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from PIL import Image, ImageOps


def load_image(path: Path, settings: dict[str, Any]) -> np.ndarray:
    """Return the model's input for the `preprocessing` settings of its card."""
    size = (settings["width"], settings["height"])
    image: Image.Image = Image.open(path)
    image.draft(None, (3 * max(size),) * 2)  # decodes a large JPEG at a fraction of its size
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # more than 8 bits
        levels = np.interp(np.asarray(image), settings.get("levels") or (0, 65535), (0, 255))
        image = Image.fromarray(np.rint(np.nan_to_num(levels)).astype(np.uint8))
    background = Image.new("RGBA", image.size, (settings.get("background", 255),) * 3)
    image = Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")
    resize = {"stretch": Image.Image.resize, "crop": ImageOps.fit, "pad": ImageOps.pad}
    image = resize[settings["resize"]](image, size, Image.Resampling.BILINEAR)  # type: ignore[operator]
    pixels = np.asarray(image if settings["channels"] == 3 else image.convert("L"))
    return pixels.reshape(1, settings["height"], settings["width"], -1)


def run_files(blocks: list[list[Path]], image: np.ndarray) -> np.ndarray:
    """Return the first output of the last block, after following the routes."""
    inputs: dict[str, Any] = {"image": image}
    unit = 0
    for unit_paths in blocks:  # an app would open each file only once
        runner = Interpreter(str(unit_paths[unit])).get_signature_runner()
        outputs = runner(**inputs)
        inputs = {"features": outputs.get("features")}
        unit = outputs["route"][0] if "route" in outputs else 0
    name = "logits" if "logits" in outputs else "probabilities"
    scores = np.asarray(outputs[name][0], float)
    scale, zero_point = runner.get_output_details()[name]["quantization"]
    return (scores - zero_point) * scale if scale else scores  # staged int8 files output int8


def run_staged(directory: Path, card: dict[str, Any], image: np.ndarray) -> np.ndarray:
    """Return the probabilities of a staged network, or of a staged cascade."""

    def run_tier(blocks: list[list[str]]) -> np.ndarray:
        return run_files([[directory / name for name in names] for names in blocks], image)

    if "blocks" in card:
        return run_tier(card["blocks"])
    point, logits = card["cascade"], np.zeros(1)
    for blocks, weights, threshold in zip(
        card["tiers"], point["weights"], [*point["thresholds"], 0], strict=True
    ):
        logits = weights[0] * logits + weights[1] * run_tier(blocks)
        exponentials = np.exp(logits - logits.max())
        if exponentials.max() / exponentials.sum() >= threshold:
            break
    return np.asarray(exponentials / exponentials.sum())


model_path, image_path = map(Path, sys.argv[1:])
if model_path.is_dir():
    card = json.loads((model_path / "manifest.json").read_bytes())
    image = load_image(image_path, card["description"]["preprocessing"])
    probabilities = run_staged(model_path, card, image)
else:
    card = json.loads(zipfile.ZipFile(model_path).read("cigt.json"))
    image = load_image(image_path, card["description"]["preprocessing"])
    probabilities = run_files([[model_path]], image)
print(card["description"]["class_names"][probabilities.argmax()], f"{probabilities.max():.3f}")
