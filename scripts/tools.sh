# shellcheck shell=bash
# Sourced by the other scripts. Moves to the repository root and defines how tools are fetched:
# from PyPI into .tools/, without root.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
tools=$PWD/.tools

# fetch NAME PIP_ARGUMENT...: installs packages into .tools/NAME, unless they are there.
fetch() {
    local folder=$tools/$1
    shift
    [[ -d $folder ]] && return
    echo "Fetching $* into $folder" >&2
    mkdir -p "$tools"
    # Moved into place when whole, so that an interrupted fetch is tried again.
    local partial
    partial=$(mktemp -d "$folder.XXXXXX")
    python3 -m pip install --quiet --no-compile --disable-pip-version-check --target "$partial" "$@" >&2
    mv -T "$partial" "$folder"
}

# need_nvcc [ptx]: makes cargo build the CUDA kernels, with $NVCC if it is set and with NVIDIA's
# wheel if not. With `ptx` it skips the machine code, unless HALFSTEP_CUDA=require asks for that.
# shellcheck disable=SC2120
need_nvcc() {
    if [[ -z ${NVCC:-} ]]; then
        fetch cuda 'cuda-toolkit[nvcc,cccl]==13.0.*'
        export NVCC=$tools/cuda/nvidia/cu13/bin/nvcc
    fi
    [[ ${HALFSTEP_CUDA:-} =~ ^(ptx|require)$ ]] || export HALFSTEP_CUDA=${1:-require}
    # Builds with different features, and crates that depend on this one, then compile each kernel once.
    export HALFSTEP_KERNEL_CACHE=${HALFSTEP_KERNEL_CACHE:-$tools/kernels}
}

# Whether the feature `mpi` builds here, with the MPI whose launcher the tests know.
has_mpi() {
    command -v mpichversion >/dev/null && command -v mpicc >/dev/null &&
        { [[ ${LIBCLANG_PATH:-} ]] || compgen -G '/usr/lib/llvm-*/lib/libclang*.so*' >/dev/null; }
}
