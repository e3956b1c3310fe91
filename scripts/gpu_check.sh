#!/usr/bin/env bash
# Check the CUDA path and time it on random weights of Llama-3-8B's shape. Writes FOLDER/report.md as it goes.
# It installs and downloads nothing: python (or $INFLLM_PLUS_PYTHON) needs torch, Triton, transformers,
# pydantic, bm25s, PyStemmer and xxhash.
# The full run wants an 80 GB card, and 96 GiB of host memory for the million tokens.
set -uo pipefail
ROOT="$(CDPATH="" cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
USAGE="usage: scripts/gpu_check.sh [OPTIONS] [FOLDER]     (default: results/gpu)
  --tiny             tiny models and one check, which run on a CPU too
  --sections LIST    some of doctor,128k,checks,reread,1m, in the order given (default: all, in this order)
  --check PART       only the checks that have this in their name; repeatable
  --contenders LIST  those of the section 128k (default: config,unpatched,all-miss,no-graphs)
  --seconds N        the most that the whole run may take, from 60 (default: 540)"

refuse() {
    printf 'error: %s\n%s\n' "$1" "$USAGE" >&2
    exit 2
}

tiny="" folder="" seconds=540 checks=()
sections=(doctor 128k checks reread 1m) contenders=config,unpatched,all-miss,no-graphs
while [ $# -gt 0 ]; do
    case "$1" in
    --help) echo "$USAGE" && exit 0 ;;
    --tiny) tiny=1 ;;
    --sections | --check | --contenders | --seconds)
        [ -n "${2:-}" ] || refuse "$1 needs a value."
        case "$1" in
        --sections) IFS=, read -r -a sections <<<"$2" ;;
        --check) checks+=("$2") ;;
        --contenders) contenders="$2" ;;
        --seconds) seconds="$2" ;;
        esac
        shift
        ;;
    -*) refuse "there is no option $1." ;;
    *) [ -z "$folder" ] && folder="$1" || refuse "there are two folders, $folder and $1. Give one." ;;
    esac
    shift
done
for name in "${sections[@]}"; do
    [[ "$name" =~ ^(doctor|128k|checks|reread|1m)$ ]] || refuse "there is no section '$name'."
done
[[ "$seconds" =~ ^[1-9][0-9]{0,5}$ ]] && ((seconds >= 60)) || refuse "--seconds is $seconds. Give a whole number from 60."

python="${INFLLM_PLUS_PYTHON:-$([ -x "$ROOT/.venv/bin/python" ] && echo "$ROOT/.venv/bin/python" || echo python3)}"
export PYTHONPATH="$ROOT${PYTHONPATH:+:$PYTHONPATH}" PYTHONSAFEPATH=1 PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
if [ -z "$tiny" ] && ! timeout -s KILL 50 "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    echo "error: $python has no torch that sees a CUDA card. Set INFLLM_PLUS_PYTHON, or pass --tiny." >&2
    exit 1
fi
folder="${folder:-results/gpu}"
mkdir -p -- "$folder" && : >"$folder/report.md" || exit 1

if [ -n "$tiny" ]; then
    job=(--shape tiny --new_tokens 40 --dtypes float32)
    short=(Speed tiny --lengths 600)
    long=("Speed with an int8 store" tiny-int8 --lengths 1200 "retrieval_layers=[1]")
    reread=("Speed under reread" tiny-reread --lengths 1200)
    [ ${#checks[@]} -gt 0 ] || checks=("past its range")
else
    # The sizes of configs/llama3.yaml, given here because reading YAML takes further packages.
    job=(--shape llama-3-8b --new_tokens 256 --turn_tokens 256 --dtypes bfloat16 --decode_seconds 5
        n_init=128 n_local=4096 block_size=64 topk=56 exc_block_size=256 chunk_size=2048 cuda_graphs=true)
    short=("Speed at 128K tokens" 128k --lengths 128k --timeout 100)
    # The target on an H100 is 20 s. The variant reads ahead, with some of the heads published for Llama-3.1-8B.
    reread=("Speed under reread at 1M tokens" reread --lengths 1m --variant "retrieval_heads=[8.11,13.18,13.21]")
    long=("Speed at 1M tokens" 1m --lengths 1m)
fi

failed="" group="" timings="" remedy=""

# Many GPU images have torch and none of our small dependencies, and every section would end in the same traceback.
PACKAGES_REMEDY='
import importlib.util, platform, sys
packages = {"pydantic": "pydantic", "bm25s": "bm25s", "Stemmer": "PyStemmer", "xxhash": "xxhash"}
if missing := " ".join(name for module, name in packages.items() if not importlib.util.find_spec(module)):
    print(f"{sys.executable} lacks {missing}, which every section needs. Install it with pip. With no network here, run\n")
    print(f"    pip install {missing} --target site --only-binary=:all: --python-version {platform.python_version()}", end="")
    print(f" --platform manylinux2014_{platform.machine()}\n")
    print("on another machine, copy the folder site over, and run this script again with PYTHONPATH=site.")
'

# `timeout` puts its command in a process group of its own. Whatever is left of that group would stay on the card.
end_group() {
    [ -z "$group" ] || kill -KILL -- "-$group" 2>/dev/null
    group=""
}

# section TITLE ARGUMENTS...: run Python for at most $limit seconds, and say how it ended.
section() {
    local started=$SECONDS status ending
    printf '\n## %s\n\n' "$1"
    if ((limit < 5)); then
        echo "Not run: the time was up."
        failed="$failed, $1"
        return
    fi
    timeout --kill-after=3 "$limit" "$python" "${@:2}" 2>&1 &
    group=$!
    wait "$group"
    status=$?
    end_group
    if ((status == 0)); then
        ending="passed"
    else
        failed="$failed, $1"
        ((SECONDS - started >= limit)) && ending="timed out" || ending="failed with status $status"
        ((status != 1)) || remedy="$("$python" -c "$PACKAGES_REMEDY")"
    fi
    printf '\n%s: %s, in %s s.\n' "$1" "$ending" $((SECONDS - started))
}

# speed TITLE SUBFOLDER ARGUMENTS...
speed() {
    rm -f -- "$folder/$2"/speed.{json,md} # An earlier run's figures must not pass for this one's.
    section "$1" -m benchmark.speed --no_plot --side_by_side 1 --output_dir_path "$folder/$2" \
        --time_limit "$inner_limit" "${job[@]}" "${@:3}"
}

exec > >(tee -a -- "$folder/report.md")
reporter=$!
trap end_group EXIT
echo "# GPU check"

for index in "${!sections[@]}"; do
    name="${sections[index]}"
    # Ten seconds are kept for ending a section and for the summary. Only the last section may take all the rest.
    limit=$((seconds - 10 - SECONDS))
    [ "$name" = doctor ] && share=$((seconds / 6)) || share=$((seconds / 3))
    ((share < 45)) && share=45
    ((index + 1 < ${#sections[@]} && limit > share)) && limit=$share
    # A section stops its own work before it is stopped, so that it can name what was running and show the stack.
    inner_limit=$((limit > 30 ? limit - 15 : limit > 1 ? limit / 2 : 1))
    case "$name" in
    doctor) section "Versions and backends" -m infllm_plus doctor ;;
    checks) section "Correctness" -m tests.device_checks --time_limit "$inner_limit" "${checks[@]}" ;;
    128k)
        speed "${short[@]}" --contenders "$contenders"
        timings="$folder/${short[1]}/speed.json"
        ;;
    reread) speed "${reread[@]}" type=reread --contenders config ;;
    1m) speed "${long[@]}" --contenders all-miss kv_dtype=int8 ;;
    esac
    [ -z "$remedy" ] || break
done

printf '\n## Summary\n\n%s, in %s s.\n' "$([ -n "$failed" ] && echo "Failed: ${failed#, }" || echo "All sections passed")" \
    "$SECONDS"
[ -z "$remedy" ] || printf '\n%s\n' "$remedy"
if [ -f "$timings" ]; then
    echo
    "$python" -m benchmark.speed.targets "$timings" 2>&1 || failed="the summary"
fi
exec >&-
wait "$reporter"
[ -z "$failed" ]
