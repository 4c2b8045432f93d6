"""cigt compare"""

import dataclasses
import json

import cigt_tf
from cigt_tf.cli.flags import Flags, Invocation
from cigt_tf.cli.formatting import format_kilobytes, format_microseconds, format_percent


def run_command(invocation: Invocation) -> None:
    flags = Flags(invocation, "MODEL MODEL...")
    flags.add_string("dataset", "NAME|PATH", "As for training. By default, the first model's data.")
    flags.add_string("data_dir", "DIR", "Where a named data set's files are.")
    flags.add_string(
        "labels", "FILE", "For a third party's .tflite: its classes, one on each line."
    )
    flags.add_string("pixels", "RANGE", "For a third party's .tflite: 0..255, 0..1 or -1..1.")
    flags.add_boolean("json", "Print one JSON object.")
    values, paths = flags.parse()

    from cigt_tf.console import format_table  # --help does not need it

    result = cigt_tf.compare(paths, values.dataset, values.data_dir, values.labels, values.pixels)
    models = list(zip(result.timings, result.scores, strict=True))
    if values.json:
        items = [dataclasses.asdict(timing) | score.to_json() for timing, score in models]
        differences = list(map(dataclasses.asdict, result.differences))
        print(json.dumps({"models": items, "differences": differences}))
        return
    rows = [
        [
            timing.model,
            format_percent(score.accuracy),
            " to ".join(map(format_percent, score.interval)),
            format_microseconds(timing.mean_us),
            format_kilobytes(timing.size_bytes),
        ]
        for timing, score in models
    ]
    print(f"On the same {result.scores[0].image_count:,} images:")
    print(format_table(["Model", "Accuracy", "95% interval", "Mean latency", "Size"], rows))
    for item in result.differences:
        verdict = "larger than chance" if item.is_significant else "could be chance"
        print(
            f"{item.first} against {item.second}: {100 * item.accuracy:+.2f} points, {verdict} "
            f"(p = {item.p_value:.2g})."
        )
    for timing, score in models:
        for caveat in score.format_caveats():
            print(f"{timing.model}: {caveat}")
