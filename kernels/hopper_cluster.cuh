// The instructions that only the higher levels of src/device/hopper.rs use: stores by the copy
// engine, clusters of two blocks, and launches that overlap the kernel before them.
#pragma once

#include "hopper.cuh"

// One thread starts a copy of a box from shared memory to (row, column) of a matrix. What lies past
// an edge is left out. The box's writers must have called `publish` and passed a barrier.
DEVICE void store_box(const TensorMap& map, u32 from, int row, int column, u32 matrix) {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group "
                 "[%0, {%2, %3, %4, %5}], [%1];\n"
                 "cp.async.bulk.commit_group;" ::"l"(&map),
                 "r"(from), "r"(column), "r"(row), "r"(matrix), "r"(0)
                 : "memory");
}

// Waits until all but the newest PENDING of this thread's stores have read their boxes.
template <int PENDING> DEVICE void await_stores() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// One thread starts a copy of a box into shared memory. With `to_both`, it lands at the same place
// in both blocks of the cluster, and counts its bytes on the barrier `done` of each.
DEVICE void load_box(const TensorMap& map, u32 to, int row, int column, u32 matrix, Barrier done,
                     bool to_both = false) {
#define LOAD_BOX "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define OPERANDS "r"(to), "l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(0), "r"(done.address)
    if (to_both) {
        asm volatile(LOAD_BOX ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
                     :
                     : OPERANDS, "h"(static_cast<unsigned short>(0b11))
                     : "memory");
    } else {
        asm volatile(LOAD_BOX " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::OPERANDS : "memory");
    }
#undef LOAD_BOX
#undef OPERANDS
}

// Arrives at the barrier that lies in the same place in the cluster's block of this `rank`.
DEVICE void arrive_in_block(Barrier barrier, u32 rank) {
    asm volatile("{\n.reg .b32 remote;\n"
                 "mapa.shared::cluster.u32 remote, %0, %1;\n"
                 "mbarrier.arrive.shared::cluster.b64 _, [remote];\n}" ::"r"(barrier.address),
                 "r"(rank)
                 : "memory");
}

// Shows the barriers that this thread has initialised to the other block, by the next
// `sync_cluster`.
DEVICE void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// This is `__syncthreads` for all blocks of a cluster.
DEVICE void sync_cluster() {
    __syncwarp();
    asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

// A kernel that is launched to overlap may start before the kernel ahead of it has ended. Each of
// its threads must call this before it touches global memory. It also lets the next kernel start.
DEVICE void await_earlier_kernels() {
    asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
}

// This is the inverse of `load_fragment`: lanes 8i to 8i + 7 give the rows of quarter i.
DEVICE void store_fragment(u32 row_address, const Fragment& f) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(row_address), "r"(f.quarter[0]), "r"(f.quarter[1]), "r"(f.quarter[2]),
                   "r"(f.quarter[3])
                 : "memory");
}
