// Launches of kernels and of cuBLAS's matrix products, which are logged and dropped.
#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "streams.h"
#include "trace.h"

using namespace null;

namespace {

// What stands between <<< and >>>. Compiled code pushes it before a launch, and pops it within.
struct Configuration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  void* stream;
};

std::atomic<long> invalid_launches{0};
thread_local Configuration configuration;
thread_local cudaStream_t blas_stream;  // torch sets it on the calling thread before each product

bool is_valid(dim3 grid, dim3 block) {
  bool is_empty = !grid.x || !grid.y || !grid.z || !block.x;
  return !is_empty && block.x * block.y * block.z <= 1024 && grid.y <= 65535 && grid.z <= 65535;
}

int launch_a_product() {
  note(BLAS, number_of(blas_stream));
  return 0;
}

}  // namespace

extern "C" {

// Return how many of this process's launches had a grid or a block that CUDA would refuse.
long null_invalid_launches() { return invalid_launches; }

// torch sizes its launches by these answers, and divides by some of them.

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  memset(attributes, 0, sizeof *attributes);
  attributes->maxThreadsPerBlock = 1024;
  attributes->ptxVersion = 90;
  attributes->binaryVersion = 90;
  attributes->numRegs = 32;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* kernel, int threads,
                                                                   size_t shared_bytes, unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared_bytes);
}

// Launches

cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t, cudaStream_t stream) {
  if (!is_valid(grid, block)) {
    fprintf(stderr, "null runtime: INVALID LAUNCH grid %u %u %u\n", grid.x, grid.y, grid.z);
    ++invalid_launches;
  }
  note(KERNEL, number_of(stream));
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* launch, const void*, void**) {
  note(KERNEL, number_of(launch->stream));
  return cudaSuccess;
}

// What the code that nvcc generates calls

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

int __cudaGetKernel(void** kernel, const void* function) {
  *kernel = (void*)function;
  return 0;
}

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  configuration = {grid, block, shared_bytes, stream};
  return 0;
}

int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *shared_bytes = configuration.shared_bytes;
  *stream = configuration.stream;
  return 0;
}

int __cudaLaunchKernel(void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                       cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

// cuBLAS. torch keeps a workspace for each handle, so handles must differ.

int cublasCreate_v2(void** handle) {
  *handle = malloc(8);
  return 0;
}

int cublasLtCreate(void** handle) { return cublasCreate_v2(handle); }

int cublasSetStream_v2(void*, cudaStream_t stream) {
  blas_stream = stream;
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* algorithms) {
  *algorithms = 1;
  return 0;
}

// Their arguments go undeclared, because none is read.
int cublasGemmEx() { return launch_a_product(); }
int cublasGemmStridedBatchedEx() { return launch_a_product(); }
int cublasSgemm_v2() { return launch_a_product(); }
int cublasSgemmEx() { return launch_a_product(); }
int cublasSgemmStridedBatched() { return launch_a_product(); }
int cublasLtMatmul() { return launch_a_product(); }

}  // extern "C"
