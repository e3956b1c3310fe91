#!/usr/bin/env bash
# Set up if need be, then run the benchmark of whole-text questions. Arguments go to `python -m benchmark.whole`.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/env.sh"

prepare_environment benchmark
exec "$PYTHON" -m benchmark.whole "$@"
