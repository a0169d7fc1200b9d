// Devices, contexts, errors, and the rules for every call.
#include <pthread.h>

#include <cstdio>
#include <utility>

#include "test/cuda_double/state.h"

namespace cuda_double {

namespace {

// Unlike a thread_local, this outlives exit(), after which PyTorch's statics still call the driver.
template <class T>
T& of_this_thread() {
  static const pthread_key_t key = [] {
    pthread_key_t made{};
    pthread_key_create(&made, [](void* value) { delete static_cast<T*>(value); });
    return made;
  }();
  if (pthread_getspecific(key) == nullptr) pthread_setspecific(key, new T);
  return *static_cast<T*>(pthread_getspecific(key));
}

}  // namespace

State& state() {
  static auto* const only = new State;  // never destroyed, as streams may still be running
  return *only;
}

std::string& last_complaint() {
  return of_this_thread<std::string>();
}

std::vector<CUcontext>& context_stack() {
  return of_this_thread<std::vector<CUcontext>>();
}

bool& inside_host_function() {
  thread_local bool inside = false;
  return inside;
}

Call::Call(const char* name) : lock(state().mutex), name_(name) {
  if (state().forked) throw Refusal{CUDA_ERROR_NOT_INITIALIZED};
  if (inside_host_function()) violation("called from a host function", CUDA_ERROR_NOT_PERMITTED);
  const Settings& settings = state().settings;
  if (settings.failing_name.empty() || settings.failing_name == name) {
    injected_ = ++state().matching_calls == settings.failing_call;
  }
  if (injected_ && settings.failure_is_sticky) {
    for (CUctx_st& context : state().contexts) context.lost = true;
    state().progress.notify_all();
  }
}

void Call::fail_if_told() const {
  // Pushing and popping a lost context work, as they only change the thread's own stack.
  const bool uses_context = !std::string_view(name_).starts_with("cuCtx");
  if (injected_ || (uses_context && !context_stack().empty() && context_stack().back()->lost)) {
    throw Refusal{CUDA_ERROR_ILLEGAL_ADDRESS};
  }
}

void Call::violation(const std::string& what, CUresult result) const {
  state().violations.push_back(last_complaint() = std::string(name_) + ": " + what);
  throw Refusal{result};
}

void Call::require(bool holds, const char* what) const {
  if (!holds) violation(what);
}

CUcontext Call::context() const {
  if (context_stack().empty()) violation("no current context", CUDA_ERROR_INVALID_CONTEXT);
  require(context_stack().back()->retained > 0, "the current context is not retained");
  return context_stack().back();
}

void configure(const Settings& settings) {
  const Lock lock(state().mutex);
  state().settings = settings;
  state().matching_calls = 0;
  for (CUctx_st& context : state().contexts) context.lost = false;
}

bool failure_was_injected() {
  const Lock lock(state().mutex);
  return state().settings.failing_call > 0 &&
         state().matching_calls >= state().settings.failing_call;
}

std::vector<std::string> take_violations() {
  const Lock lock(state().mutex);
  return std::exchange(state().violations, {});
}

std::vector<std::string> leaks() {
  const Lock lock(state().mutex);
  std::vector<std::string> found;
  const auto note = [&](std::size_t count, const char* what) {
    if (count > 0) found.push_back(std::to_string(count) + " " + what);
  };
  note(state().streams.size(), "streams");
  note(state().events.size(), "events");
  note(state().graphs.size(), "graphs");
  note(state().device_memory.size(), "device allocations");
  note(state().pinned_memory.size(), "pinned ranges");
  note(state().communicators, "communicators");
  note(context_stack().size(), "contexts left current");
  for (const CUctx_st& context : state().contexts) note(context.retained, "context references");
  return found;
}

}  // namespace cuda_double

using cuda_double::Call;
using cuda_double::context_stack;
using cuda_double::driver_call;
using cuda_double::releasing_call;
using cuda_double::state;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the declarations are NVIDIA's
CUresult cuInit(unsigned /*flags*/) {
  return driver_call("cuInit", [](Call&) { state().initialised = true; });
}

CUresult cuGetErrorName(CUresult result, const char** name) {
  switch (result) {
    case CUDA_ERROR_ILLEGAL_ADDRESS: *name = "CUDA_ERROR_ILLEGAL_ADDRESS"; return CUDA_SUCCESS;
    case CUDA_ERROR_INVALID_DEVICE: *name = "CUDA_ERROR_INVALID_DEVICE"; return CUDA_SUCCESS;
    case CUDA_ERROR_OUT_OF_MEMORY: *name = "CUDA_ERROR_OUT_OF_MEMORY"; return CUDA_SUCCESS;
    case CUDA_ERROR_NOT_SUPPORTED: *name = "CUDA_ERROR_NOT_SUPPORTED"; return CUDA_SUCCESS;
    default: *name = nullptr; return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDeviceGetCount(int* count) {
  return driver_call("cuDeviceGetCount", [&](Call&) { *count = state().settings.device_count; });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return driver_call("cuDeviceGet", [&](Call& call) {
    call.require(state().initialised, "called before cuInit");
    if (ordinal < 0 || ordinal >= state().settings.device_count) {
      throw cuda_double::Refusal{CUDA_ERROR_INVALID_DEVICE};
    }
    *device = ordinal;
  });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice /*device*/) {
  return driver_call("cuDeviceTotalMem", [&](Call&) { *bytes = state().settings.device_bytes; });
}

CUresult cuDeviceGetPCIBusId(char* id, int length, CUdevice device) {
  return driver_call("cuDeviceGetPCIBusId",
                     [&](Call&) { std::snprintf(id, length, "0000:E%d:00.0", device); });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return driver_call("cuDevicePrimaryCtxRetain", [&](Call&) {
    *context = &state().contexts.at(device);
    ++(*context)->retained;
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return releasing_call("cuDevicePrimaryCtxRelease", [&](Call& call) {
    CUctx_st& context = state().contexts.at(device);
    call.require(context.retained > 0, "released more often than retained");
    if (--context.retained > 0) return;
    const auto stream = std::move(context.null_stream);
    const auto per_thread_streams = std::exchange(context.per_thread_streams, {});
    call.lock.unlock();
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return driver_call("cuCtxPushCurrent", [&](Call& call) {
    call.require(context != nullptr && context->retained > 0, "not a live context");
    context_stack().push_back(context);
  });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return releasing_call("cuCtxPopCurrent", [&](Call& call) {
    call.require(!context_stack().empty(), "no current context");
    *context = context_stack().back();
    context_stack().pop_back();
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return driver_call("cuCtxGetCurrent", [&](Call&) {
    *context = context_stack().empty() ? nullptr : context_stack().back();
  });
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
