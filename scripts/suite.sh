# shellcheck shell=bash
# Sourced by longbench.sh and infinitebench.sh: `run_suite SUITE TRIAL [ARGUMENT...]` predicts, then scores.
# The arguments go to `python -m benchmark.pred`. Without any, the words of TRIAL do, since a whole suite takes hours.

source "$(dirname "${BASH_SOURCE[0]}")/env.sh"

run_suite() {
    local suite="$1" trial="$2" config=smollm2 output="" previous="" argument status=0
    shift 2
    prepare_environment benchmark
    if [ $# -eq 0 ]; then
        echo "No arguments, so this is a short trial ($trial). For the whole suite, pass --config_path." >&2
        output="$ROOT/results/$suite/trial"
        # shellcheck disable=SC2086
        set -- $trial
    fi
    for argument in "$@"; do
        case "$previous" in
            --config_path) config="$argument" ;;
            --output_dir_path) output="$argument" ;;
        esac
        case "$argument" in
            --config_path=*) config="${argument#*=}" ;;
            --output_dir_path=*) output="${argument#*=}" ;;
            -h | --help) exec "$PYTHON" -m benchmark.pred --help ;;
        esac
        previous="$argument"
    done
    output="${output:-$ROOT/results/$suite/$(basename -- "$config" .yaml)}"

    "$PYTHON" -m benchmark.pred --config_path "$config" --output_dir_path "$output" --datasets "$suite" "$@" || status=$?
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
