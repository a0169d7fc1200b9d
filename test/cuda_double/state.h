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
#include <optional>
#include <random>
#include <thread>

#include "test/cuda_double/clock.h"
#include "test/cuda_double/control.h"
#include "test/cuda_double/traffic.h"

namespace cuda_double {

using Lock = std::unique_lock<std::mutex>;

// Device memory, or pinned host memory.
struct Region {
  std::size_t bytes;
  CUcontext context;
  std::shared_ptr<std::byte> contents = {};  // of device memory, whose own addresses fault
  int copies_in_flight = 0;
};
using Regions = std::map<std::uintptr_t, std::shared_ptr<Region>>;

// The range that holds this address, or null.
Regions::value_type* region_at(Regions& regions, std::uintptr_t address);

// Gets its time when a stream reaches the point at which an event was recorded.
using Mark = std::shared_ptr<std::optional<Clock::time_point>>;
inline Mark make_mark() {
  return std::make_shared<Mark::element_type>();
}

struct Operation {
  std::function<void()> work = {};  // runs without the lock, unless the context is lost
  double seconds = 0;               // how long it takes, at least
  Crossing crossing = {};           // for which it waits its turn at the host's memory
  Mark awaits = {};
  Mark reaches = {};
  std::vector<std::shared_ptr<Region>> uses = {};
  Clock::time_point queued_at = {};
};

}  // namespace cuda_double

struct CUctx_st {
  int ordinal = 0;
  int retained = 0;
  bool lost = false;
  std::shared_ptr<CUstream_st> null_stream = {};
  std::map<std::thread::id, std::shared_ptr<CUstream_st>> per_thread_streams = {};
};

// What a stream was given while it was capturing, in an order in which it may be replayed.
struct CUgraph_st {
  std::uint64_t id;
  CUstream origin;
  bool restricts_all_threads;
  std::thread::id owner = std::this_thread::get_id();
  bool is_open = true, is_invalid = false;
  std::vector<cuda_double::Operation> operations = {};
};

struct CUevent_st {
  CUcontext context;
  bool blocks;
  cuda_double::Mark mark = {};
  std::shared_ptr<CUgraph_st> capture = {};  // in which it was last recorded
};

struct CUstream_st {
  CUstream_st(CUcontext context, std::uint64_t number);
  ~CUstream_st();  // without the lock; finishes the queue

  void push(cuda_double::Operation operation);
  void drain(cuda_double::Lock& lock);
  bool is_idle() const { return unfinished_ == 0; }

  CUcontext context;
  std::shared_ptr<CUgraph_st> capture;  // while set, it takes the operations instead

 private:
  void run();
  std::chrono::microseconds next_delay();

  std::uint64_t number_;
  std::optional<std::uint64_t> seed_;
  std::mt19937_64 random_;
  std::size_t unfinished_ = 0;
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
  bool forked = false;  // from a process that had a context, whose streams did not come along
  std::vector<std::string> violations;
  std::array<CUctx_st, kMostDevices> contexts{{{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}}};
  std::map<CUstream, std::shared_ptr<CUstream_st>> streams;
  std::map<CUevent, std::unique_ptr<CUevent_st>> events;
  std::map<CUgraph, std::shared_ptr<CUgraph_st>> graphs;
  Regions device_memory, pinned_memory;
  std::size_t communicators = 0;
  int collectives_in_flight[kMostDevices] = {};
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

  // The rules of graph capture. Breaking one also spoils the capture, as it does on a GPU.
  void record(CUevent_st& event, CUstream_st& stream) const;
  void wait(CUstream_st& stream, const CUevent_st& event) const;
  void require_not_captured(const std::shared_ptr<CUgraph_st>& capture) const;
  // For calls that wait or that manage memory, which a capture may forbid to every thread.
  void require_no_capture() const;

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

  bool is_on_device() const { return region && region->contents; }
};
// Where the contents of this device memory are. It must be of one allocation, and the current GPU.
Span on_device(const Call& call, CUdeviceptr address, std::size_t bytes);

std::size_t bytes_in(const Regions& regions, CUcontext context = nullptr);  // null: in all
// A rate of 0 takes no time.
double seconds_at(double bytes_per_second, std::size_t bytes);
// An operation that takes as long as this copy does, and as yet has no work.
Operation timed_copy(const Span& to, const Span& from, std::size_t bytes);

// Why this thread's last call was refused.
std::string& last_complaint();
std::vector<CUcontext>& context_stack();
bool& inside_host_function();

}  // namespace cuda_double
