// A program that runs CUTLASS's warp-specialized Hopper GEMM through the driver's C interface. The
// kernel works in clusters of two that multicast B, fetches C and stores D by TMA, and may start
// early. CUTLASS chooses the grid and makes the tensor maps.
//
// Usage: cutlass_cluster PTX M N K. It prints how many elements of D = 2·C − A·Bᵀ are exact.
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <random>
#include <string>

#include <cuda.h>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

using Half = cutlass::half_t;
using Rows = cutlass::layout::RowMajor;
using Columns = cutlass::layout::ColumnMajor;
using Sm90 = cutlass::arch::Sm90;
using TensorOp = cutlass::arch::OpClassTensorOp;
using Tile = cute::Shape<cute::_128, cute::_64, cute::_64>;
using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;

using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    Sm90, TensorOp, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float, float,
    Half, Rows, 8, Half, Rows, 8, cutlass::epilogue::TmaWarpSpecializedCooperative>::CollectiveOp;
using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    Sm90, TensorOp, Half, Rows, 8, Half, Columns, 8, float, Tile, Cluster,
    cutlass::gemm::collective::StageCount<3>,
    cutlass::gemm::KernelTmaWarpSpecializedCooperative>::CollectiveOp;
using Gemm =
    cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>;

extern "C" __global__ void __launch_bounds__(Gemm::MaxThreadsPerBlock, 1)
    multiply(const __grid_constant__ Gemm::Params params) {
    extern __shared__ char shared[];
    Gemm()(params, shared);
}

// The simulator has already said on stderr why a call failed.
static void require(CUresult status) {
    if (status != CUDA_SUCCESS) {
        std::exit(1);
    }
}

// Small integers, which keep every sum exact, on the host and on the device.
struct Matrix {
    Half* values;
    CUdeviceptr address;

    Matrix(int count, std::mt19937& random) {
        require(cuMemHostAlloc(reinterpret_cast<void**>(&values), count * sizeof(Half), 0));
        for (int at = 0; at < count; at++) {
            values[at] = Half(int(random() % 5) - 2);
        }
        require(cuMemAlloc(&address, count * sizeof(Half)));
        require(cuMemcpyHtoDAsync(address, values, count * sizeof(Half), nullptr));
    }

    Half* pointer() const { return reinterpret_cast<Half*>(address); }
};

static void launch(CUfunction function, Gemm::Params params) {
    CUlaunchAttribute attributes[2] = {};
    attributes[0].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[0].value.clusterDim = {2, 1, 1};
    attributes[1].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[1].value.programmaticStreamSerializationAllowed = 1;
    const dim3 grid = Gemm::get_grid_shape(params);
    const unsigned threads = Gemm::MaxThreadsPerBlock;
    const unsigned shared = Gemm::SharedStorageSize;
    const CUlaunchConfig config{grid.x, grid.y, grid.z,  threads,    1,
                                1,      shared, nullptr, attributes, 2};
    void* arguments[] = {&params};
    require(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared));
    require(cuLaunchKernelEx(&config, function, arguments, nullptr));
}

int main(int, char** words) {
    std::string ptx;
    std::ifstream file(words[1]);
    std::getline(file, ptx, '\0');
    const int m = std::atoi(words[2]);
    const int n = std::atoi(words[3]);
    const int k = std::atoi(words[4]);

    CUcontext context;
    CUmodule module;
    CUfunction function;
    require(cuInit(0));
    require(cuDevicePrimaryCtxRetain(&context, 0));
    require(cuCtxSetCurrent(context));
    require(cuModuleLoadData(&module, ptx.c_str()));
    require(cuModuleGetFunction(&function, module, "multiply"));

    std::mt19937 random(1);
    Matrix a(m * k, random), b(n * k, random), c(m * n, random), d(m * n, random);
    Gemm::Arguments arguments{};
    arguments.mode = cutlass::gemm::GemmUniversalMode::kGemm;
    arguments.problem_shape = {m, n, k, 1};
    arguments.mainloop = {a.pointer(), {k, {}, m * k}, b.pointer(), {k, {}, n * k}};
    arguments.epilogue = {{-1.0f, 2.0f}, c.pointer(), {n, {}, m * n}, d.pointer(), {n, {}, m * n}};
    const auto multiprocessors = CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
    require(cuDeviceGetAttribute(&arguments.hw_info.sm_count, multiprocessors, 0));
    launch(function, Gemm::to_underlying_arguments(arguments, nullptr));
    require(cuMemcpyDtoHAsync(d.values, d.address, m * n * sizeof(Half), nullptr));
    require(cuStreamSynchronize(nullptr));

    int exact = 0;
    for (int at = 0; at < m * n; at++) {
        float want = 2 * float(c.values[at]);
        for (int p = 0; p < k; p++) {
            want -= float(a.values[at / n * k + p]) * float(b.values[at % n * k + p]);
        }
        exact += float(d.values[at]) == want;
    }
    std::printf("%d\n", exact);
}
