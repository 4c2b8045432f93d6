"""The default preprocessing and augmentation preserve what separates the classes."""

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageDraw, ImageOps

import cigt_tf
from cigt_tf.config import load_config
from cigt_tf.data.batches.probe import find_conflicts
from cigt_tf.data.dataset import Split
from cigt_tf.data.sources import open_source
from tests.helpers import ROOT, load_dataset, make_photo, run_python, save_image

ARROW = np.array([(0, 6), (10, 6), (10, 0), (20, 8), (10, 16), (10, 10), (0, 10)])


def draw_arrow(rng, is_mirrored):
    image = Image.new("L", (32, 32), int(rng.integers(150, 256)))
    ImageDraw.Draw(image).polygon((ARROW + rng.integers(0, 11, 2)).ravel().tolist(), 0)
    return np.asarray(ImageOps.mirror(image) if is_mirrored else image)[..., None]


def find_disabled(images, labels):
    conflicts = find_conflicts(Split.from_arrays(images, labels), load_config("photos").augment)
    return {conflict.augmentation: conflict.classes for conflict in conflicts}


@pytest.mark.parametrize("has_arrows", [False, True])
def test_flips_are_off_if_two_of_many_classes_mirror_each_other(has_arrows):
    sample = open_source("fashion_mnist_sample").splits["train"]
    sample = sample.select(np.isin(sample.labels, [0, 1, 3, 8])).sample_by_class(160)
    images = np.pad(sample.read_images(), [(0, 0), (2, 2), (2, 2), (0, 0)])
    labels, rng = np.unique(sample.labels, return_inverse=True)[1], np.random.default_rng(0)
    if has_arrows:
        images = np.r_[images, [draw_arrow(rng, index % 2) for index in range(80)]]
        labels = np.r_[labels, 4 + np.arange(80) % 2]
    assert find_disabled(images, labels).get("flip") == ((4, 5) if has_arrows else None)


def test_color_jitter_is_off_if_brightness_is_the_class():
    labels, rng = np.arange(200) % 2, np.random.default_rng(0)
    images = rng.normal(120 + 15 * labels.reshape(-1, 1, 1, 1), 15, (200, 32, 32, 1))
    assert list(find_disabled(images.astype(np.uint8), labels)) == ["color"]


def test_an_augmentation_that_the_user_sets_is_not_optional():
    assert load_config("photos", {"augment.flip": True}).augment.optional == ["zoom", "color"]


def test_mirrored_classes_are_learned_with_no_flags(tmp_path, capsys):
    rng = np.random.default_rng(0)
    for index in range(300):
        save_image(
            draw_arrow(rng, index % 2)[..., 0], tmp_path / "data" / "RL"[index % 2] / f"{index}.png"
        )
    run = cigt_tf.train(tmp_path / "data", "photos", epochs=25, run_dir=tmp_path / "run")
    assert "flip is off, as it confuses 'L' with 'R'" in capsys.readouterr().err
    assert run.read_record()["disabled_augmentations"] == ["flip"]
    assert run.metrics()["test_accuracy"] > 0.95


@pytest.fixture(scope="module")
def photo_export(tmp_path_factory):
    """Wide photos with fine texture, whose class is a colored mark at the left or right edge."""
    directory, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for index in range(360):
        texture = rng.integers(0, 128, (36, 80, 1), np.uint8).repeat(4, 0).repeat(4, 1)
        image = Image.fromarray(np.asarray(make_photo(index, (320, 144))) // 2 + texture)
        label, left, top = ("red", "blue")[index % 2], 270 * rng.integers(2), rng.integers(80)
        ImageDraw.Draw(image).rectangle((left, top, left + 50, top + 60), label)
        save_image(
            image,
            directory / "data" / ("train" if index < 240 else "test") / label / f"{index}.jpg",
        )
    run = cigt_tf.train(directory / "data", "photos", epochs=30, run_dir=directory / "run")
    paths = sorted(directory.glob("data/test/*/*"))
    return run.metrics()["test_accuracy"], cigt_tf.export_run(run, layout="flat").folder, paths


def test_a_subject_at_the_edge_is_learned(photo_export):
    assert photo_export[0] > 0.95


@pytest.mark.parametrize("method", ["bilinear", "nearest"])
def test_a_resize_without_antialiasing_gets_the_reported_accuracy(method, photo_export):
    reported, directory, paths = photo_export
    model, photos = cigt_tf.load(directory / "model.tflite"), np.stack(list(map(Image.open, paths)))
    images = tf.cast(tf.image.resize(photos, model.preprocessing.shape[:2], method), tf.uint8)
    labels = np.array(model.class_names)[model.predict(images).probabilities.argmax(1)]
    assert np.mean(labels == [path.parent.name for path in paths]) >= reported - 0.02


def test_mediapipe_gets_the_reported_accuracy(photo_export):
    reported, directory, paths = photo_export
    script = ROOT / "examples" / "mediapipe_classify.py"
    lines = run_python(script, directory / "model_flat.tflite", *paths).stdout.splitlines()
    is_correct = [
        line.split()[0] == path.parent.name for line, path in zip(lines, paths, strict=True)
    ]
    assert np.mean(is_correct) >= reported - 0.02


@pytest.mark.parametrize(
    ("colors", "background"), [(["white"], 0), (["black"], 255), (["white", "black"], 128)]
)
def test_the_background_contrasts_with_transparent_images(colors, background, tmp_path):
    for index in range(8):
        image = Image.new("RGBA", (24, 24))
        ImageDraw.Draw(image).ellipse(
            (index, 2, 12 + index, 9 + index), colors[index % len(colors)]
        )
        save_image(image, tmp_path / "ab"[index // 4] / f"{index}.png")
    data = load_dataset(tmp_path)
    assert data.preprocessing.background == background
    assert np.ptp(data.train.read_images(), (1, 2, 3)).min() >= 127


@pytest.mark.parametrize(
    ("dtype", "low", "high", "outlier"),
    [
        (np.uint16, 0, 4095, 0),
        (np.uint16, 0, 4095, 65535),
        (np.uint16, 7000, 9000, 7000),
        (np.int32, -1000, 3000, 0),
        (np.float32, 0, 1, np.nan),
        (np.float32, 0, 1, 1.2),
        (np.float32, 0, 1, np.inf),
        (np.float32, 0, 1, -9999),
    ],
)
def test_high_depth_images_share_one_scale(dtype, low, high, outlier, tmp_path):
    rng = np.random.default_rng(0)
    expected = rng.integers(0, 256, (8, 16, 16)) // np.array([1, 4] * 4).reshape(-1, 1, 1)
    expected[0, 1] = [0, 255] * 8
    for index, levels in enumerate(expected):
        values = (low + levels / 255 * (high - low)).astype(dtype)
        values[0, : 16 if outlier == -9999 else 1] = outlier if index == 2 else low
        save_image(values, tmp_path / "ab"[index % 2] / f"{index}.tif")
    train = load_dataset(tmp_path).train
    indices = [int(name[-5]) for name in train.names]
    np.testing.assert_allclose(train.read_images()[:, 1:, :, 0], expected[indices, 1:], atol=1)


def test_the_litert_example_reads_images_as_the_product_does(tmp_path):
    for index in range(12):
        gray = np.asarray(make_photo(index).convert("L"))
        white = np.dstack([np.full_like(gray, 255), gray])
        image = white if index % 2 else 3000 + 4 * gray.astype(np.uint16)
        save_image(image, tmp_path / "data" / "ab"[index % 2] / f"{index}.png")
    run = cigt_tf.train(tmp_path / "data", "photos", epochs=20, run_dir=tmp_path / "run")
    path = cigt_tf.export_run(run).folder / "model.tflite"
    exif = Image.Exif()
    exif[0x0112] = 6
    make_photo(0, (700, 500)).save(tmp_path / "large.jpg", exif=exif)
    images = [tmp_path / "data/a/0.png", tmp_path / "data/b/1.png", tmp_path / "large.jpg"]
    for expected in cigt_tf.load(path).predict_files(images):
        printed = run_python(ROOT / "examples" / "litert_classify.py", path, expected.path).stdout
        assert printed == f"{expected.label} {expected.probability:.3f}\n"
