// Device memory, pinned memory and copies. Memory is only address space, which costs nothing until it is touched.
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

#include "device.h"
#include "streams.h"
#include "trace.h"

using namespace null;

namespace {

// Values that the host acts on are small. Clearing a larger copy would make its pages real.
constexpr size_t MOST_BYTES_TO_CLEAR = 1 << 20;

struct Region {
  size_t size;
  bool is_pinned;
};

// Never destroyed, because torch frees memory while the process exits.
auto& mutex = *new std::mutex;
auto& regions = *new std::map<char*, Region>;
std::atomic<long> device_bytes{0};
std::atomic<long> pinned_bytes{0};

std::atomic<long>& bytes_in_use(bool is_pinned) { return is_pinned ? pinned_bytes : device_bytes; }

// mmap refuses a length of 0, which CUDA allows.
size_t mapped_length(size_t size) { return size + 1; }

void add_region(void* address, size_t size, bool is_pinned) {
  std::lock_guard<std::mutex> lock(mutex);
  bytes_in_use(is_pinned) += size;
  regions[(char*)address] = {size, is_pinned};
}

size_t capacity() { return size_t(setting("NULL_GB", CARD_GIB)) << 30; }

cudaError_t allocate(void** address, size_t size, bool is_pinned) {
  make_context(current_device());
  if (!is_pinned && device_bytes + size > capacity()) return cudaErrorMemoryAllocation;
  *address = mmap(0, mapped_length(size), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  note(MALLOC, DEFAULT_STREAM, size, is_pinned);
  add_region(*address, size, is_pinned);
  return cudaSuccess;
}

cudaError_t release(void* address) {
  std::lock_guard<std::mutex> lock(mutex);
  if (auto found = regions.find((char*)address); found != regions.end()) {
    auto [size, is_pinned] = found->second;
    bytes_in_use(is_pinned) -= size;
    munmap(address, mapped_length(size));
    regions.erase(found);
  }
  return cudaSuccess;
}

}  // namespace

extern "C" {

// Return the bytes of pinned memory that this process holds, or those of device memory.
long null_bytes(int is_pinned) { return bytes_in_use(is_pinned); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = capacity();
  *free = capacity() - device_bytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t size) { return allocate(address, size, false); }

cudaError_t cudaFree(void* address) { return release(address); }

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) { return allocate(address, size, true); }

cudaError_t cudaFreeHost(void* address) { return release(address); }

cudaError_t cudaHostRegister(void* address, size_t size, unsigned) {
  add_region(address, size, true);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  std::lock_guard<std::mutex> lock(mutex);
  if (auto found = regions.find((char*)address); found != regions.end()) {
    pinned_bytes -= found->second.size;
    regions.erase(found);
  }
  return cudaSuccess;
}

// `Tensor.is_pinned` asks this. Zeroed attributes describe the host's ordinary memory.
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  memset(attributes, 0, sizeof *attributes);
  std::lock_guard<std::mutex> lock(mutex);
  auto next = regions.upper_bound((char*)address);
  if (next == regions.begin()) return cudaSuccess;
  auto [start, region] = *std::prev(next);
  if ((char*)address < start + region.size) {
    attributes->type = region.is_pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = current_device();
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void*, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
  // The host reads zeros, so that every run takes the same branches.
  if (kind == cudaMemcpyDeviceToHost && size <= MOST_BYTES_TO_CLEAR) memset(to, 0, size);
  note(COPY, number_of(stream), size, kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToHost);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void*, int, size_t size, cudaStream_t stream) {
  note(COPY, number_of(stream), size / 2);  // a copy reads and writes each byte, and this only writes
  return cudaSuccess;
}

}  // extern "C"
