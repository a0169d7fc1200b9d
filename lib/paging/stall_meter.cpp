#include "lib/paging/stall_meter.h"

#include <utility>

namespace offstep::paging {

std::unique_ptr<device::Stopwatch> StallMeter::start(void* stream) {
  if (spare_.empty()) collect();
  if (spare_.empty()) spare_.push_back(device_.make_stopwatch());
  std::unique_ptr<device::Stopwatch> stopwatch = std::move(spare_.back());
  spare_.pop_back();
  stopwatch->start(stream);
  return stopwatch;
}

void StallMeter::stop(std::unique_ptr<device::Stopwatch> stopwatch, void* stream,
                      bool is_for_step) {
  stopwatch->stop(stream);
  running_.push_back({std::move(stopwatch), is_for_step});
}

void StallMeter::end_iteration() {
  running_.emplace_back();
  collect();
}

PagingWaits StallMeter::last_iteration() {
  collect();
  return last_;
}

void StallMeter::collect() {
  for (; !running_.empty(); running_.pop_front()) {
    Stall& oldest = running_.front();
    if (!oldest.stopwatch) {
      last_ = std::exchange(open_, {});
      continue;
    }
    const std::optional<double> seconds = oldest.stopwatch->seconds();
    if (!seconds) return;
    (oldest.is_for_step ? open_.for_steps : open_.for_link) += *seconds;
    total_seconds_ += *seconds;
    spare_.push_back(std::move(oldest.stopwatch));
  }
}

}  // namespace offstep::paging
