#include "gpu/context.h"

#include <dlfcn.h>

#include "lib/base/error.h"

namespace offstep::gpu {
namespace {

template <class Function>
void bind(void* library, const char* symbol, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, symbol));
  if (function == nullptr) {
    fail(Fault::device, "the CUDA driver has no ", symbol, ". Install one for CUDA 12 or later");
  }
}

// The library is never closed: the driver has threads and exit handlers of its own.
Driver load_driver(int ordinal) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    fail(Fault::device, "cannot use GPU ", ordinal, ": there is no CUDA driver (", dlerror(),
         "). Install NVIDIA's driver, or keep the tensors in host memory");
  }
  Driver driver;
#define OFFSTEP_QUOTE(symbol) #symbol
#define OFFSTEP_BIND(name) bind(library, OFFSTEP_QUOTE(name), driver.name);
  OFFSTEP_CUDA_CALLS(OFFSTEP_BIND)
  bind(library, "cuEventElapsedTime", driver.event_elapsed_time);
  return driver;
}

}  // namespace

Context::Context(int ordinal) : ordinal_(ordinal), driver_(load_driver(ordinal)) {
  check(driver_.cuInit(0), "start its driver");
  check(driver_.cuDeviceGet(&device_, ordinal), "be found (is it in CUDA_VISIBLE_DEVICES?)");
  check(driver_.cuDevicePrimaryCtxRetain(&context_, device_), "open its context");
}

Context::~Context() {
  driver_.cuDevicePrimaryCtxRelease(device_);
}

void Context::check(CUresult result, const char* what) const {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  if (driver_.cuGetErrorName(result, &name) != CUDA_SUCCESS) name = "unknown CUDA error";
  fail(Fault::device, "GPU ", ordinal_, " failed to ", what, ": ", name, " (", result, ")");
}

}  // namespace offstep::gpu
