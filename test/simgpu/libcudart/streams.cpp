// Streams, events, and the host's waits for them.
#include "test/simgpu/libcudart/runtime.h"

using namespace simgpu;
using cuda_double::Mark;

std::atomic<std::int64_t> simgpu::host_waits;

namespace {

CUevent_st& event_of(const Call& call, cudaEvent_t event) {
  call.require(state().events.contains(event), "not a live event");
  return *event;
}

template <class Wait>
cudaError_t host_wait(const char* name, Wait wait) {
  ++host_waits;
  return waiting_call(name, [&](Call& call) {
    call.require_no_capture();
    wait(call);
    require_kernels_succeeded();
  });
}

void require_reached(const Mark& mark) {
  if (mark && !*mark) throw cuda_double::Refusal{CUDA_ERROR_NOT_READY};
}

}  // namespace

CUstream_st& simgpu::stream_of(const Call& call, cudaStream_t stream) {
  if (stream == nullptr || stream == cudaStreamLegacy) return call.stream(nullptr);
  call.require(state().streams.contains(stream), "not a live stream");
  return *stream;
}

void simgpu::drain_device(Call& call, CUcontext context) {
  std::vector<Mark> marks;
  const auto mark = [&](CUstream_st& stream) {
    if (stream.context != context || stream.capture || stream.is_idle()) return;
    stream.push({.reaches = marks.emplace_back(cuda_double::make_mark())});
  };
  if (context->null_stream) mark(*context->null_stream);
  for (auto& [handle, stream] : state().streams) mark(*stream);
  for (const Mark& one : marks) state().progress.wait(call.lock, [&] { return *one; });
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the declarations are NVIDIA's
cudaError_t cudaDeviceSynchronize() {
  return host_wait(__func__, [](Call& call) { drain_device(call, call.context()); });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -1;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return forward_to(cuStreamCreate, stream, flags);
}

// A priority is only a hint, and every simulated stream has a thread of its own.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamGetPriority(cudaStream_t /*stream*/, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const WithoutGil released;
  return forward_to(cuStreamDestroy, stream);
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  return host_wait(__func__, [&](Call& call) {
    CUstream_st& stream = stream_of(call, handle);
    call.require_not_captured(stream.capture);
    stream.drain(call.lock);
  });
}

// This lets go of the interpreter too, or a loop that polls would starve the kernels.
cudaError_t cudaStreamQuery(cudaStream_t handle) {
  return waiting_call(__func__, [&](Call& call) {
    const CUstream_st& stream = stream_of(call, handle);
    call.require_not_captured(stream.capture);
    if (!stream.is_idle()) throw cuda_double::Refusal{CUDA_ERROR_NOT_READY};
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return runtime_call(
      __func__, [&](Call& call) { call.wait(stream_of(call, stream), event_of(call, event)); });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  return forward_to(cuLaunchHostFunc, stream, function, argument);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return forward_to(cuEventCreate, event, flags);
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, 0);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return runtime_call(__func__, [&](Call& call) { state().events.erase(&event_of(call, event)); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return runtime_call(
      __func__, [&](Call& call) { call.record(event_of(call, event), stream_of(call, stream)); });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  if (flags == cudaEventRecordDefault) return cudaEventRecord(event, stream);
  simgpu_refuse("cudaEventRecordExternal");
  return note_error(CUDA_ERROR_NOT_SUPPORTED);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return runtime_call(__func__, [&](Call& call) {
    call.require_not_captured(event_of(call, event).capture);
    require_reached(event->mark);
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return host_wait(__func__, [&](Call& call) {
    call.require_not_captured(event_of(call, event).capture);
    if (const Mark mark = event->mark) state().progress.wait(call.lock, [&] { return *mark; });
  });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return runtime_call(__func__, [&](Call& call) {
    for (cudaEvent_t event : {start, end}) {
      call.require(event_of(call, event).mark != nullptr, "the event was never recorded");
      require_reached(event->mark);
    }
    *milliseconds = std::chrono::duration<float, std::milli>(**end->mark - **start->mark).count();
  });
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
