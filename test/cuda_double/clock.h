// The time that simulated work takes.
#pragma once

#include <chrono>

namespace cuda_double {

// Real time, less the time for which any thread has stopped it. The simulator stops it while it
// works out a kernel on the CPU, so that a timed run does not count what no GPU would cost.
struct Clock {
  using duration = std::chrono::steady_clock::duration;
  using time_point = std::chrono::time_point<Clock, duration>;

  static time_point now();
  static void sleep_until(time_point time);
  static duration duration_of(double seconds);

  // Sets whether this thread stops the clock, and returns whether it did until now. It must not
  // wait for a stream meanwhile.
  static bool set_stopped(bool stopped);
};

// Stops the clock for this thread, or lets it run, until the end of a scope.
class ClockScope {
 public:
  explicit ClockScope(bool stopped) : was_stopped_(Clock::set_stopped(stopped)) {}
  ~ClockScope() { Clock::set_stopped(was_stopped_); }
  ClockScope(const ClockScope&) = delete;
  ClockScope& operator=(const ClockScope&) = delete;

 private:
  bool was_stopped_;
};

}  // namespace cuda_double
