// The driver calls that PyTorch makes and offstep does not.
#include "test/simgpu/libcuda/process.h"

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the declarations are NVIDIA's
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  const cuda_double::Lock lock(cuda_double::state().mutex);
  if (device < 0 || device >= cuda_double::kMostDevices) return CUDA_ERROR_INVALID_DEVICE;
  *flags = 0;
  *active = cuda_double::state().contexts[device].retained > 0 ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult /*result*/, const char** text) {
  *text = cuda_double::last_complaint().c_str();
  return CUDA_SUCCESS;
}

// PyTorch subscribes to the driver's log. The simulated driver has nothing to put in it.
CUresult cuLogsRegisterCallback(CUlogsCallback /*callback*/, void* /*argument*/,
                                CUlogsCallbackHandle* handle) {
  if (handle != nullptr) *handle = nullptr;
  return CUDA_SUCCESS;
}

CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle /*handle*/) {
  return CUDA_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
