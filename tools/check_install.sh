#!/usr/bin/env bash
# Install a wheel into a new environment, then train and export, outside the clone and inside it.
#   tools/check_install.sh dist/cigt_tf-*.whl
set -euo pipefail

clone=$(cd "$(dirname "$0")/.." && pwd)
directory=$(mktemp -d)
trap 'rm -rf "$directory"' EXIT
"$clone/.uv/bin/uv" venv -q --project "$clone" "$directory/env"
"$clone/.uv/bin/uv" pip install -q -p "$directory/env" "$@"

cd "$directory"
env/bin/cigt train --epochs=1
env/bin/python "$clone/export.py"
env/bin/cigt evaluate runs/*/export/model.tflite
env/bin/python "$clone/train.py" --resume --run_dir runs/*
env/bin/python -c "import sys; sys.path.insert(0, sys.argv[1]); from cigt_tf.config import load_config; load_config('mnist')" "$clone"
test -s runs/*/report.html
