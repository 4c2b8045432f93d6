"""What limits a run's result, in sentences."""

from collections.abc import Iterator

from cigt_tf.metrics.scores import Score
from cigt_tf.runs.directory import History

_LARGE_GAP = 0.05
_LOW_TRAINING_ACCURACY = 0.9
_WIDE_INTERVAL = 0.05
_WEAK_RECALL = 0.7  # of the mean recall


def list_limits(score: Score, history: History) -> Iterator[str]:
    if history:
        training = history[-1]["accuracy"]
        held_out = history[-1].get("validation_accuracy", score.accuracy)
        name = "validation" if "validation_accuracy" in history[-1] else "test"
        if training - held_out > _LARGE_GAP:
            yield (
                f"The model overfits: it scores {training:.1%} in training and {held_out:.1%} on "
                f"{name} images. More images or stronger augmentation would help most."
            )
        elif max(training, held_out) < _LOW_TRAINING_ACCURACY:
            yield (
                f"The model underfits: it scores only {training:.1%} in training. More epochs, a "
                "larger network or a larger image size would help most, unless labels are wrong."
            )
    low, high = score.interval
    if high - low > _WIDE_INTERVAL:
        yield (
            f"The test split is small, so the accuracy is known only to within "
            f"{50 * (high - low):.0f} points either way."
        )
    worst = min((row for row in score.per_class() if row["images"]), key=lambda row: row["recall"])
    if worst["recall"] < _WEAK_RECALL * score.mean_recall:
        yield f"The class '{worst['class']}' has a recall of only {worst['recall']:.0%}."
    for router, unit in score.find_starved_units():
        count = score.route_counts[router][unit]
        yield f"Unit {unit} after router {router + 1} is starved: {count} test images reach it."
