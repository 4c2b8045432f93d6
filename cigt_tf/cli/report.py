"""cigt report"""

from pathlib import Path

from cigt_tf.cli.flags import Flags, Invocation


def run_command(invocation: Invocation) -> None:
    _, (path,) = Flags(invocation, "RUN").parse()

    from cigt_tf.report import write_report  # --help does not need these
    from cigt_tf.runs import Run

    print(write_report(Run.open(Path(path).expanduser())))
