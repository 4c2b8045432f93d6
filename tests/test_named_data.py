"""Standard files, .npz files and tensorflow-datasets."""

import dataclasses
import gzip
import os
import pickle
import tarfile
import urllib.error

import numpy as np
import pytest

from cigt_tf.config.schema import DataSettings
from cigt_tf.data.dataset import Split
from cigt_tf.data.preparation import prepare_dataset
from cigt_tf.data.sources import SAMPLE_FILE, known, open_source, standard_files
from cigt_tf.errors import CigtError
from cigt_tf.training.request import choose_preset
from tests.helpers import make_patterns

SHAPES = {"mnist": (28, 28, 1), "fashion_mnist": (28, 28, 1), "cifar10": (32, 32, 3)}


@pytest.fixture
def miniatures(monkeypatch, tmp_path):
    """Small substitutes that the product takes for the real sets, and no Debian package."""
    monkeypatch.setattr(standard_files, "DEBIAN_FASHION_MNIST", tmp_path / "no-debian")
    made = {}
    for seed, (name, shape) in enumerate(SHAPES.items()):
        made[name] = {
            "train": make_patterns(50, 10, shape, seed),
            "test": make_patterns(10, 10, shape, 9 + seed),
        }
        sums = {
            split: known.compute_checksum(Split.from_arrays(*xy))
            for split, xy in made[name].items()
        }
        miniature = dataclasses.replace(known.KNOWN_DATASETS[name], checksums=sums)
        monkeypatch.setitem(known.KNOWN_DATASETS, name, miniature)
    return made


def write_idx(directory, splits, pack=lambda content: content, suffix=""):
    directory.mkdir(parents=True, exist_ok=True)
    for prefix, (images, labels) in zip(("train", "t10k"), splits.values(), strict=True):
        for name, values in (("images-idx3", images[..., 0]), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
            content = header + values.astype(np.uint8).tobytes()
            (directory / f"{prefix}-{name}-ubyte{suffix}").write_bytes(pack(content))


def assert_contains(source, splits):
    for name, (images, labels) in splits.items():
        np.testing.assert_array_equal(source.splits[name].read_images(), images)
        np.testing.assert_array_equal(source.splits[name].labels, labels)


def test_the_bundled_sample_is_small_and_balanced():
    sample = open_source("fashion_mnist_sample")
    assert SAMPLE_FILE.stat().st_size < 4_000_000
    assert np.bincount(sample.splits["train"].labels).tolist() == [600] * 10
    assert np.bincount(sample.splits["test"].labels).tolist() == [100] * 10
    assert sample.class_names[sample.splits["train"].labels[0]] == "Ankle boot"


@pytest.mark.parametrize(("pack", "suffix"), [(bytes, ""), (gzip.compress, ".gz"), (bytes, ".gz")])
def test_idx_files_are_distinguished_by_content(miniatures, tmp_path, pack, suffix):
    write_idx(tmp_path / "A" / "raw", miniatures["mnist"], pack, suffix)
    with pytest.raises(CigtError, match="contains mnist, not fashion_mnist"):
        open_source("fashion_mnist", str(tmp_path))
    write_idx(tmp_path / "B" / "raw", miniatures["fashion_mnist"], pack, suffix)
    source = open_source("fashion_mnist", str(tmp_path))
    assert_contains(source, miniatures["fashion_mnist"])
    assert source.class_names[5] == "Sandal"


def test_a_corrupt_or_missing_idx_file_is_named(miniatures, tmp_path):
    write_idx(tmp_path, miniatures["mnist"])
    os.truncate(tmp_path / "t10k-images-idx3-ubyte", 100)
    with pytest.raises(CigtError, match="t10k-images-idx3-ubyte cannot be read"):
        open_source("mnist", str(tmp_path))
    (tmp_path / "train-labels-idx1-ubyte").unlink()
    with pytest.raises(CigtError, match="lacks train-labels"):
        open_source("mnist", str(tmp_path))


@pytest.mark.parametrize("form", ["binary", "python", "archive"])
def test_cifar_files(miniatures, tmp_path, form):
    directory, splits = tmp_path / "data" / "batches", miniatures["cifar10"]
    directory.mkdir(parents=True)
    images, labels = (np.concatenate(parts) for parts in zip(*splits.values(), strict=True))
    planes = images.transpose(0, 3, 1, 2).reshape(6, 10, -1)
    names = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    for name, data, item in zip(names, planes, labels.reshape(6, 10), strict=True):
        if form == "python":
            (directory / name).write_bytes(pickle.dumps({"data": data, "labels": item.tolist()}, 4))
        else:
            np.column_stack([item.astype(np.uint8), data]).tofile(directory / f"{name}.bin")
    if form == "archive":
        with tarfile.open(tmp_path / "cifar-10-binary.tar.gz", "w:gz") as archive:
            archive.add(directory, "cifar-10-batches-bin")
    assert_contains(
        open_source("cifar10", str(tmp_path if form == "archive" else directory)), splits
    )


class DirectoryMaker:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_data_file_runs_code(tmp_path):
    trap = DirectoryMaker(tmp_path / "ran")
    (tmp_path / "data_batch_1").write_bytes(pickle.dumps(trap))
    np.savez(tmp_path / "a.npz", x_train=np.array([trap]), y_train=[0])
    for arguments in (("cifar10", str(tmp_path)), (str(tmp_path / "a.npz"),)):
        with pytest.raises(CigtError, match="cannot be read"):
            open_source(*arguments)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("pixels", "labels", "names"),
    [
        (lambda x: x, lambda y: y, ("0", "1", "2")),
        (lambda x: x[..., 0], lambda y: y[:, None] + 9, ("9", "10", "11")),
        (lambda x: x / 255, lambda y: np.eye(3)[y], ("0", "1", "2")),
        (lambda x: x.astype(float), lambda y: y.astype(float), ("0", "1", "2")),
        (lambda x: x.astype(int), lambda y: np.array(["a", "B", "é"])[y], ("a", "B", "é")),
    ],
)
def test_npz_forms_give_the_same_data(pixels, labels, names, tmp_path):
    images, indices = make_patterns(30)
    test = {"X_test": pixels(images[1:3]), "Y_test": labels(indices[1:3])}  # it lacks a class
    np.savez(tmp_path / "a.npz", x_train=pixels(images), y_train=labels(indices), **test)
    source = open_source(str(tmp_path / "a.npz"))
    assert_contains(source, {"train": (images, indices), "test": (images[1:3], indices[1:3])})
    assert source.class_names == names


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y_train": None}, "no 'y_train'"),
        ({"y_test": np.zeros(5)}, "no 'x_test'"),
        ({"y_train": np.array(["a"] * 30, object)}, "astype.str."),
        ({"y_train": np.zeros(5)}, "for 30 images"),
        ({"y_train": np.zeros(30)}, "has one class"),
        ({"y_train": np.full(30, 0.5)}, "integers or names"),
        ({"y_train": np.ones((30, 3))}, "not one-hot"),
        ({"x_train": np.zeros((30, 64))}, "should be .images, height, width"),
        ({"x_train": np.full((30, 8, 8), -1.0)}, "0-255 or 0-1"),
        ({"x_train": np.full((30, 8, 8), np.nan)}, "0-255 or 0-1"),
        ({"class_names": ["a", "b"]}, "label 2 is outside"),
        ({"y_train": np.arange(30) % 3 - 1}, "-1 could be a class"),
        ({"y_train": np.array(["a", "b", ""] * 10)}, r"y_train\[2\] has no label"),
    ],
)
def test_a_bad_npz_is_explained(change, message, tmp_path):
    arrays = dict(zip(("x_train", "y_train"), make_patterns(30), strict=True)) | change
    np.savez(tmp_path / "a.npz", **{k: v for k, v in arrays.items() if v is not None})
    with pytest.raises(CigtError, match=message):
        prepare_dataset(open_source(str(tmp_path / "a.npz")), "a.npz", DataSettings())


def test_an_npz_keeps_no_image_on_both_sides_and_ignores_letter_case(tmp_path):
    images, labels = make_patterns(30)
    names = np.array(["ant", "bee", "cat"])[labels]
    test = {"x_test": images[:6], "y_test": np.char.upper(names[:6])}
    np.savez(tmp_path / "a.npz", x_train=images, y_train=names, **test)
    data = prepare_dataset(open_source(str(tmp_path / "a.npz")), "a.npz", DataSettings())
    np.testing.assert_array_equal(data.train.read_images(), images[6:])
    np.testing.assert_array_equal(data.test.labels, labels[:6])


def test_an_npz_gets_the_names_and_the_preset_of_its_content(miniatures, tmp_path):
    def open_arrays(images, labels):
        np.savez(tmp_path / "a.npz", x_train=images, y_train=labels)
        return open_source(str(tmp_path / "a.npz"))

    fashion = open_arrays(*miniatures["fashion_mnist"]["train"])
    assert (choose_preset(fashion), fashion.class_names[8]) == ("fashion_mnist", "Bag")
    presets = {(28, 28, 1): "mnist", (32, 32, 3): "cifar10", (96, 96, 3): "photos"}
    for shape, expected in presets.items():
        assert choose_preset(open_arrays(*make_patterns(6, shape=shape))) == expected


@pytest.mark.parametrize("keys", [("{}_images", "{}_labels"), ("X_{}", "y_{}"), ("{}X", "{}Y")])
def test_npz_keys_have_many_spellings(keys, tmp_path):
    splits = {"train": make_patterns(9), "val": make_patterns(6, seed=1)}
    arrays = {
        k.format(name): v for name, xy in splits.items() for k, v in zip(keys, xy, strict=True)
    }
    np.savez(tmp_path / "a.npz", **arrays, ids=[1])
    source = open_source(str(tmp_path / "a.npz"))
    assert_contains(source, {"train": splits["train"], "validation": splits["val"]})
    assert [exclusion.item for exclusion in source.exclusions] == ["ids"]


@pytest.mark.parametrize(
    ("values", "names", "excluded_count"),
    [([-1, 1], ("-1", "1"), 0), ([-1, 0, 1, 2], tuple("012"), 3)],
)
def test_minus_one_is_unlabeled_except_in_a_binary_problem(values, names, excluded_count, tmp_path):
    np.savez(tmp_path / "a.npz", x_train=make_patterns(12)[0], y_train=np.resize(values, 12))
    source = open_source(str(tmp_path / "a.npz"))
    assert (source.class_names, len(source.exclusions)) == (names, excluded_count)
    assert len(source.splits["train"]) == 12 - excluded_count


def test_a_missing_package_is_not_blamed_on_the_network(tmp_path, monkeypatch):
    def import_missing_package(_):
        raise ModuleNotFoundError("Failed importing pydub")

    monkeypatch.setattr("cigt_tf.data.sources.tfds._download_dataset", import_missing_package)
    with pytest.raises(CigtError, match=r"not installed .Failed importing pydub.\. Install it"):
        open_source("svhn_cropped", str(tmp_path))


def test_without_files_or_network_the_remedies_are_named(miniatures, tmp_path, monkeypatch):
    def fail_to_connect(*_, **__):
        raise urllib.error.URLError("no route")

    monkeypatch.setattr("urllib.request.urlopen", fail_to_connect)
    with pytest.raises(CigtError, match=r"(?s)no route.*--data_dir.*dataset-fashion-mnist"):
        open_source("fashion_mnist", str(tmp_path))


@pytest.mark.parametrize("shape", [(8, 8, 3), (None, None, 3)])
def test_any_image_set_of_tensorflow_datasets_works_by_name(shape, tmp_path):
    import tensorflow_datasets as tfds

    images, labels = make_patterns(30, shape=(8, 8, 3))

    class Shades(tfds.core.GeneratorBasedBuilder):
        name = f"shades_{shape[0]}".lower()
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            label = tfds.features.ClassLabel(names=["dark", "gray", "light", "unused"])
            features = {"photo": tfds.features.Image(shape=shape), "shade": label}
            keys = ("photo", "shade")
            features = tfds.features.FeaturesDict(features)
            return tfds.core.DatasetInfo(builder=self, features=features, supervised_keys=keys)

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            return ((n, {"photo": images[n], "shade": labels[n]}) for n in range(30))

    data = prepare_dataset(open_source(Shades.name, str(tmp_path)), Shades.name, DataSettings())
    assert data.class_names == ("dark", "gray", "light")
    assert (len(data.train), len(data.test)) == (24, 6)
    expected = {image.tobytes(): label for image, label in zip(images, labels, strict=True)}
    assert [expected[image.tobytes()] for image in data.train.read_images()] == list(
        data.train.labels
    )
