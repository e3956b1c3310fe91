#!/usr/bin/env bash
# Set up if need be, then run the questions benchmark. Arguments go to `python -m benchmark.questions`.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/env.sh"

prepare_environment benchmark
exec "$PYTHON" -m benchmark.questions "$@"
