"""Time every path as users call it, and print one table.

    python benchmarks/speed.py --torch_python=path/to/python > benchmarks/speed.md
    python benchmarks/speed.py steps shipping    # only these sections

It takes about a quarter of an hour. Run it on an idle machine, and trust ratios, not times.
"""

import argparse
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import speed_inputs
import speed_shipping
import speed_training
from common import describe_machine, format_markdown
from workbench import Row, Workbench

SECTIONS: dict[str, Callable[[Workbench], Iterable[Row]]] = {
    "startup": speed_shipping.time_startup,
    "reading": speed_inputs.time_reading,
    "augmentation": speed_inputs.time_augmentation,
    "baseline": speed_training.time_baseline,
    "steps": speed_training.time_steps,
    "training": speed_training.time_whole_runs,
    "shipping": speed_shipping.time_shipping,
    "latency": speed_shipping.time_latency,
}
HEADER = ["What", "Value", "Against", "Its value", "Ratio", "Peak memory"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    parser.add_argument("--torch_python", help="a Python with PyTorch, for the baseline")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {', '.join(unknown)}")
    print(f"# Speed\n\nWritten by `speed.py` on {describe_machine()}.\n")
    print(format_markdown(HEADER, []))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = f"{scratch}/cache"
        bench = Workbench(Path(scratch), options.torch_python)
        for name in options.sections or SECTIONS:
            print(f"| **{name.capitalize()}** | | | | | |")
            for row in SECTIONS[name](bench):
                print(row, flush=True)


if __name__ == "__main__":
    main()
