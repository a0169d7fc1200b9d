#include "lib/paging/use_order.h"

#include <algorithm>
#include <utility>

namespace offstep::paging {
namespace {

constexpr std::size_t kMostSkipped = 32;  // by a dropped layer, or by experts that got no token
constexpr std::size_t kMostLogged = std::size_t{1} << 19;

}  // namespace

void UseOrder::expect(int index) {
  if (has_begun_) return;
  append({index});
  pass_start_ = log_.size();
}

void UseOrder::note(int index) {
  if (std::exchange(has_begun_, true) && !log_.empty() && index == log_.back().index) {
    is_in_run_ = log_.back().repeats = true;
    return;
  }
  const std::size_t next = place_after(index);
  is_in_run_ = next > 0 && log_[next - 1].index == index && log_[next - 1].repeats;
  append({index});
  cursor_ = next;
  if (index == kEndOfPass) pass_start_ = log_.size();
  if (log_.size() > kMostLogged) forget_older_half();
}

// Where the cursor belongs after this use. An unknown use leaves it, as an extra expert's should.
std::size_t UseOrder::place_after(int index) const {
  const auto near = upcoming().first(std::min(kMostSkipped, upcoming().size()));
  if (const auto found = std::ranges::find(near, index, &Entry::index); found != near.end())
    return cursor_ + (found - near.begin()) + 1;
  if (log_.empty()) return 0;
  if (const auto pair = latest_pairs_.find({log_.back().index, index}); pair != latest_pairs_.end())
    return pair->second + 1;
  return index == kEndOfPass ? pass_start_ : cursor_;
}

// The log changes first, so that running out of memory leaves no place that is outside it.
void UseOrder::append(Entry entry) {
  log_.push_back(entry);
  remember(log_.size() - 1);
}

void UseOrder::remember(std::size_t place) {
  if (place > 0) latest_pairs_[{log_[place - 1].index, log_[place].index}] = place;
  places_[log_[place].index].push_back(place);
}

void UseOrder::forget_older_half() {
  const std::size_t half = log_.size() / 2;
  log_.erase(log_.begin(), log_.begin() + static_cast<std::ptrdiff_t>(half));
  cursor_ -= std::min(cursor_, half);
  pass_start_ -= std::min(pass_start_, half);
  places_.clear();
  latest_pairs_.clear();
  for (std::size_t place = 0; place < log_.size(); ++place) remember(place);
}

std::size_t UseOrder::distance(int index) const {
  if (is_in_run_ && index == log_.back().index) return 0;
  const auto places = places_.find(index);
  if (places == places_.end()) return kNever;
  const auto next = std::ranges::lower_bound(places->second, cursor_);
  return next != places->second.end() ? *next - cursor_ + 1 : kNever;
}

}  // namespace offstep::paging
