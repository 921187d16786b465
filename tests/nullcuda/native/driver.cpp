// What Triton asks of the driver: it loads a kernel that it has compiled, and launches it.
#include <cuda.h>
#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>

#include "streams.h"
#include "trace.h"

using namespace null;

namespace {

// Triton links its launcher to the driver, and looks for that in this variable's folder.
__attribute__((constructor)) void name_the_folder() {
  Dl_info library;
  dladdr((void*)null_count, &library);
  setenv("TRITON_LIBCUDA_PATH", std::filesystem::absolute(library.dli_fname).parent_path().c_str(), 1);
}

}  // namespace

extern "C" {

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? 48 * 1024 : 1;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = (CUmodule)image;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  *function = (CUfunction)module;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

// Triton asks for each tensor's address on the device.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr address) {
  *(CUdeviceptr*)value = address;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction, void**, void**) {
  note(KERNEL, number_of(launch->hStream));
  return CUDA_SUCCESS;
}

}  // extern "C"
