# shellcheck shell=bash
# Sourced by longbench.sh and infinitebench.sh: `run_suite SUITE TRIAL [ARGUMENT...]` predicts, then scores, once for
# each --config_path. The other arguments go to `python -m benchmark.pred`. Without any, the words of TRIAL do, since a
# whole suite takes hours.

source "$(dirname "${BASH_SOURCE[0]}")/env.sh"

run_suite() {
    local suite="$1" trial="$2" configs=() names=/ output="" config name folder status=0 latest
    local others=(--datasets "$suite")
    shift 2
    prepare_environment benchmark
    if [ $# -eq 0 ]; then
        echo "No arguments, so this is a short trial ($trial). For the whole suite, pass --config_path." >&2
        output="$ROOT/results/$suite/trial"
        # shellcheck disable=SC2086
        set -- $trial
    fi
    while [ $# -gt 0 ]; do
        case "$1" in
            --config_path=* | --output_dir_path=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" ;;
        esac
        case "$1" in
            --config_path) configs+=("${2:?--config_path needs a file or a name}") && shift ;;
            --output_dir_path) output="${2:?--output_dir_path needs a folder}" && shift ;;
            -h | --help) exec "$PYTHON" -m benchmark.pred --help ;;
            *) others+=("$1") ;;
        esac
        shift
    done
    for config in "${configs[@]:-smollm2}"; do
        name="$(basename -- "$config" .yaml)"
        [[ "$names" != */"$name"/* ]] || stop "two configs are called $name, which names their results. Rename one."
        names="$names$name/"
    done
    for config in "${configs[@]:-smollm2}"; do
        folder="${output:-$ROOT/results/$suite}/$(basename -- "$config" .yaml)"
        [ "${#configs[@]}" -gt 1 ] || folder="${output:-$folder}"
        latest=0
        predict_and_score "$folder" --config_path "$config" "${others[@]}" || latest=$?
        # A failure does not hold up the other configs, but Ctrl-C does.
        [ "$latest" -ne 130 ] || return 130
        status=$((status ? status : latest))
    done
    return "$status"
}

predict_and_score() {
    local output="$1" status=0
    "$PYTHON" -m benchmark.pred --output_dir_path "$@" || status=$?
    # Status 3: the run is complete, but some rows failed. The table counts them.
    [ "$status" -eq 0 ] || [ "$status" -eq 3 ] || return "$status"
    # One launch of several cannot know whether the others are done.
    case " $* " in *" --world_size"*)
        echo "When every launch is done: $PYTHON -m benchmark.eval --dir_path $output" >&2
        return "$status"
        ;;
    esac
    "$PYTHON" -m benchmark.eval --dir_path "$output" || return $((status ? status : $?))
    return "$status"
}
