// The devices, which describe themselves as H100s, and their contexts.
#include "device.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstring>

using namespace null;

namespace {

constexpr int MOST_GPUS = 8;
constexpr int VERSION = 13000;
constexpr int MULTIPROCESSORS = 132;
constexpr int MOST_SHARED_BYTES = 227 << 10;

thread_local int current;
std::atomic<int> context_made_by[MOST_GPUS];  // the thread's id, or 0

int do_nothing() { return 0; }

}  // namespace

int null::current_device() { return current; }

void null::make_context(int device) {
  int nobody = 0;
  context_made_by[device].compare_exchange_strong(nobody, gettid());
}

extern "C" {

// Return the id of the thread that made the device's context, or 0 if it has none.
int null_context_made_by(int device) { return context_made_by[device]; }

// The runtime

cudaError_t cudaGetDeviceCount(int* count) {
  *count = setting("NULL_GPUS", MOST_GPUS);
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  current = device;
  make_context(device);  // as CUDA has done since version 12
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  memset(properties, 0, sizeof *properties);
  strcpy(properties->name, "null H100");
  properties->major = 9;
  properties->multiProcessorCount = MULTIPROCESSORS;
  properties->warpSize = 32;
  properties->totalGlobalMem = CARD_BYTES;
  properties->l2CacheSize = 50 << 20;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsDim[0] = 1024;
  properties->maxThreadsDim[1] = 1024;
  properties->maxThreadsDim[2] = 64;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->maxBlocksPerMultiProcessor = 32;
  properties->maxGridSize[0] = INT32_MAX;
  properties->maxGridSize[1] = 65535;
  properties->maxGridSize[2] = 65535;
  properties->sharedMemPerBlock = 48 << 10;
  properties->sharedMemPerBlockOptin = MOST_SHARED_BYTES;
  properties->sharedMemPerMultiprocessor = 228 << 10;
  properties->regsPerBlock = 65536;
  properties->regsPerMultiprocessor = 65536;
  properties->unifiedAddressing = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrMultiProcessorCount:
      *value = MULTIPROCESSORS;
      break;
    case cudaDevAttrComputeCapabilityMajor:
      *value = 9;
      break;
    case cudaDevAttrComputeCapabilityMinor:
      *value = 0;
      break;
    case cudaDevAttrMaxGridDimX:
      *value = INT32_MAX;
      break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      *value = MOST_SHARED_BYTES;
      break;
    case cudaDevAttrWarpSize:
      *value = 32;
      break;
    default:
      *value = 1024;  // right for a block's threads, and safe to divide by for the rest
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t) { return "an error of the null runtime"; }

const char* cudaGetErrorName(cudaError_t) { return "null"; }

// torch looks the driver's functions up by name. Those that are not defined here succeed and do nothing.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = (void*)do_nothing;
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// The driver

int cuDevicePrimaryCtxGetState(int device, unsigned*, int* active) {
  *active = context_made_by[device] != 0;
  return 0;
}

int cuCtxGetCurrent(void** context) {
  static int handle;  // torch only checks that it is not null
  *context = &handle;
  return 0;
}

int cuDriverGetVersion(int* version) {
  *version = VERSION;
  return 0;
}

}  // extern "C"
