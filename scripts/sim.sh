# shellcheck shell=bash
# Sourced from the repository root, after tools.sh.

# Builds the simulator and puts it ahead of any real driver. Sets $target to cargo's output folder.
need_sim() {
    cargo build --release -p halfstep-sim >&2 || return
    target=$(cargo metadata --format-version 1 --no-deps |
        python3 -c 'import json, sys; print(json.load(sys.stdin)["target_directory"])') || return
    # A folder of its own, since cargo puts release/ on the library path of all that it runs.
    mkdir -p "$target/sim"
    # The versioned names are asked for first, and must hide those of a real driver and toolkit.
    local name
    for name in libcuda.so{.1,} libcublas.so{.13,} libnccl.so.2 libnvidia-ml.so.1; do
        ln -sf ../release/libhalfstep_sim.so "$target/sim/$name"
    done
    export LD_LIBRARY_PATH=$target/sim${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
}
