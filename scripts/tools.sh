# shellcheck shell=bash
# Sourced by the other scripts. It moves to the repository's root, and installs tools under target/.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# install FOLDER PIP_ARGUMENTS...: installs Python packages there, unless it already holds just those.
install() {
    local folder=$1
    shift
    [ "$(cat "$folder/.installed" 2>/dev/null)" = "$*" ] && return
    echo "installing into $folder: $*" >&2
    rm -rf "$folder"
    PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --disable-pip-version-check --no-compile \
        --target "$folder" "$@"
    echo "$*" >"$folder/.installed"
}

# Sets NVCC to this machine's compiler, or else to a pinned one.
need_nvcc() {
    local candidate
    for candidate in "${NVCC:-}" "${CUDA_HOME:-/nonexistent}/bin/nvcc" \
        "${CUDA_PATH:-/nonexistent}/bin/nvcc" nvcc /usr/local/cuda/bin/nvcc /opt/cuda/bin/nvcc; do
        if NVCC=$(command -v "$candidate"); then
            export NVCC
            return
        fi
    done
    need_pinned_nvcc
    export NVCC=$PWD/target/cuda/nvidia/cu13/bin/nvcc
}

# Installs the compiler that the wheel is built with in target/cuda.
need_pinned_nvcc() {
    local pins
    mapfile -t pins < <(grep -o 'nvidia-[a-z-]*==[0-9.]*' bindings/python/pyproject.toml)
    install target/cuda --no-deps "${pins[@]}"
}

# Puts PyTorch (several GB) and what its tests use on PYTHONPATH.
need_torch() {
    install target/torch torch==2.16.0 numpy safetensors setuptools pytest==9.2.0 onnx==1.24.0 onnxruntime==1.32.0 \
        onnxscript==0.7.2 transformers==5.27.1
    export PYTHONPATH=$PWD/target/torch
}

# need_package PROFILE: builds the wheel, and installs it in target/wheel.
need_package() {
    rm -rf target/wheel
    MATURIN_PEP517_ARGS="--locked --profile $1" install target/wheel --no-deps ./bindings/python
}

# built FIELD CARGO_ARGUMENTS...: runs cargo, and prints that field of its messages about sparse-vd.
built() {
    local field=$1
    shift
    cargo "$@" --message-format=json-render-diagnostics | python3 -c '
import json, sys
for message in map(json.loads, sys.stdin):
    if message.get("package_id", "").startswith("path+") and message.get(sys.argv[1]):
        print(message[sys.argv[1]])' "$field"
}
