// The last error, and what is said about it.
#include <utility>

#include "test/simgpu/libcudart/runtime.h"

namespace {

thread_local cudaError_t last_error = cudaSuccess;

}  // namespace

cudaError_t simgpu::note_error(CUresult result) {
  const auto error = static_cast<cudaError_t>(result);  // the two APIs share their numbers
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

// What the stubs call.
extern "C" int simgpu_refuse_runtime(const char* name) {
  simgpu_refuse(name);
  return simgpu::note_error(CUDA_ERROR_NOT_SUPPORTED);
}

cudaError_t cudaGetLastError() {
  return std::exchange(last_error, cudaSuccess);
}

cudaError_t cudaPeekAtLastError() {
  return last_error;
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInitializationError: return "initialization error";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorNotReady: return "device not ready";
    default: return cuda_double::last_complaint().c_str();
  }
}

const char* cudaGetErrorName(cudaError_t error) {
  return cudaGetErrorString(error);
}
