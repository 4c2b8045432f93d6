"""Loading TensorFlow with the right settings and without its start-up logs."""

import contextlib
import os
import platform
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def suppress_native_logs() -> Iterator[None]:
    """Silence standard error for C++ code, which ignores `sys.stderr` and some log levels."""
    sys.stderr.flush()
    original = os.dup(2)
    try:
        with open(os.devnull, "w") as devnull:
            os.dup2(devnull.fileno(), 2)
        yield
    finally:
        sys.stderr.flush()
        os.dup2(original, 2)
        os.close(original)


def load_tensorflow(small_batches: bool = False) -> None:
    """Call this before importing a module that imports TensorFlow.

    Args:
        small_batches: The work is many short operations. On two cores it is then a tenth to a
            quarter faster to run two of them concurrently than to split each in two.
    """
    if "tensorflow" in sys.modules:
        return
    os.environ["KERAS_BACKEND"] = "tensorflow"
    if platform.machine().lower() in ("x86_64", "amd64"):
        # TensorFlow leaves oneDNN off on processors without AVX-512, which gain from it too.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    quiet = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "3"
    with suppress_native_logs() if quiet else contextlib.nullcontext():
        import tensorflow as tf

        tf.config.list_physical_devices()  # the search for GPUs logs too
    if quiet:
        tf.get_logger().setLevel("ERROR")
    if small_batches and os.cpu_count() == 2 and "TF_NUM_INTRAOP_THREADS" not in os.environ:
        tf.config.threading.set_intra_op_parallelism_threads(1)


def get_versions() -> dict[str, str]:
    """Return the versions of this package and its runtime. TensorFlow must be loaded."""
    from importlib import metadata

    libraries = {name: sys.modules[name].__version__ for name in ("tensorflow", "keras")}
    return {
        "cigt_tf": metadata.version("cigt-tf"),
        "python": platform.python_version(),
        **libraries,
    }
