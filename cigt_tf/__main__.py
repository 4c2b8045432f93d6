"""`python -m cigt_tf` is the `cigt` command."""

import sys

from cigt_tf.cli import main

sys.exit(main())
