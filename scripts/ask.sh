#!/usr/bin/env bash
# Set up if need be, then answer questions about files. Arguments go to `infllm-plus ask`.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/env.sh"

prepare_environment pdf,markup
exec "$PYTHON" -m infllm_plus ask "$@"
