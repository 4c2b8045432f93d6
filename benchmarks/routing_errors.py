"""Where a trellis's errors come from, and what a second opinion at its last router would mend.

    python train.py --config=fashion_mnist_tiny --set=data.validation=0.1 --run_dir=RUN
    python train.py --config=RUN/config.yaml --variant=slim --run_dir=TWIN
    python benchmarks/routing_errors.py RUN TWIN

It reads the validation split. A run without one is read on its test split, which can explain a
final figure and must not choose a setting.

An image is misrouted if its last unit gets under a fifth of its class. A second opinion also runs
the router's second choice, and mixes the two predictions by the router's probabilities.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from common import format_markdown

import cigt_tf
from cigt_tf.data.dataset import Split
from cigt_tf.model import Trellis
from cigt_tf.model.cost import count_macs
from cigt_tf.runs import Run
from cigt_tf.runs.data import load_run_dataset
from cigt_tf.runs.networks import load_network


def run_last_stage(network: Trellis, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The last router's probabilities [N, units], and each last unit's [N, units, classes]."""
    output, last = network.forward(network.normalize(images)), len(network.stages) - 1
    assert network.stages[last].router, "the last block has one unit"
    units = range(len(network.stages[last].block.units))
    outputs = [network.infer_unit(last, unit, output.features[-2]) for unit in units]
    return np.asarray(output.routing[-1]), np.stack([o["probabilities"] for o in outputs], 1)


def format_error_table(
    split: Split, routes: np.ndarray, wrong: np.ndarray, twin_wrong: np.ndarray
) -> str:
    counts = np.zeros((split.labels.max() + 1, routes.max() + 1))
    np.add.at(counts, (split.labels, routes), 1)
    misrouted = (counts / counts.sum(1, keepdims=True))[split.labels, routes] < 0.2
    rows = [
        [name, group.sum(), wrong[group].sum(), twin_wrong[group].sum()]
        for name, group in (("Rightly routed", ~misrouted), ("Misrouted", misrouted))
    ]
    return format_markdown(["", "Images", "The trellis's errors", "The twin's errors"], rows)


def format_top_2_table(
    network: Trellis,
    split: Split,
    routing: np.ndarray,
    predictions: np.ndarray,
    fractions: Sequence[float],
) -> str:
    images, best = np.arange(len(split))[:, None], np.argsort(-routing, 1)[:, :2]
    weights, predictions = routing[images, best], predictions[images, best]
    one, two = predictions[:, 0].argmax(1), (weights[..., None] * predictions).sum(1).argmax(1)
    confidence_rank = np.argsort(np.argsort(weights[:, 0] - weights[:, 1])) / len(split)
    rows = []
    for fraction in fractions:
        macs = network.count_macs() + fraction * count_macs(network.stages[-1].block)
        accuracy = np.mean(np.where(confidence_rank < fraction, two, one) == split.labels)
        rows.append([f"{fraction:.0%}", f"{macs / 1e6:.3f}M", f"{accuracy:.2%}"])
    return format_markdown(["Second opinions", "Mean MACs", "Accuracy"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("twin", type=Path)
    options = parser.parse_args()
    run = Run.open(options.run)
    network, data = load_network(run), load_run_dataset(run, run.read_config())
    split = data.validation or data.test
    print(f"On the {'validation' if data.validation else 'test'} split.", end="\n\n")
    batches = (run_last_stage(network, images) for images in split.iterate_batches())
    routing, predictions = map(np.concatenate, zip(*batches, strict=True))
    routes = routing.argmax(1)
    wrong = predictions[np.arange(len(split)), routes].argmax(1) != split.labels
    twin_predictions = cigt_tf.load(options.twin).predict(split.read_images()).probabilities
    print(
        format_error_table(split, routes, wrong, twin_predictions.argmax(1) != split.labels),
        end="\n\n",
    )
    print(
        format_top_2_table(
            network, split, routing, predictions, fractions=(0, 0.02, 0.05, 0.1, 0.25, 1)
        )
    )


if __name__ == "__main__":
    main()
