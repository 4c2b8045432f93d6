import os
import shutil

import hypothesis
import pytest

from cigt_tf.startup import load_tensorflow

# Tests run in several processes, and their networks are too small to gain from threads.
for name in ("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(name, "1")
load_tensorflow()

import tensorflow as tf  # noqa: E402

import cigt_tf  # noqa: E402
from tests import helpers  # noqa: E402

tf.config.set_visible_devices([], "GPU")
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)

hypothesis.settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A small [1,2,3] trellis, trained on the bundled sample. Do not change it."""
    directory = tmp_path_factory.mktemp("trained")
    config = helpers.write_config(directory, helpers.FASHION)
    return cigt_tf.train(config=config, run_dir=directory / "run")


@pytest.fixture(scope="session")
def exported(trained, tmp_path_factory):
    return cigt_tf.export_run(trained, tmp_path_factory.mktemp("exported"), quantize="int8")


@pytest.fixture
def run_copy(trained, tmp_path):
    return shutil.copytree(trained.path, tmp_path / "run")


@pytest.fixture(scope="session")
def two_devices():
    """One for all tests: a second would reuse its collectives' keys, for other shapes."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
