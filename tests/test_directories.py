"""Directory layouts, the cache, and `cigt inspect`."""

import json
import os
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

import cigt_tf
from cigt_tf.data.images import cache
from cigt_tf.errors import CigtError
from tests.helpers import (
    load_dataset,
    make_photo,
    run_command,
    run_python,
    save_image,
    write_class_directories,
    write_photos,
)

CAT_DOG = {"cat": (4, 0, 1), "dog": (4, 0, 1)}
GIVEN_TEST = {"cat": (5, 0, 5), "dog": (5, 0, 5)}


def expand(*patterns):
    return [pattern.format(name) for pattern in patterns for name in ("cat", "dog")]


def count_images(summary):
    return {name: tuple(counts.values()) for name, counts in summary["classes"].items()}


@pytest.mark.parametrize(
    ("directories", "expected", "excluded"),
    [
        (expand("archive/pets/{}"), CAT_DOG, ""),
        (expand("{}/images"), CAT_DOG, ""),
        (expand("training_set/{}", "test_set/{}"), GIVEN_TEST, ""),
        (expand("trainset/{}", "testset/{}"), GIVEN_TEST, ""),
        (expand("Train Data/{}", "TEST/{}"), GIVEN_TEST, ""),
        (expand("pets_train/{}", "pets_test/{}"), GIVEN_TEST, ""),
        (expand("train2017/images/{}", "TestImages/{}"), GIVEN_TEST, ""),
        (expand("seg_train/seg_train/{}", "seg_test/seg_test/{}"), GIVEN_TEST, ""),
        (expand("{}/train", "{}/test"), GIVEN_TEST, ""),
        (expand("{}", "test/{}"), GIVEN_TEST, ""),
        (expand("train/{}", "VALID/{}"), {"cat": (4, 5, 1), "dog": (4, 5, 1)}, ""),
        ([*expand("{}"), "test"], CAT_DOG, "test"),
        ([*expand("{}"), "-1"], CAT_DOG, "-1"),
        ([*expand("{}"), "unlabeled"], CAT_DOG, "unlabeled"),
        ([*expand("train/{}"), "test"], CAT_DOG, "test"),
        ([*expand("train/{}"), "test/unknown"], CAT_DOG, "unknown"),
        ([*expand("train/{}/images"), "test/images"], CAT_DOG, "test"),
        (expand("{}", "copy/{}"), CAT_DOG, "copy"),
        (expand("train/{}", "test/{}", "copy/train/{}"), GIVEN_TEST, "copy"),
        (expand("images/{}", "masks/{}"), CAT_DOG, "masks"),
        (expand("{}/images", "{}/masks"), CAT_DOG, "masks"),
        *(
            (names, dict.fromkeys(names, (4, 0, 1)), "")
            for names in (
                ["test tube", "train"],
                ["invalid", "valid"],
                ["AA", "Aa", "aa"],
                ["mask", "no_mask"],
                ["car", "train"],
            )
        ),
        (["car/images", "train/images"], {"car": (4, 0, 1), "train": (4, 0, 1)}, ""),
    ],
    ids=str,
)
def test_layouts(directories, expected, excluded, tmp_path):
    summary = cigt_tf.inspect(write_photos(tmp_path, directories))
    assert count_images(summary) == expected
    items = [exclusion["item"].removeprefix(str(tmp_path)) for exclusion in summary["exclusions"]]
    assert bool(items) == bool(excluded)
    assert all(excluded in item for item in items)


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (expand("fold_0/{}", "fold_1/{}"), "fold_0, fold_1 .* look like folds"),
        (expand("Fold1/train/{}", "Fold1/test/{}", "Fold2/train/{}", "Fold2/test/{}"), "folds"),
        (["train/old", "train/new", "car"], "could be a split or a class"),
        (expand("{}_train", "{}_test"), "each name a class and a split"),
        (["train", "test"], "no labeled images"),
        (["images", "masks"], "no labeled images"),
        (["cat", "caf\udce9"], "not UTF-8"),
        (["control", "test"], "has one class.*rename it if it is a class"),
    ],
    ids=ascii,
)
def test_an_ambiguous_layout_is_explained(directories, message, tmp_path):
    with pytest.raises(CigtError, match=message):
        cigt_tf.inspect(write_photos(tmp_path, directories))


def test_clutter_changes_nothing_and_is_listed(tmp_path):
    clean = write_class_directories(tmp_path / "clean", ("café", "犬 dog"))
    messy = shutil.copytree(clean, tmp_path / "zip" / "photos")
    image = next(clean.glob("*/*.png"))
    hidden = ("__MACOSX/café/1.png", ".git/1.png", "café/._1.png", "café/Thumbs.db")
    for name in (*hidden, "loose.png", "café/0_mask.png"):
        (messy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(image, messy / name)
    (messy / "docs").mkdir()
    for name in ("README.txt", "café/notes.txt", "docs/how.txt", "café/broken.jpg"):
        (messy / name).write_text("words")
    (messy / "café" / "loop").symlink_to(".")
    (messy / "café").rename(messy / unicodedata.normalize("NFD", "café"))
    data = load_dataset(tmp_path / "zip")
    assert data.compute_fingerprint() == load_dataset(clean).compute_fingerprint()
    assert (data.class_names, data.preprocessing.shape) == (("café", "犬 dog"), (12, 16, 3))
    excluded = {os.path.basename(exclusion.item) for exclusion in data.source.exclusions}
    assert excluded == {"loose.png", "0_mask.png", "notes.txt", "how.txt", "broken.jpg"}


def test_split_directories_match_classes_by_name_and_share_no_file(tmp_path):
    write_class_directories(tmp_path / "Train", ("ant", "bee", "cat"))
    write_class_directories(tmp_path / "VALID", ("ant", "bee"), each=2, seed=1)
    write_class_directories(tmp_path / "test", ("Cat",), each=2, seed=2)
    shutil.copy(tmp_path / "Train" / "cat" / "2.png", tmp_path / "test" / "Cat" / "copy.png")
    data = load_dataset(tmp_path)
    assert data.class_names == ("ant", "bee", "cat")
    assert (len(data.train), len(data.validation)) == (14, 4)
    assert data.test.labels.tolist() == [2, 2, 2]


def test_merged_spellings_and_label_errors_are_reported(tmp_path):
    write_photos(tmp_path, ("1", "1.0", "a", "A", "daisy", "\uff44aisy", "dai\u200bsy"), each=6)
    save_image(Image.open(tmp_path / "a" / "102.png"), tmp_path / "daisy." / "copy.png")
    summary = cigt_tf.inspect(tmp_path)
    assert list(summary["classes"]) == ["1", "A", "a", "daisy", "daisy."]
    notes = "\n".join(summary["notes"])
    assert "'1' and '1.0' are read as one class" in notes
    assert "'daisy.' has only 1" in notes
    assert "1 training image(s) have more than one label" in notes


@pytest.mark.parametrize("contents", [[], ["broken.png"]])
def test_a_class_without_images_is_an_error(contents, tmp_path):
    (write_class_directories(tmp_path) / "eel").mkdir()
    for name in contents:
        (tmp_path / "eel" / name).write_text("words")
    with pytest.raises(CigtError, match="eel"):
        load_dataset(tmp_path)


def test_later_pages_are_reported(tmp_path):
    pages = [make_photo(seed) for seed in range(3)]
    path = write_photos(tmp_path, ("cat", "dog")) / "cat" / "stack.tif"
    pages[0].save(path, save_all=True, append_images=pages[1:])
    (exclusion,) = cigt_tf.inspect(tmp_path)["exclusions"]
    assert exclusion["item"] == f"{path}, pages 2 to 3"


def test_inspect_prints_its_summary_without_tensorflow(tmp_path, capsys):
    write_photos(tmp_path, ("cat", "dog"))
    save_image(Image.open(tmp_path / "cat" / "100.png"), tmp_path / "cat" / "caf\udce9.jpg")
    script = f"""
import sys
from cigt_tf.cli import main
print(main(["inspect", {str(tmp_path)!r}]), "tensorflow" in sys.modules)
"""
    text = run_python("-c", script).stdout
    assert "Near duplicates: 2 images in 1 groups." in text
    assert text.endswith("0 False\n")
    summary = json.loads(run_command(capsys, "inspect", tmp_path, "--json"))
    assert summary["classes"]["dog"] == {"train": 4, "validation": 0, "test": 1}


def test_grayscale_images_get_one_channel(tmp_path):
    for path in write_class_directories(tmp_path).glob("*/*.png"):
        Image.open(path).convert("L").save(path)
    assert load_dataset(tmp_path, image_size=8).train.read_images().shape == (8, 8, 8, 1)


def test_the_cache_decodes_only_what_changed_and_survives_corruption(tmp_path, monkeypatch):
    def record_decoding(path, preprocessing):
        decoded.append(path)
        return decode_image(path, preprocessing)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    root, decoded = write_class_directories(tmp_path / "photos"), []
    original, decode_image = load_dataset(root).compute_fingerprint(), cache.decode_image
    monkeypatch.setattr(cache, "decode_image", record_decoding)
    assert (load_dataset(root).compute_fingerprint(), decoded) == (original, [])

    changed = root / "cat" / "0.png"
    status = changed.stat()
    Image.new("RGB", (16, 12), (1, 2, 3)).save(changed)
    os.utime(changed, ns=(status.st_atime_ns, status.st_mtime_ns))
    data = load_dataset(root)
    assert decoded == [changed]
    assert data.train.pixels[np.array([0])][0, 0, 0].tolist() == [1, 2, 3]

    (stored,) = (tmp_path / "cache").rglob("*.pixels")
    os.truncate(stored, 1000)
    assert load_dataset(root).compute_fingerprint() == data.compute_fingerprint() != original
