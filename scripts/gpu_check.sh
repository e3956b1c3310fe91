#!/usr/bin/env bash
# Check the CUDA path and time it on random weights of Llama-3-8B's shape. Writes FOLDER/report.md.
#   scripts/gpu_check.sh [--tiny] [FOLDER]
# It installs and downloads nothing: python (or $INFLLM_PLUS_PYTHON) needs torch, Triton and transformers.
# The full run wants an 80 GB card, and 96 GiB of host memory for the million tokens. --tiny runs on a CPU too.
set -uo pipefail
ROOT="$(CDPATH="" cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"

tiny=""
if [ "${1:-}" = --tiny ]; then tiny=1 && shift; fi
if [ $# -gt 1 ] || [[ "${1:-}" = -* ]]; then
    echo "usage: scripts/gpu_check.sh [--tiny] [FOLDER]" >&2
    exit 2
fi
python="${INFLLM_PLUS_PYTHON:-$([ -x "$ROOT/.venv/bin/python" ] && echo "$ROOT/.venv/bin/python" || echo python3)}"
export PYTHONPATH="$ROOT${PYTHONPATH:+:$PYTHONPATH}" PYTHONSAFEPATH=1 PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
if [ -z "$tiny" ] && ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    echo "error: $python has no torch that sees a CUDA card. Set INFLLM_PLUS_PYTHON, or pass --tiny." >&2
    exit 1
fi
folder="${1:-results/gpu}"
mkdir -p -- "$folder" && echo "# GPU check" >"$folder/report.md" || exit 1
failed=""

# section TITLE ARGUMENTS...: run Python, and put what it prints in the report. None may take more than 3 of the 9 minutes.
section() {
    local left=$((530 - SECONDS > 180 ? 180 : 530 - SECONDS))
    {
        printf '\n## %s\n\n' "$1"
        timeout --kill-after=5 $((left > 0 ? left : 1)) "$python" "${@:2}" 2>&1
    } | tee -a "$folder/report.md"
    [ "${PIPESTATUS[0]}" = 0 ] || failed="$failed, $1"
}

speed() {
    section "$1" -m benchmark.speed --no_plot --side_by_side 1 --output_dir_path "$folder/$2" "${@:3}"
}

section "Versions and backends" -m infllm_plus doctor
if [ -n "$tiny" ]; then
    section "Correctness" -m tests.device_checks "past its range"
    speed "Speed" tiny --shape tiny --lengths 600 --new_tokens 40 --contenders config,all-miss --dtypes float32
else
    section "Correctness" -m tests.device_checks
    # The sizes of configs/llama3.yaml, given here because reading YAML takes further packages.
    llama=(--shape llama-3-8b --new_tokens 256 --turn_tokens 256 --dtypes bfloat16
        n_init=128 n_local=4096 block_size=64 topk=56 exc_block_size=256 chunk_size=2048 cuda_graphs=true)
    speed "Speed at 128K tokens" 128k "${llama[@]}" --lengths 128k --contenders config,all-miss,unpatched \
        --variant cuda_graphs=false
    speed "Speed at 1M tokens" 1m "${llama[@]}" --lengths 1m --contenders all-miss kv_dtype=int8 "retrieval_layers=[16,17]"
fi

printf '\n%s, in %s s.\n' "${failed:+Failed: }$([ -n "$failed" ] && echo "${failed#, }" || echo "All sections passed")" \
    "$SECONDS" | tee -a "$folder/report.md"
[ -z "$failed" ]
