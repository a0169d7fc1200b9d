// Steers the stand-in for libcuda.so.1, and reads what it has caught.
#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

namespace cuda_double {

inline constexpr int kMostDevices = 8;
inline constexpr std::size_t kNoLimit = std::numeric_limits<std::size_t>::max();

struct Settings {
  std::uint64_t seed = 0;
  int most_delay_microseconds = 300;  // each operation of a stream first waits up to this long
  double link_bytes_per_second = 0;   // each way; 0 is as fast as memcpy
  double host_bytes_per_second = 0;   // shared by copies and metered passes; 0 is no limit
  double gpu_bytes_per_second = 0;    // of a GPU's own memory; 0 is no limit
  double peer_bytes_per_second = 0;   // that a collective sends to other ranks; 0 is no limit
  bool moves_data = true;             // false: asynchronous copies take time but, like DMA, no CPU

  int device_count = 3;
  std::size_t device_bytes = 24'000'000'000;
  std::size_t most_pinned_bytes = kNoLimit;           // in all, as under Windows
  std::size_t largest_registration_bytes = kNoLimit;  // in one call, as with some drivers

  // Makes one call fail: the one with this number, from 1, among those named (or among all).
  std::int64_t failing_call = 0;
  std::string failing_name = {};
  bool failure_is_sticky = false;  // like a kernel's fault: the context is lost, and streams stop

  // NCCL loses this rank at its collective with this number, from 1. The others then hang, unless
  // they are told, in which case their collectives end with garbage and an asynchronous error.
  int lost_rank = -1;
  std::int64_t lost_at_collective = 0;
  bool loss_is_reported = false;
};

// Also revives lost contexts, and restarts the count of calls.
void configure(const Settings& settings);

bool failure_was_injected();

// Broken rules since the last call of this, and resources that are still held.
std::vector<std::string> take_violations();
std::vector<std::string> leaks();

}  // namespace cuda_double
