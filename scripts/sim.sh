# shellcheck shell=bash
# Sourced from the repository root, after tools.sh.

# Builds the simulator and puts it ahead of any real driver. Sets $target to cargo's output folder.
need_sim() {
    cargo build --release -p halfstep-sim >&2 || return
    target=$(cargo metadata --format-version 1 --no-deps |
        python3 -c 'import json, sys; print(json.load(sys.stdin)["target_directory"])') || return
    # A folder of its own, since cargo puts release/ on the library path of all that it runs.
    mkdir -p "$target/sim"
    ln -sf ../release/libhalfstep_sim.so "$target/sim/libcuda.so"
    ln -sf libcuda.so "$target/sim/libcublas.so"
    ln -sf libcuda.so "$target/sim/libnccl.so.2"
    ln -sf libcuda.so "$target/sim/libnvidia-ml.so.1"
    export LD_LIBRARY_PATH=$target/sim${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
}
