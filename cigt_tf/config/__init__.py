"""The typed settings of a run, and how presets, files and overrides become them."""

from cigt_tf.config.loading import dump_config, list_presets, load_config
from cigt_tf.config.schema import Config

__all__ = ["Config", "dump_config", "list_presets", "load_config"]
