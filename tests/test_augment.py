import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from cigt_tf.data.batches import augmentation as augment
from cigt_tf.data.batches.pipeline import build_batches
from cigt_tf.data.dataset import Split
from cigt_tf.metadata.description import Description, Preprocessing
from tests.helpers import TINY, make_config, make_patterns

seeds = st.integers(0, 2**31 - 1).map(lambda seed: tf.constant([seed, 0]))
IMAGE = np.arange(1, 181, dtype=np.float32).reshape(6, 10, 3)


def repeat_image(count):
    return tf.constant(np.stack([IMAGE] * count))


def test_every_shift_and_mirror_occurs_and_nothing_else():
    padded = np.pad(IMAGE, [(1, 1), (1, 1), (0, 0)])
    crops = [padded[top : top + 6, left : left + 10] for top in range(3) for left in range(3)]
    actual = augment.shift_and_flip(repeat_image(400), 1, True, tf.constant([0, 0])).numpy()
    assert {x.tobytes() for x in actual} == {y.tobytes() for x in crops for y in (x, x[:, ::-1])}


@given(seeds)
def test_cutout_paints_one_box_in_each_image(seed):
    painted = augment.apply_cutout(repeat_image(8), 0.5, -1.0, seed).numpy() == -1
    for box in painted:
        rows, columns = box.any((1, 2)), box.any((0, 2))
        assert 1 <= rows.sum() <= 3
        assert 2 <= columns.sum() <= 5
        assert (box == np.outer(rows, columns)[..., None]).all()
    assert len(np.unique(painted, axis=0)) > 1


@given(seeds)
def test_mixup_blends_labels_as_it_blends_images(seed):
    levels = np.float32([0, 50, 120, 255])
    images, labels = augment.apply_mixup(
        tf.ones((4, 2, 2, 1)) * levels[:, None, None, None], tf.eye(4), 1, seed
    )
    np.testing.assert_allclose(images[:, 0, 0, 0], labels.numpy() @ levels, atol=1e-3)
    assert (np.diagonal(labels) >= 0.5).all()
    assert len(set(np.diagonal(labels))) == 4


@given(seeds)
def test_zoom_stays_inside_the_image(seed):
    zoomed = augment.apply_zoom(repeat_image(8), 0.7, seed).numpy()
    assert zoomed.min() >= 1
    assert (np.diff(zoomed, axis=1) > 0).all()
    assert (np.diff(zoomed, axis=1) < 30.01).all()  # the original rises by 30 a row


@given(seeds)
def test_color_jitter_keeps_gray_gray(seed):
    gray = augment.jitter_color(tf.fill((8, 4, 4, 3), 100.0), 0.3, seed).numpy().reshape(8, -1)
    assert np.ptp(gray, 1).max() < 1e-3
    assert 70 <= gray.min() < gray.max() <= 130


def list_batches(first_step=0, split_batch=False, count=50, channels=3, **settings):
    images, labels = make_patterns(count, shape=(8, 8, channels))
    config = make_config(**{**TINY, **settings})
    description = Description(("a", "b", "c"), Preprocessing(8, 8, channels), 120.0, 60.0)
    split = Split.from_arrays(images, labels)
    return list(build_batches(split, config, description, split_batch, first_step))


def test_a_batch_depends_on_the_seed_and_the_step_alone():
    everything = {"shift": 1, "zoom": 0.3, "color": 0.2, "cutout": 0.3, "mixup": 0.5}
    whole = [batch["images"] for batch in list_batches(augment=everything)]
    np.testing.assert_array_equal(
        [b["images"] for b in list_batches(4, augment=everything)], whole[4:]
    )
    assert not np.array_equal(list_batches(augment=everything, seed=1)[0]["images"], whole[0])


def test_an_epoch_draws_no_image_twice_and_the_next_is_reshuffled():
    drawn = [
        image.numpy().tobytes() for batch in list_batches(augment={}) for image in batch["images"]
    ]
    assert len(drawn) == 3 * 48
    assert len(set(drawn[:48])) == 48
    assert drawn[:48] != drawn[48:96]


@pytest.mark.parametrize(("count", "half"), [(50, 8), (6, 3)])
def test_half_of_a_split_batch_gets_rand_augment(count, half):
    baseline, split = (list_batches(0, each, count, augment={})[0] for each in (False, True))
    np.testing.assert_array_equal(split["images"], baseline["images"][half:])
    np.testing.assert_array_equal(split["router_labels"], baseline["labels"][:half])
    assert split["router_images"].shape == (half, 8, 8, 3)
    assert np.any(split["router_images"] != baseline["images"][:half])


@pytest.mark.parametrize("channels", [1, 3])
def test_rand_augment_depends_on_the_seed_and_the_step_alone(channels):
    def read_router_images(first_step, seed):
        all_batches = list_batches(first_step, True, channels=channels, seed=seed)
        return np.array([batch["router_images"] for batch in all_batches])

    expected = read_router_images(0, seed=0)
    assert expected.shape[-1] == channels
    np.testing.assert_array_equal(read_router_images(4, seed=0), expected[4:])


def test_aliasing_selects_that_fraction_of_the_second_view():
    pixels = np.tile(np.uint8([0, 255]), 400).reshape(-1, 1, 1, 1)
    split = Split.from_arrays(pixels, np.zeros(800)).select(slice(None, None, 2))
    config = make_config(**{**TINY, "augment": {"aliasing": 0.25}})
    description = Description(("a", "b"), Preprocessing(1, 1, 1), 0.0, 1.0)
    actual = build_batches(dataclasses.replace(split, alias_offset=1), config, description, False)
    assert np.mean([batch["images"] for batch in actual]) / 255 == pytest.approx(0.25, abs=0.04)
