#!/usr/bin/env bash
# Set up if need be, then run the demo. Arguments go to `infllm-plus demo`.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/env.sh"

prepare_environment pdf,markup
exec "$PYTHON" -m infllm_plus demo "$@"
