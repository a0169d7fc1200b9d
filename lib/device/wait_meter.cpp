#include "lib/device/wait_meter.h"

#include <algorithm>
#include <utility>

#include "lib/base/numbers.h"

namespace offstep::device {

std::optional<Holdup> WaitMeter::Totals::longest() const {
  constexpr double kNegligibleShare = 0.02;
  if (waited_seconds() <= kNegligibleShare * iteration_seconds) return std::nullopt;
  return static_cast<Holdup>(std::ranges::max_element(seconds) - seconds.begin());
}

void WaitMeter::start(Owner& owner) {
  owner_ = &owner;
  iteration_start_ = now_seconds();
}

void WaitMeter::begin() {
  if (owner_ == nullptr) return;
  idle_since_.reset();
  polled_at_ = now_seconds();
  owner_->mark_streams();
}

bool WaitMeter::poll() {
  if (owner_ == nullptr || idle_since_) return true;
  const double before = std::exchange(polled_at_, now_seconds());
  // They ran dry at some time between the two polls.
  if (owner_->have_streams_reached_marks()) idle_since_ = (before + polled_at_) / 2;
  return idle_since_.has_value();
}

void WaitMeter::end(Holdup holdup) {
  if (owner_ == nullptr || !poll() || !idle_since_) return;
  const double now = now_seconds();
  open_.seconds.at(static_cast<std::size_t>(holdup)) += now - *idle_since_;
  owner_->note_idle(holdup, *idle_since_, now);
}

void WaitMeter::end_iteration() {
  const double start = std::exchange(iteration_start_, now_seconds());
  last_ = std::exchange(open_, {});
  last_.iteration_seconds = iteration_start_ - start;
}

}  // namespace offstep::device
