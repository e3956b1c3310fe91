#!/usr/bin/env bash
# Set up if need be, then download the benchmarks. Arguments go to `python -m benchmark.download`.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/env.sh"

prepare_environment benchmark
exec "$PYTHON" -m benchmark.download "$@"
