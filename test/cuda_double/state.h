// The double's bookkeeping. One lock guards all of it.
#pragma once

#include <cuda.h>

#include <array>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <thread>

#include "test/cuda_double/control.h"

namespace cuda_double {

using Lock = std::unique_lock<std::mutex>;
using Clock = std::chrono::steady_clock;

// Device memory, or pinned host memory.
struct Region {
  std::size_t bytes;
  CUcontext context;
  std::vector<std::byte> contents = {};  // of device memory, whose own addresses fault
  int copies_in_flight = 0;
};
using Regions = std::map<std::uintptr_t, std::shared_ptr<Region>>;

// Set when a stream reaches the point at which an event was recorded.
using Mark = std::shared_ptr<bool>;

struct Operation {
  std::function<void()> work = {};  // runs without the lock, unless the context is lost
  double seconds = 0;               // how long it takes, at least
  Mark awaits = {};
  Mark reaches = {};
  std::vector<std::shared_ptr<Region>> uses = {};
};

}  // namespace cuda_double

struct CUctx_st {
  int ordinal = 0;
  int retained = 0;
  bool lost = false;
  std::shared_ptr<CUstream_st> null_stream = {};
};

struct CUevent_st {
  CUcontext context;
  bool blocks;
  cuda_double::Mark mark = {};
};

struct CUstream_st {
  CUstream_st(CUcontext context, std::uint64_t seed);
  ~CUstream_st();  // without the lock; finishes the queue

  void push(cuda_double::Operation operation);
  void drain(cuda_double::Lock& lock);

  CUcontext context;

 private:
  void run();

  std::mt19937_64 random_;
  std::deque<cuda_double::Operation> queue_;
  std::condition_variable wake_;
  bool closing_ = false;
  std::thread thread_;
};

namespace cuda_double {

struct State {
  std::mutex mutex;
  std::condition_variable progress;
  Settings settings;
  std::int64_t matching_calls = 0;
  std::uint64_t streams_made = 0;
  bool initialised = false;
  std::vector<std::string> violations;
  std::array<CUctx_st, kDeviceCount> contexts{{{0}, {1}, {2}}};
  std::map<CUstream, std::shared_ptr<CUstream_st>> streams;
  std::map<CUevent, std::unique_ptr<CUevent_st>> events;
  Regions device_memory, pinned_memory;
  std::size_t communicators = 0;
  int collectives_in_flight[kDeviceCount] = {};
};
State& state();

// Thrown inside a call, to return this result.
struct Refusal {
  CUresult result;
};

// One driver call: holds the lock, counts, and applies the rules that hold for every call.
class Call {
 public:
  explicit Call(const char* name);

  // Throws the injected or sticky error, if any. Calls that release something do so first.
  void fail_if_told() const;
  [[noreturn]] void violation(const std::string& what,
                              CUresult result = CUDA_ERROR_INVALID_VALUE) const;
  void require(bool holds, const char* what) const;

  CUcontext context() const;
  CUstream_st& stream(CUstream handle) const;
  CUevent_st& event(CUevent handle) const;

  Lock lock;

 private:
  const char* name_;
  bool injected_ = false;
};

template <class Body>
CUresult releasing_call(const char* name, Body body) {
  try {
    Call call(name);
    body(call);
    if (!call.lock) call.lock.lock();
    call.fail_if_told();
    return CUDA_SUCCESS;
  } catch (const Refusal& refusal) {
    return refusal.result;
  }
}

template <class Body>
CUresult driver_call(const char* name, Body body) {
  return releasing_call(name, [&](Call& call) {
    call.fail_if_told();
    body(call);
  });
}

struct Span {
  std::shared_ptr<Region> region;
  std::byte* data;
};
// Where the contents of this device memory are. It must be of one allocation, and the current GPU.
Span on_device(const Call& call, CUdeviceptr address, std::size_t bytes);

std::vector<CUcontext>& context_stack();
bool& inside_host_function();

}  // namespace cuda_double
