#pragma once

#include <cuda.h>

namespace offstep::gpu {

// cuda.h turns each name into its versioned symbol. These are the same in CUDA 12 and 13.
#define OFFSTEP_CUDA_CALLS(X)          \
  X(cuInit)                            \
  X(cuGetErrorName)                    \
  X(cuDeviceGet)                       \
  X(cuDeviceGetPCIBusId)               \
  X(cuDeviceTotalMem)                  \
  X(cuDevicePrimaryCtxRetain)          \
  X(cuDevicePrimaryCtxRelease)         \
  X(cuCtxPushCurrent)                  \
  X(cuCtxPopCurrent)                   \
  X(cuPointerGetAttributes)            \
  X(cuMemAlloc)                        \
  X(cuMemFree)                         \
  X(cuMemHostRegister)                 \
  X(cuMemHostUnregister)               \
  X(cuMemHostAlloc)                    \
  X(cuMemFreeHost)                     \
  X(cuMemcpyDtoHAsync)                 \
  X(cuMemcpyHtoDAsync)                 \
  X(cuMemcpyDtoDAsync)                 \
  X(cuMemsetD8Async)                   \
  X(cuLaunchHostFunc)                  \
  X(cuStreamCreate)                    \
  X(cuStreamDestroy)                   \
  X(cuStreamWaitEvent)                 \
  X(cuStreamSynchronize)               \
  X(cuStreamIsCapturing)               \
  X(cuThreadExchangeStreamCaptureMode) \
  X(cuEventCreate)                     \
  X(cuEventDestroy)                    \
  X(cuEventRecord)                     \
  X(cuEventQuery)                      \
  X(cuEventSynchronize)

// The CUDA driver's functions, which are looked up at run time.
struct Driver {
  // NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a name being declared
#define OFFSTEP_DECLARE(name) decltype(&::name) name = nullptr;
  OFFSTEP_CUDA_CALLS(OFFSTEP_DECLARE)
#undef OFFSTEP_DECLARE
  // cuEventElapsedTime, which newer headers turn into a symbol that drivers before 12.8 lack.
  CUresult (*event_elapsed_time)(float* milliseconds, CUevent start, CUevent end) = nullptr;
};

// Holds one GPU's primary context, and makes driver calls in it.
class Context {
 public:
  explicit Context(int ordinal);
  ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  const Driver& driver() const { return driver_; }
  int ordinal() const { return ordinal_; }
  CUdevice device() const { return device_; }

  // Makes one driver call with this context current, and leaves the thread's own as it was.
  template <class Call, class... Arguments>
  CUresult attempt(Call Driver::*call, Arguments... arguments) const noexcept {
    const CUresult entered = driver_.cuCtxPushCurrent(context_);
    if (entered != CUDA_SUCCESS) return entered;
    // By default, a wait on any thread fails, and spoils the graph, while the user captures one.
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    driver_.cuThreadExchangeStreamCaptureMode(&mode);
    const CUresult result = (driver_.*call)(arguments...);
    driver_.cuThreadExchangeStreamCaptureMode(&mode);
    CUcontext left = nullptr;
    // The call has happened either way, and an error that matters comes again in the next.
    driver_.cuCtxPopCurrent(&left);
    return result;
  }

  // The same, throwing on failure. `what` completes "GPU 0 failed to ...".
  template <class Call, class... Arguments>
  void must(const char* what, Call Driver::*call, Arguments... arguments) const {
    check(attempt(call, arguments...), what);
  }

  void check(CUresult result, const char* what) const;

  // Calls into another library, which takes its GPU from the current context.
  template <class Call>
  auto while_current(Call call) const {
    check(driver_.cuCtxPushCurrent(context_), "enter its context");
    const auto result = call();
    CUcontext left = nullptr;
    driver_.cuCtxPopCurrent(&left);
    return result;
  }

 private:
  int ordinal_;
  Driver driver_;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
};

}  // namespace offstep::gpu
