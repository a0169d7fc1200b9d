// Kernels. Compiled ones are refused. Those of the simgpu package, which are Python, are queued.
#include <dlfcn.h>

#include <utility>

#include "test/simgpu/libcudart/runtime.h"

using namespace simgpu;

namespace {

// Both are guarded by the double's lock.
std::string unreported_failure;
double kernel_seconds = 0;

template <class Function>
Function* from_python(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

}  // namespace

WithoutGil::WithoutGil() {
  static auto* const is_running = from_python<int()>("Py_IsInitialized");
  static auto* const is_held = from_python<int()>("PyGILState_Check");
  static auto* const release = from_python<void*()>("PyEval_SaveThread");
  if (is_running != nullptr && is_running() != 0 && is_held() != 0) thread_ = release();
}

WithoutGil::~WithoutGil() {
  static auto* const take = from_python<void(void*)>("PyEval_RestoreThread");
  if (thread_ != nullptr) take(thread_);
}

void simgpu::require_kernels_succeeded() {
  if (unreported_failure.empty()) return;
  cuda_double::last_complaint() = std::exchange(unreported_failure, {});
  throw cuda_double::Refusal{CUDA_ERROR_LAUNCH_FAILED};
}

extern "C" {

// The host's view of this device memory, or null.
void* simgpu_contents(const void* pointer, std::size_t bytes) {
  Span span{};
  cuda_double::driver_call("a kernel", [&](Call& call) { span = span_at(call, pointer, bytes); });
  return span.region && span.region->contents ? span.data : nullptr;
}

// The kernel reads and writes this many bytes of the GPU's memory.
cudaError_t simgpu_launch(cudaStream_t handle, void (*kernel)(std::int64_t), std::int64_t ticket,
                          std::size_t bytes) {
  return runtime_call("a kernel", [&](Call& call) {
    const double seconds = cuda_double::seconds_at(state().settings.gpu_bytes_per_second, bytes);
    kernel_seconds += seconds;
    CUstream_st& stream = stream_of(call, handle);
    const auto work = [=, is_timed = state().settings.gpu_bytes_per_second > 0] {
      const cuda_double::ClockScope stopped(is_timed);
      kernel(ticket);
    };
    stream.push({.work = work, .seconds = seconds});
    // Another stream is not another GPU, so its kernels take their time from the default stream.
    if (seconds > 0 && !stream.capture && &stream != &call.stream(nullptr))
      call.stream(nullptr).push({.work = [] {}, .seconds = seconds});
  });
}

// Where kernels are timed, the clock stops while Python prepares one. Returns its earlier state.
bool simgpu_stop_clock(bool stopped) {
  const cuda_double::Lock lock(state().mutex);
  return cuda_double::Clock::set_stopped(stopped && state().settings.gpu_bytes_per_second > 0);
}

// A kernel that takes this long, and no CPU.
cudaError_t simgpu_occupy(cudaStream_t stream, double seconds) {
  return runtime_call("a kernel", [&](Call& call) {
    stream_of(call, stream).push({.work = [] {}, .seconds = seconds});
  });
}

// A wait that only the simulator needs, and so is not counted.
cudaError_t simgpu_drain(cudaStream_t handle) {
  return waiting_call("a kernel", [&](Call& call) {
    CUstream_st& stream = stream_of(call, handle);
    call.require_not_captured(stream.capture);
    stream.drain(call.lock);
  });
}

void simgpu_drain_all() {
  const WithoutGil released;
  cuda_double::driver_call("simgpu_drain_all", [](Call& call) {
    for (CUctx_st& context : state().contexts) drain_device(call, &context);
  });
}

void simgpu_kernel_failed(const char* why) {
  const cuda_double::Lock lock(state().mutex);
  state().violations.emplace_back(why);
  if (unreported_failure.empty()) unreported_failure = why;
}

std::int64_t simgpu_host_waits() {
  return host_waits;
}

double simgpu_kernel_seconds() {
  const cuda_double::Lock lock(state().mutex);
  return kernel_seconds;
}

std::int64_t simgpu_host_bytes() {
  return cuda_double::host_traffic_bytes();
}

std::int64_t simgpu_copies() {
  return copies;
}

// NOLINTBEGIN(bugprone-reserved-identifier): nvcc's code calls these
// Registering a compiled kernel, as PyTorch does with thousands while it loads, does no harm.
void** __cudaRegisterFatBinary(void* /*binary*/) {
  static void* handle = nullptr;
  return &handle;
}
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}

unsigned __cudaPushCallConfiguration() {
  simgpu_refuse("cudaLaunchKernel, which runs a compiled CUDA kernel,");
  return note_error(CUDA_ERROR_NOT_SUPPORTED);
}
// NOLINTEND(bugprone-reserved-identifier)

}  // extern "C"
