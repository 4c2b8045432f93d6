"""The same as `cigt train`. See --help."""

import sys

from cigt_tf.cli import main

if __name__ == "__main__":
    sys.exit(main(script="train"))
