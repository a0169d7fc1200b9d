// How a call of the simulated CUDA runtime reaches the double's state.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>

#include "test/simgpu/libcuda/process.h"

namespace simgpu {

using cuda_double::Call;
using cuda_double::Span;
using cuda_double::state;

// Returns the error, and keeps it for cudaGetLastError.
cudaError_t note_error(CUresult result);

// Like the real runtime, gives a thread that has no current context that of GPU 0.
CUresult ensure_context();

template <class Body>
cudaError_t runtime_call(const char* name, Body body) {
  const CUresult result = ensure_context();
  return note_error(result != CUDA_SUCCESS ? result : cuda_double::driver_call(name, body));
}

// For a driver call that does all the work.
template <class Function, class... Arguments>
cudaError_t forward_to(Function function, Arguments... arguments) {
  const CUresult result = ensure_context();
  return note_error(result != CUDA_SUCCESS ? result : function(arguments...));
}

// Kernels are Python, so whoever waits for a stream must let go of the interpreter's lock.
class WithoutGil {
 public:
  WithoutGil();
  ~WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  void* thread_ = nullptr;
};

template <class Body>
cudaError_t waiting_call(const char* name, Body body) {
  const WithoutGil released;
  const cuda_double::ClockScope running(false);
  return runtime_call(name, body);
}

// Counted for simgpu.control.
extern std::atomic<std::int64_t> host_waits, copies;

// Throws the error of a kernel that failed since the host last waited, if one did.
void require_kernels_succeeded();

// Unlike offstep, PyTorch may name a stream of a GPU that is not current.
CUstream_st& stream_of(const Call& call, cudaStream_t stream);
void drain_device(Call& call, CUcontext context);

// A span with no region is pageable host memory.
Span span_at(const Call& call, const void* pointer, std::size_t bytes);

}  // namespace simgpu
