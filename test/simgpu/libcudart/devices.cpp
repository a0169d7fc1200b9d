// Which GPUs there are, what they are like, and which is current.
#include <dlfcn.h>

#include <cstdio>

#include "test/simgpu/libcudart/runtime.h"

using namespace simgpu;
using cuda_double::context_stack;

namespace {

bool is_device(int device) {
  return device >= 0 && device < visible_device_count();
}

// The runtime holds one reference to each primary context that it has used, for ever.
CUresult make_current(int device) {
  static std::mutex mutex;
  static std::array<CUcontext, cuda_double::kMostDevices> retained = {};
  if (!is_device(device)) return device == 0 ? CUDA_ERROR_NO_DEVICE : CUDA_ERROR_INVALID_DEVICE;
  const std::lock_guard lock(mutex);
  if (retained[device] == nullptr) {
    if (const CUresult result = cuInit(0)) return result;
    if (const CUresult result = cuDevicePrimaryCtxRetain(&retained[device], device)) return result;
  }
  if (context_stack().empty()) context_stack().emplace_back();
  context_stack().back() = retained[device];
  return CUDA_SUCCESS;
}

}  // namespace

CUresult simgpu::ensure_context() {
  return context_stack().empty() ? make_current(0) : CUDA_SUCCESS;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the declarations are NVIDIA's
cudaError_t cudaDriverGetVersion(int* version) {
  return note_error(cuDriverGetVersion(version));
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  return cudaDriverGetVersion(version);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* result) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  for (const char* suffix : {"_v4", "_v3", "_v2", ""}) {
    *function = dlsym(driver, (std::string(name) + suffix).c_str());
    if (*function != nullptr) break;
  }
  if (result != nullptr) {
    *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  }
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = visible_device_count();
  return note_error(*count > 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE);
}

cudaError_t cudaGetDevice(int* device) {
  *device = context_stack().empty() ? 0 : context_stack().back()->ordinal;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return note_error(make_current(device));
}

// Those of an A100, but for the name and the memory.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (!is_device(device)) return note_error(CUDA_ERROR_INVALID_DEVICE);
  *properties = {};
  std::snprintf(properties->name, sizeof properties->name, "simulated GPU");
  properties->uuid.bytes[0] = static_cast<char>(physical_device(device));
  properties->pciBusID = 0xE0 + device;
  properties->major = 8;
  properties->warpSize = 32;
  properties->memoryBusWidth = 384;
  properties->multiProcessorCount = 108;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  return note_error(cuDeviceTotalMem(&properties->totalGlobalMem, device));
}

// Transformers works out a GPU's bandwidth from this.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int device) {
  if (!is_device(device)) return note_error(CUDA_ERROR_INVALID_DEVICE);
  if (attr != cudaDevAttrMemoryClockRate) {
    simgpu_refuse("cudaDeviceGetAttribute");
    return note_error(CUDA_ERROR_NOT_SUPPORTED);
  }
  *value = 10'000'000;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int device) {
  return note_error(cuDeviceGetPCIBusId(id, length, device));
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int /*device*/, int /*peer*/) {
  *can = 0;
  return cudaSuccess;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
