#!/usr/bin/env bash
# Set up if need be, then run every check. Arguments go to pytest.
# INFLLM_PLUS_TRANSFORMERS=5.17.0 (or latest) tests that release, in an environment of its own.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/env.sh"

# pip would spend over a minute compiling all 22,000 files. Python compiles those that are imported, and must keep them.
export PIP_COMPILE=0
unset PYTHONDONTWRITEBYTECODE

# In two steps: a dependency of lm-eval asks for chardet 6, though it works with the 7 that `dev` then installs.
prepare_environment benchmark,lm-eval
prepare_environment dev
cd "$ROOT"

failed=""
check() {
    echo "== $1"
    "$PYTHON" "${@:2}" || failed="$failed, $1"
}

check "lint" -m ruff check .
check "format" -m ruff format --check .
check "imports" -c 'from importlinter.cli import lint_imports_command; lint_imports_command()'

# mypy uses one core, so it runs beside the tests and reports after them.
report="$(mktemp)"
"$PYTHON" -m mypy >"$report" 2>&1 &
mypy=$!
trap 'rm -f "$report"; [ -z "$mypy" ] || kill "$mypy" 2>/dev/null' EXIT
check "tests" -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
echo "== types"
wait "$mypy" || failed="$failed, types"
mypy=""
cat "$report"

[ -z "$failed" ] || stop "these checks failed: ${failed#, }"
