"""The `cigt` command: flags in, printed results out."""

import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from cigt_tf.cli.flags import Invocation
from cigt_tf.errors import CigtError, Interrupted, suggest_choices

_COMMANDS = {
    "inspect": "show the classes, splits and exclusions that training would read",
    "train": "train a network and write a run directory",
    "export": "write a run as a SavedModel and as TFLite files",
    "evaluate": "score a run or an export on labeled images",
    "compare": "score and time several models on the same images",
    "predict": "classify image files and directories",
    "benchmark": "time models, one image at a time",
    "report": "rebuild a run's report.html",
}
_USAGE = "\n".join(
    [
        "Usage: cigt COMMAND [flags]\n",
        *(f"  {name:<11}{purpose}" for name, purpose in _COMMANDS.items()),
        "\n`cigt COMMAND --help` lists a command's flags. `cigt --version` prints the version.",
    ]
)


def main(arguments: Sequence[str] | None = None, script: str | None = None) -> int:
    """Run a command and return its exit status. A script passes its command as `script`."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    command = script or (arguments.pop(0) if arguments else "--help")
    if command in ("-h", "--help", "help"):
        print(_USAGE)
        return 0
    if command == "--version" or arguments[:1] == ["--version"]:
        from importlib import metadata  # slow to import

        print(f"cigt-tf {metadata.version('cigt-tf')}")
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file name may not be UTF-8
    invocation = Invocation(command, arguments, from_script=bool(script))
    try:
        if command not in _COMMANDS:
            raise CigtError(
                f"There is no command '{command}'. {suggest_choices(command, _COMMANDS)}"
            )
        importlib.import_module(f"cigt_tf.cli.{command}").run_command(invocation)
        sys.stdout.flush()
    except CigtError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except MemoryError:
        print(
            "Error: Out of memory. Lower data.image_size or training.batch_size.", file=sys.stderr
        )
        return 1
    except Interrupted as interruption:
        resume = f"{invocation.format_command('train')} {interruption.resume_flags}"
        print(f"Stopped and saved. Continue with:\n  {resume}", file=sys.stderr)
        return 128 + interruption.signal_number
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # a reader such as `head` has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
