#include "test/cpp/support/caller.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>

namespace {

void must(CUresult result) {
  if (result != CUDA_SUCCESS) throw std::runtime_error("CUDA error " + std::to_string(result));
}

CUdeviceptr on_device(const std::byte* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

}  // namespace

// The context is current only inside Caller, so offstep cannot lean on it.
class Caller::Current {
 public:
  explicit Current(CUcontext context) : context_(context) { cuCtxPushCurrent(context_); }
  ~Current() { cuCtxPopCurrent(&context_); }

 private:
  CUcontext context_;
};

int gpu_count() {
  int count = 0;
  must(cuInit(0));
  must(cuDeviceGetCount(&count));
  return count;
}

Caller::Caller(int device, bool null_stream) : device_(device) {
  if (device == OFFSTEP_HOST) return;
  must(cuInit(0));
  must(cuDevicePrimaryCtxRetain(&context_, device));
  const Current current(context_);
  if (!null_stream) must(cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING));
}

Caller::~Caller() {
  if (context_ == nullptr) return;
  {
    const Current current(context_);
    cuStreamSynchronize(stream_);
    if (stream_ != nullptr) cuStreamDestroy(stream_);
    for (const CUdeviceptr memory : device_memory_) cuMemFree(memory);
    for (void* memory : pinned_memory_) cuMemFreeHost(memory);
  }
  cuDevicePrimaryCtxRelease(device_);
}

std::byte* Caller::allocate(std::size_t bytes) {
  if (bytes == 0) bytes = 1;
  if (context_ == nullptr) return host_memory_.emplace_back(bytes).data();
  const Current current(context_);
  must(cuMemAlloc(&device_memory_.emplace_back(), bytes));
  return std::bit_cast<std::byte*>(device_memory_.back());
}

// In large blocks, since pinning can make a real driver wait for every stream.
std::byte* Caller::scratch(std::size_t bytes) {
  if (bytes > scratch_left_) {
    scratch_left_ = std::max(bytes, std::size_t{8} << 20);
    must(cuMemHostAlloc(&pinned_memory_.emplace_back(), scratch_left_, 0));
    scratch_ = static_cast<std::byte*>(pinned_memory_.back());
  }
  scratch_left_ -= bytes;
  return std::exchange(scratch_, scratch_ + bytes);
}

void Caller::stall(int microseconds) {
  if (context_ == nullptr) return;
  const Current current(context_);
  const auto sleep = [](void* length) {
    std::this_thread::sleep_for(std::chrono::microseconds(*static_cast<int*>(length)));
  };
  must(cuLaunchHostFunc(stream_, sleep, &stalls_.emplace_back(microseconds)));
}

void Caller::write(std::byte* to, const Bytes& contents) {
  if (context_ == nullptr || contents.empty()) {
    std::ranges::copy(contents, to);
    return;
  }
  const Current current(context_);
  std::byte* from = scratch(contents.size());
  std::ranges::copy(contents, from);
  must(cuMemcpyHtoDAsync(on_device(to), from, contents.size(), stream_));
}

const std::byte* Caller::begin_read(const std::byte* from, std::size_t bytes) {
  if (context_ == nullptr || bytes == 0)
    return host_memory_.emplace_back(from, from + bytes).data();
  const Current current(context_);
  std::byte* to = scratch(bytes);
  must(cuMemcpyDtoHAsync(to, on_device(from), bytes, stream_));
  return to;
}

void Caller::begin_capture() {
  const Current current(context_);
  must(cuStreamBeginCapture(stream_, CU_STREAM_CAPTURE_MODE_GLOBAL));
}

void Caller::end_capture() {
  const Current current(context_);
  CUgraph graph = nullptr;
  must(cuStreamEndCapture(stream_, &graph));
  must(cuGraphDestroy(graph));
}

void Caller::finish() {
  if (context_ == nullptr) return;
  const Current current(context_);
  must(cuStreamSynchronize(stream_));
}

Caller::Bytes Caller::read(const std::byte* from, std::size_t bytes) {
  const std::byte* contents = begin_read(from, bytes);
  finish();
  return {contents, contents + bytes};
}
