"""cigt evaluate"""

import json
from typing import Any

import cigt_tf
from cigt_tf.cli.flags import Flags, Invocation
from cigt_tf.cli.formatting import format_latency, format_percent


def run_command(invocation: Invocation) -> None:
    flags = Flags(invocation, "MODEL")
    flags.add_string("dataset", "NAME|PATH", "As for training. By default, the model's own data.")
    flags.add_string("data_dir", "DIR", "Where a named data set's files are.")
    flags.add_boolean("json", "Print one JSON object.")
    flags.add_string("csv", "FILE", "Also write a row for each image to a CSV file.")
    values, (path,) = flags.parse()

    from cigt_tf.console import format_table  # --help does not need these
    from cigt_tf.inference.timing import read_timing_images, time_models
    from cigt_tf.metadata.operating_point import compute_mean_cost

    model = cigt_tf.load(path)
    split = model.load_evaluation_split(values.dataset, values.data_dir)
    score, macs, costs = model.score(split), model.card.macs_per_image, dict[str, Any]()
    if values.csv:
        score.write_csv(values.csv)
    loads = [[count / max(sum(counts), 1) for count in counts] for counts in score.route_counts]
    if (point := model.card.cascade) and len(point.tiers) > 1:
        (timing,) = time_models([model.path], images=read_timing_images(split))
        macs = round(compute_mean_cost(point.path_macs, score.exit_fractions))
        costs = {"exit_fractions": score.exit_fractions, "worst_case_macs": point.path_macs[-1]}
        costs |= {"mean_us": timing.mean_us, "worst_case_us": timing.worst_case_us}
    if values.json:
        details = {"macs_per_image": macs, "unit_loads": loads, "per_class": score.per_class()}
        print(json.dumps(score.to_json() | details | costs))
        return
    print(
        f"Accuracy {score.format_headline()}, at {macs:,} MACs each.",
        *score.format_caveats(),
        sep="\n",
    )
    if costs:
        mean, worst_case, exits = format_latency(
            timing.mean_us, timing.worst_case_us, score.exit_fractions
        )
        print(f"Exits by tier: {exits}. Mean latency {mean}.")
        print(f"Worst case: {costs['worst_case_macs']:,} MACs, {worst_case}.")
    for router, fractions in enumerate(loads, 1):
        print(f"Unit loads after router {router}: {', '.join(map(format_percent, fractions))}")
    rows = [
        [
            row["class"],
            f"{row['images']:,}",
            *(format_percent(row[key]) for key in ("precision", "recall", "f1")),
        ]
        for row in score.per_class()
    ]
    print(format_table(["Class", "Images", "Precision", "Recall", "F1"], rows))
