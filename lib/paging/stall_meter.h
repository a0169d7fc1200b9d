#pragma once

#include <deque>
#include <vector>

#include "lib/device/device.h"
#include "lib/plan/paged.h"

namespace offstep::paging {

// Adds up how long the caller's streams wait for weights. The device times each wait, since the
// caller's thread is usually far ahead of it.
class StallMeter {
 public:
  explicit StallMeter(device::Device& device) : device_(device) {}

  std::unique_ptr<device::Stopwatch> start(void* stream);
  void stop(std::unique_ptr<device::Stopwatch> stopwatch, void* stream, bool is_for_step);
  void end_iteration();
  // Of the last iteration whose waits are all over.
  PagingWaits last_iteration();
  double total_seconds() const { return total_seconds_; }

 private:
  // A wait or, with no stopwatch, the end of an iteration.
  struct Stall {
    std::unique_ptr<device::Stopwatch> stopwatch;
    bool is_for_step = false;
  };

  void collect();

  device::Device& device_;
  std::deque<Stall> running_;
  std::vector<std::unique_ptr<device::Stopwatch>> spare_;
  PagingWaits open_, last_;
  double total_seconds_ = 0;
};

}  // namespace offstep::paging
