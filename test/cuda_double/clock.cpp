#include "test/cuda_double/clock.h"

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

namespace cuda_double {
namespace {

using RealClock = std::chrono::steady_clock;

struct Stops {
  std::atomic<bool> any_yet = false;  // until then no lock is taken, which a fork could leave held
  std::mutex mutex;
  std::condition_variable ended;
  int thread_count = 0;
  RealClock::time_point since;
  Clock::duration lost{};
};

Stops& stops() {
  static auto* const only = new Stops;  // never destroyed, as streams may still be running
  return *only;
}

}  // namespace

Clock::time_point Clock::now() {
  Stops& all = stops();
  if (!all.any_yet) return time_point(RealClock::now().time_since_epoch());
  const std::lock_guard lock(all.mutex);
  const RealClock::time_point real = all.thread_count > 0 ? all.since : RealClock::now();
  return time_point(real.time_since_epoch() - all.lost);
}

void Clock::sleep_until(time_point time) {
  Stops& all = stops();
  while (now() < time) {
    if (all.any_yet) {
      std::unique_lock lock(all.mutex);
      // Not until it runs, since it may run only for moments, which would all be missed.
      if (all.thread_count > 0) all.ended.wait(lock);
    }
    std::this_thread::sleep_for(time - now());
  }
}

Clock::duration Clock::duration_of(double seconds) {
  return std::chrono::ceil<duration>(std::chrono::duration<double>(seconds));
}

bool Clock::set_stopped(bool stopped) {
  thread_local bool is_stopped = false;
  if (std::exchange(is_stopped, stopped) == stopped) return stopped;
  Stops& all = stops();
  all.any_yet = true;
  const std::lock_guard lock(all.mutex);
  if (stopped && all.thread_count++ == 0) all.since = RealClock::now();
  if (!stopped && --all.thread_count == 0) {
    all.lost += RealClock::now() - all.since;
    all.ended.notify_all();
  }
  return !stopped;
}

}  // namespace cuda_double
