// Wrappers for the Hopper features that the lower values of `Level` in src/device/ do without.
//
// - A TMA store copies a box from shared to global memory.
// - A cluster is a group of blocks, here two, that run together and can reach each other's shared
//   memory.
// - Programmatic dependent launch lets a kernel start while the kernel before it is still running.
#pragma once

#include "hopper.cuh"

// Starts a TMA copy of a box from shared memory to (row, column) of a matrix. One thread calls it.
// Elements past an edge are left out. The threads that wrote the box must have called
// `fence_proxy_async` and then passed a barrier.
DEVICE void tma_store(const TensorMap& map, u32 from, int row, int column, u32 matrix) {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group "
                 "[%0, {%2, %3, %4, %5}], [%1];\n"
                 "cp.async.bulk.commit_group;" ::"l"(&map),
                 "r"(from), "r"(column), "r"(row), "r"(matrix), "r"(0)
                 : "memory");
}

// Waits until all but the newest PENDING of this thread's TMA stores have read their boxes, so that
// the shared memory can be reused.
template <int PENDING> DEVICE void tma_store_wait() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Arrives at the mbarrier that has the same offset as `barrier` in block `rank` of the cluster.
DEVICE void arrive_remote(Mbarrier barrier, u32 rank) {
    asm volatile("{\n.reg .b32 remote;\n"
                 "mapa.shared::cluster.u32 remote, %0, %1;\n"
                 "mbarrier.arrive.shared::cluster.b64 _, [remote];\n}" ::"r"(barrier.address),
                 "r"(rank)
                 : "memory");
}

// Makes the mbarriers that this thread has initialized visible to the other block of the cluster,
// once both have passed the next `cluster_sync`.
DEVICE void fence_barrier_init() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// This is `__syncthreads` for all blocks of a cluster.
DEVICE void cluster_sync() {
    __syncwarp();
    asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

// With programmatic dependent launch, a kernel may start before the previous kernel has ended. This
// waits for that kernel, so each thread must call it before touching global memory. It also allows
// the next kernel to start.
DEVICE void grid_dependency_sync() {
    asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
}

// Stores a fragment to shared memory, as the inverse of `ldmatrix`. Lanes 8i to 8i + 7 pass the
// addresses of the rows of quarter i.
DEVICE void stmatrix(u32 row_address, const Fragment& f) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(row_address), "r"(f.quarter[0]), "r"(f.quarter[1]), "r"(f.quarter[2]),
                   "r"(f.quarter[3])
                 : "memory");
}
