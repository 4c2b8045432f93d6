"""Starting a pretrained network from its best linear head, and deciding whether to fine-tune it.

Cross-validation chooses the head's penalty, and compares that head with fine-tuning from it.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from cigt_tf.console import logger
from cigt_tf.data.batches.features import FeatureCache
from cigt_tf.data.batches.pipeline import StepCounts, build_batches
from cigt_tf.data.dataset import Split, TrainingData
from cigt_tf.data.splits import assign_folds
from cigt_tf.layers.base import WeightRole, list_weights
from cigt_tf.layers.novelty import UnknownScorer
from cigt_tf.layers.weight_sharing import CONSTANT_CONTEXT
from cigt_tf.training.calibration import Calibration
from cigt_tf.training.linear_head import LinearHead, fit_linear_heads
from cigt_tf.training.loop import TrainingLoop, run_train_steps
from cigt_tf.training.novelty import fit_whitening
from cigt_tf.training.train_step import Trainer

_PENALTIES = (1.0, 0.1, 0.01)
_FOLD_COUNT = 3
_MIN_HELD_OUT = 250  # further folds are skipped
_MAX_SELECTION_IMAGES = 3_000
_MAX_HEAD_ROWS = 12_000  # images times views
_MIN_HEAD_IMAGES = 10  # of each class
_BATCH_SIZE = 64


@dataclasses.dataclass(frozen=True)
class Selection:
    """`calibration` is that of the winner, on the held-out images."""

    penalty: float
    is_fine_tuning_better: bool = False
    calibration: Calibration | None = None


def fine_tune(loop: TrainingLoop, create_trainer: Callable[[int], Trainer]) -> None:
    """Run `loop` on cached features, unless the linear head is at least as accurate."""
    tuner = FineTuner(create_trainer, loop.trainer, loop.data)
    selection = None if loop.progress.step else tuner.initialize_head()
    if selection and selection.calibration:
        loop.progress.calibration = dataclasses.asdict(selection.calibration)
    if selection and not selection.is_fine_tuning_better:
        logger.info("Keeping the linear head.")
        if loop.trainer.trains_routers:
            logger.warning("So no router is trained, and units gain nothing. Use --variant=slim.")
        loop.skip_epochs()
    else:
        loop.run_epochs(tuner.features)


class FineTuner:
    """Caches the frozen stages' features on construction.

    Args:
        create_trainer: Returns a trainer of the pretrained network, for a step count.
        trainer: The trainer of the final run.
        data: The training images.
    """

    def __init__(
        self, create_trainer: Callable[[int], Trainer], trainer: Trainer, data: TrainingData
    ) -> None:
        self._create_trainer, self._trainer, self._data = create_trainer, trainer, data
        network = self._network = trainer.network
        frozen = network.frozen_stage_count

        def extract_features(images: tf.Tensor) -> tf.Tensor:
            features = tf.cast(network.normalize(images), trainer.precision)
            for stage in network.stages[:frozen]:
                features = stage.block(features, context=CONSTANT_CONTEXT)
            return features

        shape = data.description.preprocessing.shape
        self.features = FeatureCache(
            _trace(extract_features, shape, tf.float32), data.train, trainer.config
        )
        # Each class's share of the loss, which a head retains on any sample of the images.
        self._class_totals = np.bincount(data.train.labels) * (
            1.0 if trainer.class_weights is None else trainer.class_weights
        )

    def initialize_head(self) -> Selection:
        """Select by cross-validation, and then fit the head with the selected penalty."""
        sample = _sample_head_images(self._data.train, _MAX_HEAD_ROWS // self.features.view_count)
        embed = _trace(self._network.embed_features, self.features.shape, tf.float16)
        embeddings = np.stack(
            [self._apply(embed, sample, view) for view in range(self.features.view_count)]
        )
        if self._network.scorer:
            self._fit_scorer(self._network.scorer, sample.select(slice(_MAX_SELECTION_IMAGES)))
        selection = self._cross_validate(sample.select(slice(_MAX_SELECTION_IMAGES)), embeddings)
        penalties = _PENALTIES[: _PENALTIES.index(selection.penalty) + 1]
        self._assign_head(self._fit_heads(embeddings, sample.labels, penalties)[-1])
        return selection

    def _fit_scorer(self, scorer: UnknownScorer, sample: Split) -> None:
        pool = _trace(
            lambda features: tf.reduce_mean(features, (1, 2)), self.features.shape, tf.float16
        )
        pooled = [self._apply(pool, sample, view) for view in range(self.features.view_count)]
        scorer.whitening.set_weights(fit_whitening(np.stack(pooled), sample.groups))

    def _cross_validate(self, sample: Split, embeddings: np.ndarray) -> Selection:
        folds = assign_folds(sample, _FOLD_COUNT)
        embeddings, masks = embeddings[:, : len(sample)], list[np.ndarray]()
        for fold in np.unique(folds[~sample.leaked]):
            if sum(map(np.sum, masks)) < _MIN_HELD_OUT and (folds != fold).any():
                masks.append((folds == fold) & ~sample.leaked)
        if not masks or set(sample.labels[~sample.leaked]) != set(sample.labels):
            logger.info("Fine-tuning cannot be validated without new images of every class.")
            return Selection(_PENALTIES[1])
        heads = [
            self._fit_heads(embeddings[:, ~held], sample.labels[~held], _PENALTIES)
            for held in masks
        ]
        labels = np.concatenate([sample.labels[held] for held in masks])

        def compute_linear_logits(index: int) -> np.ndarray:
            pairs = zip(heads, masks, strict=True)
            return np.concatenate(
                [fold[index].compute_logits(embeddings[0, held]) for fold, held in pairs]
            )

        def compute_accuracy(logits: np.ndarray) -> float:
            return float(np.isfinite(logits).all() * np.mean(logits.argmax(1) == labels))

        candidates = list(map(compute_linear_logits, range(len(_PENALTIES))))
        best = int(np.argmax(list(map(compute_accuracy, candidates))))
        tuned = np.concatenate(
            list(self._fine_tune_folds(sample, masks, [fold[best] for fold in heads]))
        )
        linear_accuracy, tuned_accuracy = map(compute_accuracy, (candidates[best], tuned))
        logger.info(
            f"On {len(labels):,} held-out images, the linear head scores {linear_accuracy:.1%} "
            f"and fine-tuning {tuned_accuracy:.1%}."
        )
        is_better = tuned_accuracy > linear_accuracy
        calibration = Calibration.fit(tuned if is_better else candidates[best], labels)
        return Selection(_PENALTIES[best], is_better, calibration)

    def _fine_tune_folds(
        self, sample: Split, masks: list[np.ndarray], heads: list[LinearHead]
    ) -> Iterator[np.ndarray]:
        """Yield each fold's logits. The folds have one size, so they share a traced step."""
        network, config = self._network, self._trainer.config
        size = min(int(np.sum(~held)) for held in masks)
        counts = StepCounts.from_config(config, size)
        trainer = self._create_trainer(counts.steps)

        def compute_logits(features: tf.Tensor) -> tf.Tensor:
            return network.forward(features, first_stage=network.frozen_stage_count).logits

        classify = _trace(compute_logits, self.features.shape, tf.float16)
        for held, head in zip(masks, heads, strict=True):
            with _restore_variables(trainer):
                self._assign_head(head)
                train = sample.select(np.flatnonzero(~held)[:size])
                batches = build_batches(
                    train, config, network.description, False, features=self.features
                )
                for _ in run_train_steps(trainer, batches, counts.steps):
                    pass
                trainer.apply_weight_averages()
                logits = self._apply(classify, sample.select(held), view=0)
            yield logits

    def _fit_heads(
        self, embeddings: np.ndarray, labels: np.ndarray, penalties: tuple[float, ...]
    ) -> list[LinearHead]:
        rows, row_labels = (
            embeddings.reshape(-1, embeddings.shape[-1]),
            np.tile(labels, len(embeddings)),
        )
        counts = np.bincount(labels, minlength=len(self._class_totals)).clip(1)
        class_weights = self._class_totals / self._class_totals.sum() * len(labels) / counts
        return list(fit_linear_heads(rows, row_labels, class_weights, penalties))

    def _assign_head(self, head: LinearHead) -> None:
        """Tied units get it through their base."""
        block = self._network.stages[-1].block
        for unit in block.list_sublayers():
            for layer, name, role in list_weights(unit):
                if role is WeightRole.HEAD:
                    getattr(layer, name).assign(getattr(head, name) * (unit is block.pattern))

    def _apply(
        self, function: Callable[[np.ndarray], tf.Tensor], split: Split, view: int
    ) -> np.ndarray:
        chunks = np.split(split.rows, range(_BATCH_SIZE, len(split), _BATCH_SIZE))
        return np.concatenate(
            [function(self.features.read_features(rows, view)) for rows in chunks]
        )


def _sample_head_images(train: Split, count: int) -> Split:
    """Return about `count` images: a random sample for the selection, then more of rare classes."""
    if len(train) <= _MAX_SELECTION_IMAGES:
        return train.sample_by_class(count)
    extra_count = max(count - _MAX_SELECTION_IMAGES, _MIN_HEAD_IMAGES * len(set(train.labels)))
    first, extra = train.sample_randomly(_MAX_SELECTION_IMAGES), train.sample_by_class(extra_count)
    return Split.concatenate([first, extra.select(~np.isin(extra.rows, first.rows))])


def _trace(
    function: Callable[[tf.Tensor], tf.Tensor], shape: tuple[int, ...], dtype: tf.DType
) -> Callable[[tf.Tensor], tf.Tensor]:
    """Trace `function` for batches of `dtype`, which it receives in float32."""
    spec = tf.TensorSpec([None, *shape], dtype)
    traced: Callable[[tf.Tensor], tf.Tensor] = tf.function(
        lambda batch: function(tf.cast(batch, tf.float32)), input_signature=[spec], autograph=False
    )
    return traced


@contextlib.contextmanager
def _restore_variables(trainer: Trainer) -> Iterator[None]:
    initial = [(variable, variable.numpy()) for variable in trainer.list_state_variables()]
    yield
    for variable, value in initial:
        variable.assign(value)
