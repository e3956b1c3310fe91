# shellcheck shell=bash
# Sourced by the other scripts: `prepare_environment [EXTRAS]` sets $PYTHON to an interpreter that has the package
# and those comma-separated extras. The working directory stays as it is. docs/install.md lists the variables.

ROOT="$(CDPATH="" cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"

prepare_environment() {
    if [ -n "${INFLLM_PLUS_PYTHON:-}" ]; then
        use_own_python "${1:-}"
    else
        local venv="${INFLLM_PLUS_VENV:-$ROOT/.venv${INFLLM_PLUS_TRANSFORMERS:+-transformers-$INFLLM_PLUS_TRANSFORMERS}}"
        make_venv "$venv"
        venv="$(CDPATH="" cd "$venv" && pwd)"
        PYTHON="$venv/bin/python"
        install_own_torch "$venv"
        install_package "$venv" "${1:-}"
    fi
    # The benchmarks are not installed, and must run from any folder.
    export PYTHON PYTHONPATH="$ROOT${PYTHONPATH:+:$PYTHONPATH}"
    # From Python 3.11, this keeps a benchmark.py or random.py in the working directory from being imported instead.
    export PYTHONSAFEPATH=1
    check_nvidia_card
}

stop() {
    echo "error: $*" >&2
    exit 1
}

has_module() {
    "$PYTHON" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))' "$1"
}

use_own_python() {
    [ -z "${INFLLM_PLUS_TORCH:-}${INFLLM_PLUS_TRANSFORMERS:-}${INFLLM_PLUS_VENV:-}" ] ||
        stop "INFLLM_PLUS_PYTHON is used as it is. Unset it, or unset INFLLM_PLUS_TORCH, _TRANSFORMERS and _VENV."
    PYTHON="$(command -v "$INFLLM_PLUS_PYTHON")" ||
        stop "INFLLM_PLUS_PYTHON names no program: $INFLLM_PLUS_PYTHON. Give the path of a Python interpreter."
    [[ "$PYTHON" = /* ]] || PYTHON="$PWD/$PYTHON"
    local module
    for module in torch transformers; do
        has_module "$module" || stop "$PYTHON lacks $module. Run: $PYTHON -m pip install -e '$ROOT${1:+[$1]}'"
    done
}

make_venv() {
    "$1/bin/python" -c 'import pip' 2>/dev/null && return
    [ -e "$1/pyvenv.cfg" ] || [ -z "$(ls -A "$1" 2>/dev/null)" ] ||
        stop "$1 holds other files and is no virtual environment. Set INFLLM_PLUS_VENV to a new folder."
    local python
    for python in python3 python3.13 python3.12 python3.11 python3.10 python; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
            echo "Making $1" >&2
            "$python" -m venv "$1" >&2 ||
                stop "could not make $1. On Debian or Ubuntu, install python3-venv; if the folder is damaged, delete it."
            return
        fi
    done
    stop "Python 3.10 or later is needed, and none is on PATH. Install one, or set INFLLM_PLUS_PYTHON."
}

install_own_torch() {
    local stamp="$1/infllm-plus-torch" arguments
    [ -n "${INFLLM_PLUS_TORCH:-}" ] || return 0
    [ "$(cat "$stamp" 2>/dev/null)" != "$INFLLM_PLUS_TORCH" ] || return 0
    read -ra arguments <<<"$INFLLM_PLUS_TORCH"
    # Forced, since pip takes two builds of one version for the same thing.
    "$PYTHON" -m pip install --force-reinstall "${arguments[@]}" >&2 ||
        stop "could not install INFLLM_PLUS_TORCH ($INFLLM_PLUS_TORCH). It must hold arguments for pip install."
    rm -f "$1/infllm-plus-installed"
    printf '%s\n' "$INFLLM_PLUS_TORCH" >"$stamp"
}

install_package() {
    local stamp="$1/infllm-plus-installed" extras="$2" version="${INFLLM_PLUS_TRANSFORMERS:-}" state
    state="$ROOT $version $(cat "$ROOT/pyproject.toml" "$ROOT/setup.py" "$ROOT/constraints.txt" | cksum)"
    # The stamp has one line for each set of extras that was installed in this state.
    grep -qsF -- "$state [" "$stamp" || : >"$stamp"
    if [ "$version" != latest ] && grep -qF -- "$state [${extras:+$extras]}" "$stamp"; then
        return
    fi

    local constraints="$ROOT/constraints.txt"
    if has_module torch; then
        # A torch that is already there was chosen for this machine: keep it.
        constraints="$1/constraints-without-torch.txt"
        sed '/^torch==/d' "$ROOT/constraints.txt" >"$constraints"
    fi
    local arguments=(--editable "$ROOT${extras:+[$extras]}")
    case "$version" in
        "") ;;
        latest) arguments+=(--upgrade transformers) ;;
        *) arguments+=("transformers==$version") ;;
    esac
    echo "Installing infllm-plus${extras:+[$extras]} into $1" >&2
    "$PYTHON" -m pip install --quiet --constraint "$constraints" "${arguments[@]}" >&2 ||
        stop "the installation failed; pip's message is above. Remedies: $ROOT/docs/install.md"
    printf '%s\n' "$state [$extras]" >>"$stamp"
}

check_nvidia_card() {
    case "${CUDA_VISIBLE_DEVICES-all}" in "" | -1) return ;; esac
    local cards
    cards="$(nvidia-smi --query-gpu=name,driver_version --format=csv,noheader 2>/dev/null)" || return 0
    [ -n "$cards" ] || return 0
    # Hidden, because torch may call a card available and still have no kernels for it.
    "$PYTHON" "$ROOT/scripts/check_gpu.py" "$cards" || export CUDA_VISIBLE_DEVICES=""
}
