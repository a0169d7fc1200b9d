// Starts threads, in a process that may be at its limit of threads or of address space.
#pragma once

#include <sys/mman.h>

#include <future>
#include <optional>
#include <thread>
#include <utility>

#include "lib/base/error.h"
#include "lib/base/poll.h"
#include "lib/base/signals.h"

namespace offstep {

inline constexpr const char* kThreadLimits = "ulimit -u, ulimit -v and the cgroup's pids.max";

// Address space that is never touched, so that it is sure to be free once this lets go of it.
class SpareMemory {
 public:
  explicit SpareMemory(std::size_t bytes)
      : bytes_(bytes),
        start_(mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {}
  ~SpareMemory() { release(); }
  SpareMemory(const SpareMemory&) = delete;
  SpareMemory& operator=(const SpareMemory&) = delete;

  bool is_held() const { return start_ != MAP_FAILED; }
  void release() {
    if (is_held()) munmap(std::exchange(start_, MAP_FAILED), bytes_);
  }

 private:
  std::size_t bytes_;
  void* start_;
};

// Starts a named thread that never takes the process's signals, or returns nothing if the system
// has none to give. The body must not throw.
template <class Body>
std::optional<std::jthread> try_start_thread(const char* name, const Body& body) {
  // Two, since the thread's first malloc may take all that is free.
  SpareMemory for_throwing(std::size_t{1} << 20);
  SpareMemory for_body(std::size_t{8} << 20);
  if (!for_throwing.is_held() || !for_body.is_held()) return std::nullopt;
  try {
    std::promise<void> prepared;
    const std::future<void> is_prepared = prepared.get_future();
    const BlockSignals inherited;
    std::jthread thread([&, name, body, prepared = std::move(prepared)]() mutable {
      pthread_setname_np(pthread_self(), name);
      for_throwing.release();
      prepare_to_throw();
      for_body.release();
      prepared.set_value();
      body();
    });
    is_prepared.wait();  // the spare memory is on this stack
    return thread;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

// The same, for a thread that the work cannot do without.
template <class Body>
std::jthread start_thread(const char* name, const Body& body) {
  // A thread that has just been joined counts against the limits a little longer.
  constexpr double kPatienceSeconds = 0.1;
  std::optional<std::jthread> thread;
  poll(kPatienceSeconds, [&] { return (thread = try_start_thread(name, body)).has_value(); });
  if (!thread) fail(Fault::system, "cannot start the thread ", name, ". Check ", kThreadLimits);
  return std::move(*thread);
}

}  // namespace offstep
