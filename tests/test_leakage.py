"""Splits, near duplicates, and the guards that keep training images out of a score."""

import dataclasses
import json
import shutil
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance

import cigt_tf
from cigt_tf.data.dataset import Split
from cigt_tf.data.duplicates import group_near_duplicates
from cigt_tf.data.leakage import SeenImages, Signatures
from cigt_tf.data.sources import open_source
from cigt_tf.data.splits import hold_out
from cigt_tf.errors import CigtError
from cigt_tf.training.request import resolve_new_run
from tests.helpers import (
    TINY,
    load_dataset,
    make_photo,
    run_command,
    save_image,
    write_config,
    write_photos,
)


@given(
    st.lists(st.integers(0, 59), min_size=1, max_size=200), st.floats(0.05, 0.5), st.integers(0, 9)
)
def test_the_split_is_stratified_ignores_order_and_keeps_copies_together(contents, fraction, seed):
    def split_values(values):
        pixels = np.array(values, np.uint8).reshape(-1, 1, 1, 1)
        splits = hold_out(Split.from_arrays(pixels, pixels.ravel() % 3), fraction, seed)
        assert sum(map(len, splits)) == len(values)
        return [set(split.read_images().ravel().tolist()) for split in splits]

    train, test = split_values(contents)
    assert not train & test
    assert split_values(contents[::-1]) == [train, test]
    for label in {value % 3 for value in contents}:
        train_count, test_count = (sum(v % 3 == label for v in values) for values in (train, test))
        assert train_count >= 1
        assert abs(test_count - fraction * (train_count + test_count)) <= 1


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 9)), min_size=1, max_size=60))
def test_groups_stay_whole_and_every_class_stays_in_training(rows):
    labels, groups = np.array(rows).T
    split = Split.from_arrays(np.arange(len(rows), dtype=np.uint8).reshape(-1, 1, 1, 1), labels)
    train, test = hold_out(dataclasses.replace(split, groups=groups.astype(np.uint64)), 0.3, 0)
    assert not set(train.groups) & set(test.groups)
    assert set(train.labels) == set(labels)


def take_frame(scene, rng):
    """Return the scene after a small camera motion and a change of exposure."""
    left, top = rng.integers(0, 7, 2).tolist()
    frame = scene.rotate(rng.uniform(-2, 2), Image.Resampling.BILINEAR)
    frame = frame.crop((left, top, left + 90, top + 66))
    return ImageEnhance.Brightness(frame).enhance(rng.uniform(0.93, 1.07))


def find_groups(images, labels):
    return group_near_duplicates(
        *Signatures.from_splits([Split.from_arrays(images, labels)])
    ).groups


@given(st.lists(st.integers(1, 12), min_size=8, max_size=12), st.integers(0, 999))
def test_the_groups_are_the_bursts_in_any_order(burst_sizes, seed):
    rng, scenes = np.random.default_rng(seed), np.repeat(range(len(burst_sizes)), burst_sizes)
    images = np.stack([take_frame(make_photo([seed, scene]), rng) for scene in scenes])
    groups = find_groups(images, 0 * scenes)
    np.testing.assert_array_equal(groups[:, None] == groups, scenes[:, None] == scenes)
    np.testing.assert_array_equal(find_groups(images[::-1], 0 * scenes), groups[::-1])


def test_a_video_that_pans_and_pauses_is_one_group():
    rng, lefts = np.random.default_rng(0), [0] * 15 + list(range(0, 90, 5)) + [90] * 15
    videos = [np.asarray(make_photo(seed, (180, 72))) for seed in range(6)]
    frames = np.stack([video[:, left : left + 90] for video in videos for left in lefts])
    frames = (frames * 0.9 + rng.integers(0, 9, frames.shape)).astype(np.uint8)
    groups = find_groups(frames, np.zeros(len(frames))).reshape(6, -1)
    assert (groups == groups[:, :1]).all()
    assert len(set(groups[:, 0])) == 6


def test_among_similar_images_only_copies_are_grouped():
    """More than 4,000 images, so that the search uses its index."""
    sample = open_source("fashion_mnist_sample").splits["train"]
    images, rng = sample.read_images(), np.random.default_rng(0)
    copies = (images[:200] + rng.normal(0, 3, images[:200].shape)).clip(0, 255).astype(np.uint8)
    groups = find_groups(np.r_[images, copies], np.r_[sample.labels, sample.labels[:200]])
    assert np.mean(groups[:200] == groups[-200:]) > 0.98
    assert len(set(groups)) > 0.98 * len(images)


def test_parts_on_a_belt_split_evenly(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(200):
        image, (top, left) = rng.normal(90, 5, (48, 48)), rng.integers(8, 16, 2)
        image[top : top + 24, left : left + 24] += 100
        image[top + 9 : top + 12, left + 9 : left + 12] -= 60 * (index % 2)
        save_image(image.astype(np.uint8), tmp_path / "ab"[index % 2] / f"{index}.png")
    assert np.bincount(load_dataset(tmp_path).test.labels).tolist() == [20, 20]


def test_a_class_of_one_scene_is_split_with_a_note(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(40):
        save_image(
            take_frame(make_photo(index % 2), rng), tmp_path / "ab"[index % 2] / f"{index}.png"
        )
    (note,) = load_dataset(tmp_path).source.notes
    assert note.startswith("Nearly all images of 'a', 'b' look alike.")


def test_resized_copies_of_similar_images_are_recognized():
    sample = open_source("fashion_mnist_sample").splits["train"].select(slice(1000))
    seen = SeenImages(sample.digests, Signatures.from_splits([sample]))
    images = (Image.fromarray(image[..., 0]).resize((56, 56)) for image in sample.read_images())
    copies = np.stack([image.resize((28, 28), Image.Resampling.BILINEAR) for image in images])
    assert (
        seen.match(Split.from_arrays(copies[..., None], sample.labels), exact=False).mean() > 0.99
    )


def test_no_scene_is_in_two_splits(tmp_path):
    rng = np.random.default_rng(0)
    for scene, frame in np.ndindex(12, 8):
        path = tmp_path / "ab"[scene % 2] / f"{scene}_{frame}.jpg"
        save_image(take_frame(make_photo(scene), rng), path, quality=60 + 4 * frame)
    splits = load_dataset(tmp_path, image_size=48, validation=0.2).source.splits.values()
    scenes = [{name.rpartition("_")[0] for name in split.names} for split in splits]
    assert list(map(len, scenes)) == [8, 2, 2]


def save_copies(source, destination):
    """Resize and re-encode every image."""
    for path in source.glob("*/*.png"):
        copy_path = destination / path.parent.name / f"copy_{path.stem}.jpg"
        save_image(Image.open(path).resize((64, 48)), copy_path, quality=80)
    return destination


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trained on 16 of the 20 images in photos/, which is beside it."""
    directory = tmp_path_factory.mktemp("leakage")
    config = write_config(directory, {**TINY, "dataset": str(directory / "photos")})
    write_photos(directory / "photos", ("cat", "dog"), each=10)
    run = cigt_tf.train(config=config, epochs=1, run_dir=directory / "run")
    cigt_tf.export_run(run)
    return run


@pytest.fixture
def model(run):
    return cigt_tf.load(run.path / "export" / "model.tflite")


def test_evaluation_skips_saved_copies_of_training_images(run, model, tmp_path):
    save_copies(run.path.parent / "photos", tmp_path)
    assert model.evaluate(tmp_path).image_count == 4
    write_photos(tmp_path, ["Dog"], each=3, seed=1)
    assert model.evaluate(tmp_path).confusion.sum(1).tolist() == [2, 5]


def test_evaluation_uses_all_of_new_data_that_has_no_test_split(model, tmp_path):
    write_photos(tmp_path, ["train/cat", "train/dog", "val/cat", "val/dog"], each=2, seed=1)
    assert model.evaluate(tmp_path).image_count == 8
    with pytest.raises(CigtError, match=r"no class 'cats'\. Did you mean 'cat'"):
        model.evaluate(write_photos(tmp_path / "other", ["cats", "dog"], seed=2))


def test_a_lone_file_knows_its_data_as_a_whole_only(run, model, tmp_path, capsys):
    lone_path, photos = shutil.copy(model.path, tmp_path), run.path.parent / "photos"
    card = zipfile.ZipFile(lone_path).read("cigt.json").decode()
    assert not any(f"{digest:x}" in card for digest in load_dataset(photos).train.digests)
    assert cigt_tf.load(lone_path).evaluate(photos).image_count == 4
    assert "cannot tell" not in capsys.readouterr().err
    cigt_tf.load(lone_path).evaluate(save_copies(photos, tmp_path / "copies"))
    assert "cannot tell whether some of these images were in training" in capsys.readouterr().err


@pytest.mark.parametrize("source", ["teacher run", "teacher file", "chain"])
def test_what_an_ancestor_has_seen_stays_out_of_the_test(source, run, tmp_path):
    overrides = {"teacher.path": str(run.path if source == "teacher run" else run.model)}
    if source == "chain":
        other = write_photos(tmp_path / "other", ("cat", "dog"), seed=1)
        middle = cigt_tf.train(other, init_from=run, run_dir=tmp_path / "middle")
        overrides = {"init_from": str(middle.path)}
    copies = save_copies(run.path.parent / "photos", tmp_path / "data")
    write_photos(copies, ("cat", "dog"), seed=2)
    overrides |= {"dataset": str(copies), "data.test": 0.5}
    test = resolve_new_run(None, overrides).data.test
    trained = load_dataset(run.path.parent / "photos").train.names
    forbidden = {f"copy_{name[-7:-4]}.jpg" for name in trained}
    assert 0 < len(test) < 16
    assert not forbidden & {name.rpartition("/")[2] for name in test.names}


def test_a_given_split_is_kept_and_scored_without_its_near_duplicates_too(run, tmp_path, capsys):
    write_photos(tmp_path / "data" / "train", ("cat", "dog"), each=3)
    save_copies(tmp_path / "data" / "train", tmp_path / "data" / "test")
    write_photos(tmp_path / "data" / "test", ("cat", "dog"), each=2, seed=1)
    flags = [f"--config={run.path}/config.yaml", f"--dataset={tmp_path}/data"]
    printed = run_command(capsys, "train", *flags, f"--run_dir={tmp_path}/run")
    assert "on 10 images (95% interval" in printed
    assert "Without the 6 image(s) that have a near duplicate in training" in printed
    result = json.loads(run_command(capsys, "evaluate", tmp_path / "run", "--json"))
    predictions = cigt_tf.load(tmp_path / "run").predict_files(tmp_path.glob("data/test/*/*.png"))
    expected = np.mean([f"/{item.label}/" in item.path for item in predictions])
    assert (result["images"], result["accuracy_without_near_duplicates"]) == (10, expected)
