"""Choosing the devices and the precision that suit this machine."""

import functools
import os
from pathlib import Path

import tensorflow as tf

from cigt_tf.errors import translate_read_errors


@functools.cache
def join_workers() -> tf.distribute.Strategy:
    """This must come before any TensorFlow operation, and can happen once in a process."""
    with translate_read_errors("TF_CONFIG", "a cluster"):
        return tf.distribute.MultiWorkerMirroredStrategy()


_mirror_gpus = functools.cache(tf.distribute.MirroredStrategy)


def choose_strategy() -> tf.distribute.Strategy:
    """Return the same strategy on every call, unless the caller has entered its own."""
    if tf.distribute.has_strategy():
        return tf.distribute.get_strategy()
    if os.environ.get("TF_CONFIG"):
        return join_workers()
    has_gpus = len(tf.config.list_logical_devices("GPU")) > 1
    return _mirror_gpus() if has_gpus else tf.distribute.get_strategy()


def is_chief() -> bool:
    strategy = choose_strategy()
    return bool(strategy.extended.should_checkpoint) if strategy.cluster_resolver else True


def choose_precision(setting: str) -> str:
    """16 bits only where the hardware multiplies them natively. Elsewhere they are slower."""
    if setting != "auto":
        return setting
    if gpus := tf.config.get_visible_devices("GPU"):
        details = (tf.config.experimental.get_device_details(gpu) for gpu in gpus)
        oldest = min(detail.get("compute_capability", (0, 0)) for detail in details)
        return "bfloat16" if oldest >= (8, 0) else "float16" if oldest >= (7, 0) else "float32"
    cpu_info = Path("/proc/cpuinfo")
    flags = set(cpu_info.read_text().split()) if cpu_info.exists() else set()
    one_dnn = os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0"
    return "bfloat16" if one_dnn and flags & {"avx512_bf16", "amx_bf16"} else "float32"
