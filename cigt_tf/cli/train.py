"""cigt train"""

import cigt_tf
from cigt_tf.cli.flags import Flags, Invocation


def run_command(invocation: Invocation) -> None:
    flags = Flags(invocation)
    flags.add_string(
        "dataset",
        "NAME|PATH",
        "mnist, fashion_mnist, cifar10, another name from tensorflow-datasets, a directory of "
        "images, or a .csv, .tsv or .npz file. By default, the bundled fashion_mnist_sample.",
    )
    flags.add_string(
        "config", "NAME|FILE", "A preset or a YAML file. By default, the preset for the data."
    )
    flags.add_string("variant", "NAME", "cigt (the default), or a baseline: thick, slim or random.")
    flags.add_integer("epochs", "How long to train. Every schedule is rescaled to fit.")
    flags.add_integer("seed", "The seed of the weights, the data order and all other randomness.")
    flags.add_strings(
        "set", "KEY=VALUE", "Change a setting, as in routing.balance=3. May be repeated."
    )
    flags.add_string("data_dir", "DIR", "Where a named data set's files are, or are downloaded to.")
    flags.add_string("run_dir", "DIR", "The run directory. By default, runs/<config>-<time>.")
    flags.add_boolean("resume", "Continue the run in --run_dir.")
    flags.add_string(
        "init_from", "RUN", "Start from an earlier run: grow a slim one, or fine-tune."
    )
    flags.add_string(
        "teacher", "RUN|FILE", "Learn from an earlier run or from a .keras classifier."
    )
    flags.add_string(
        "latency",
        "TIME",
        "Train the most accurate network whose int8 file has at most this mean latency on this "
        "machine, as in 200us. Limits combine.",
    )
    flags.add_string("max_latency", "TIME", "The same for its slowest path.")
    flags.add_string("size", "SIZE", "The same for its size, as in 2MB.")
    flags.add_string("macs", "COUNT", "The same for the MACs of an image, as in 2M.")
    values, _ = flags.parse()

    from cigt_tf.config.loading import parse_overrides  # --help does not need it

    arguments = values.flag_values_dict()
    finished = cigt_tf.train(overrides=parse_overrides(arguments.pop("set")), **arguments)
    if finished is None:
        return
    metrics, (score, _) = finished.metrics(), finished.read_test_score()
    print(f"Test accuracy {score.format_headline()}.", *score.format_caveats(), sep="\n")
    print(f"{metrics['macs_per_image']:,} MACs each. Trained in {metrics['train_seconds']:,.0f} s.")
    if "cascade" in metrics:
        exits = " / ".join(f"{fraction:.1%}" for fraction in score.exit_fractions)
        tiers, macs = metrics["cascade"]["tiers"], metrics["worst_case_macs"]
        print(f"Exits at tiers {tiers}: {exits}. Worst case {macs:,} MACs.")
    print(f"Report: {finished.report}")
    if finished.read_initial_config().variant != "random":
        command = f"{invocation.format_command('export')} {finished.flag}"
        is_int8_limited = values.latency or values.max_latency or values.size
        print(f"Export it with:\n  {command}{' --quantize=int8' if is_int8_limited else ''}")
