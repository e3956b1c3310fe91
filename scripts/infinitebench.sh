#!/usr/bin/env bash
# Set up if need be, then run and score InfiniteBench. Arguments go to `python -m benchmark.pred`.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/suite.sh"

run_suite infinitebench "--datasets passkey --limit 1" "$@"
