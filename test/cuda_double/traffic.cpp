#include "test/cuda_double/traffic.h"

#include <utility>

#include "test/cuda_double/state.h"

namespace cuda_double {
namespace {

// A thread wakes this much early, and its last bytes move while it starts on its next ones.
// Otherwise each wake-up would leave the memory idle, as no prefetcher or DMA queue does.
constexpr double kWakeUpSeconds = 150e-6;

// Guarded by the double's lock.
struct Traffic {
  double bytes_per_second = 0;
  SharedBandwidth bandwidth{0};
  std::uint64_t epoch = 0;             // counts the changes of rate
  std::map<int, RecentPasses> caches;  // by flow
  std::int64_t bytes = 0;
  Clock::time_point start = Clock::now();
};

Traffic& traffic() {
  static auto* const only = new Traffic;  // never destroyed, as streams may still be running
  return *only;
}

double seconds_now() {
  return std::chrono::duration<double>(Clock::now() - traffic().start).count();
}

void move_bytes(Lock& lock, int flow, double most_bytes_per_second, std::size_t bytes) {
  Traffic& all = traffic();
  const double rate = state().settings.host_bytes_per_second;
  if (std::exchange(all.bytes_per_second, rate) != rate) {
    all.bandwidth = SharedBandwidth(rate);
    ++all.epoch;
  }
  all.bytes += static_cast<std::int64_t>(bytes);
  const double end =
      all.bandwidth.queue(flow, most_bytes_per_second, static_cast<double>(bytes), seconds_now());
  // A change of rate forgives what was queued.
  for (const std::uint64_t epoch = all.epoch; all.epoch == epoch;) {
    const double left = all.bandwidth.reached_at(flow, end) - kWakeUpSeconds - seconds_now();
    if (left <= 0) return;
    lock.unlock();
    Clock::sleep_until(Clock::now() + Clock::duration_of(left));
    lock.lock();
  }
}

}  // namespace

void cross_link(int device, const Crossing& crossing) {
  Lock lock(state().mutex);
  const double host = state().settings.host_bytes_per_second;
  const double link = state().settings.link_bytes_per_second;
  if (host == 0) return;
  move_bytes(lock, 2 * device + (crossing.to_host ? 1 : 0), link > 0 ? link : host, crossing.bytes);
  if (!crossing.to_host) return;
  for (auto& [flow, cache] : traffic().caches) cache.forget(crossing.host, crossing.bytes);
}

void pass_over(std::span<const Access> pass) {
  Lock lock(state().mutex);
  const double host = state().settings.host_bytes_per_second;
  if (host == 0) return;
  static int next_flow = 2 * kMostDevices;
  thread_local const int flow = next_flow++;
  if (const std::size_t bytes = traffic().caches[flow].traffic_of(pass))
    move_bytes(lock, flow, host, bytes);
}

std::int64_t host_traffic_bytes() {
  const Lock lock(state().mutex);
  return traffic().bytes;
}

}  // namespace cuda_double
