"""Saving and loading the networks of a run."""

from pathlib import Path

from cigt_tf import files
from cigt_tf.console import logger
from cigt_tf.errors import CigtError, translate_read_errors
from cigt_tf.model import Cascade, Trellis
from cigt_tf.runs.checkpoints import load_newest_checkpoint
from cigt_tf.runs.directory import Run
from cigt_tf.runs.keras_files import read_model_config


def save_network(network: Trellis | Cascade, run: Run) -> None:
    with files.write_atomically(run.model) as temporary_path:
        network.save(temporary_path)


def load_network(source: Run | Path) -> Trellis:
    """Return the single network of a run or a .keras file, or the last tier of its cascade."""
    network: Trellis = load_cascade(source).networks[-1]
    return network


def load_cascade(source: Run | Path) -> Cascade:
    """A single network becomes a cascade of one tier. An unfinished run gives its checkpoint."""
    if isinstance(source, Path):
        return _load_keras_file(source)
    if source.finished:
        return _load_keras_file(source.model)
    checkpoint = load_newest_checkpoint(source.checkpoints)
    if checkpoint is None:
        raise CigtError(
            f"{source.path} has no weights yet. Continue it with --resume {source.flag}"
        )
    logger.info(f"{source.path} has not finished, so this uses {checkpoint.path.name}.")
    with translate_read_errors(checkpoint.path, "a checkpoint"):
        network = Trellis.from_config(checkpoint.state["network"])
    checkpoint.restore_variables(network.weights)
    return Cascade.from_network(network)


def _load_keras_file(path: Path) -> Cascade:
    """Instantiates our own two models and nothing else, whatever classes the file names."""
    config = read_model_config(path)
    if config is None:
        raise CigtError(f"{path} was not written by cigt-tf.")
    with translate_read_errors(path, "a Keras model"):
        model = Cascade.from_config(config) if "tiers" in config else Trellis.from_config(config)
        model.load_weights(path)
    return model if isinstance(model, Cascade) else Cascade.from_network(model)
