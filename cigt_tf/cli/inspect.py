"""cigt inspect"""

import json

import cigt_tf
from cigt_tf.cli.flags import Flags, Invocation


def run_command(invocation: Invocation) -> None:
    flags = Flags(invocation, "DATA")
    flags.add_string("config", "NAME|FILE", "As for training.")
    flags.add_strings("set", "KEY=VALUE", "As for training, for instance data.test=0.1.")
    flags.add_string("data_dir", "DIR", "Where a named data set's files are.")
    flags.add_boolean("json", "Print one JSON object, with every exclusion and near duplicate.")
    values, (dataset,) = flags.parse()

    from cigt_tf.config.loading import parse_overrides  # --help does not need these
    from cigt_tf.data.summary import format_summary

    overrides = parse_overrides(values.set)
    summary = cigt_tf.inspect(dataset, values.config, overrides=overrides, data_dir=values.data_dir)
    print(json.dumps(summary) if values.json else format_summary(summary))
