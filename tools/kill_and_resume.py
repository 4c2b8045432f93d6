"""Kill a run at 20 random moments, resume it each time, and compare it with an unbroken one.

python tools/kill_and_resume.py   # about ten minutes, too long for the test suite
"""

import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from cigt_tf.runs import Run
from cigt_tf.runs.networks import load_network

KILL_COUNT = 20
SETTINGS = ["--epochs=30", "--set=data.validation=0.1", "--set=training.averaging=0.1"]


def start_training(run: Run) -> subprocess.Popen[str]:
    flags = ["--resume"] if (run.path / "run.json").exists() else SETTINGS
    command = [sys.executable, "-m", "cigt_tf", "train", f"--run_dir={run.path}", *flags]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def kill_after_delay(run: Run, rng: random.Random) -> None:
    """Around each of these lines the run is writing files, and a little later it is training."""
    cue = rng.choice(["Network:", "Run directory:", "Epoch", "Epoch"])
    with start_training(run) as process:
        if not any(line.startswith(cue) for line in process.stderr or ()):
            sys.exit(f"The run ended by itself, with status {process.wait()}.")
        try:
            process.wait(rng.uniform(0, 2))
        except subprocess.TimeoutExpired:
            process.kill()


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        runs = broken, _ = Run(Path(scratch, "broken")), Run(Path(scratch, "unbroken"))
        rng = random.Random(0)
        for _ in range(KILL_COUNT):
            kill_after_delay(broken, rng)
        print(f"After {KILL_COUNT} kills, {len(broken.read_history())} epochs are done.")
        for run in runs:
            start_training(run).communicate()
        first, second = (load_network(run).get_weights() for run in runs)
        same_weights = all(map(np.array_equal, first, second, strict=True))
        if not (same_weights and runs[0].read_history() == runs[1].read_history()):
            sys.exit("The runs differ.")
        print("The weights and the history are identical.")


if __name__ == "__main__":
    main()
