// The half of Pager that moves weights: uses, prefetching, and writes to the host's copy.
#include "lib/paging/pager.h"

#include <algorithm>
#include <utility>

#include "lib/base/error.h"

namespace offstep::paging {
namespace {

constexpr std::size_t kMostUsesAhead = 128;
// A prefetch lasts to the end of the next pass, so that one which no use follows frees its room.
constexpr int kPromisedPasses = 2;
// The distances of weights that UseOrder does not rank. Its own are moved up past them.
constexpr std::size_t kHeld = 0, kPromised = 1, kInRun = 2;

std::size_t past_unranked(std::size_t distance) {
  return distance == UseOrder::kNever ? distance : distance + kInRun;
}

}  // namespace

void Pager::prefetch(int index) {
  const Lock lock = enter();
  Weight& weight = at(index);
  if (memory_ == nullptr) take_memory(nullptr, default_bytes());
  if (!weight.offset && !place(weight, kInRun)) return;
  weight.promised_passes = kPromisedPasses;
  fetch(weight);
}

void Pager::acquire(Indices indices, void* stream, std::span<void*> pointers) {
  Lock lock = enter();
  wanted_.clear();
  for (const int index : indices) {
    Weight& weight = at(index);
    require_current(weight);
    if (std::ranges::find(wanted_, &weight) == wanted_.end()) wanted_.push_back(&weight);
  }
  device_->require_not_capturing(stream);
  if (memory_ == nullptr) take_memory(nullptr, default_bytes());

  for (const int index : indices) ++at(index).holds;
  try {
    make_room_for(wanted_);
    for (Weight* weight : wanted_) {
      stats_.misses += weight->copy == Copy::stale ? 1 : 0;
      weight->promised_passes = 0;
      order_.note(weight->index);
      fetch(*weight);
    }
    look_ahead();
    await_copies(lock, wanted_, stream);
  } catch (...) {
    if (!lock) lock.lock();
    for (const int index : indices) let_go(at(index));
    throw;
  }
  for (std::size_t i = 0; i < indices.size(); ++i)
    pointers[i] = memory_ + at(indices[i]).offset.value_or(0);
}

// The device's copy cannot be replaced while the caller has its pointer.
void Pager::require_current(const Weight& weight) {
  if (weight.is_handed_out && weight.copy != Copy::issued) {
    fail(Fault::invalid_state, weight.name,
         " has been stepped or edited since it was acquired. Release it first");
  }
}

// Each of them is held once already.
void Pager::make_room_for(std::span<Weight* const> weights) {
  const auto has_room = [&](Weight* weight) { return weight->offset || place(*weight, kPromised); };
  if (std::ranges::all_of(weights, has_room)) return;

  std::int64_t bytes = 0;
  std::string names;
  for (const Weight* weight : weights) {
    bytes += weight->room_bytes();
    names += text(names.empty() ? "" : ", ", weight->name);
  }
  if (bytes <= stats_.device_bytes) {
    // They may be in each other's way, so place them anew. One that is in use cannot move.
    for (auto next = placed_.begin(); next != placed_.end();) {
      if (Weight& other = *(next++)->second; !other.is_handed_out) evict(other);
    }
    std::vector<Weight*> largest_first(weights.begin(), weights.end());
    std::ranges::stable_sort(largest_first, std::greater(), &Weight::room_bytes);
    if (std::ranges::all_of(largest_first, has_room)) return;
  }
  const bool is_alone =
      std::ranges::none_of(placed_, [](const auto& entry) { return entry.second->is_handed_out; });
  fail(Fault::out_of_memory, "one operation needs ", bytes, " bytes of paged weights (", names,
       "), for which a budget of ", stats_.device_bytes, " bytes has no room",
       is_alone ? "" : " beside those that are acquired", ". Raise the budget");
}

bool Pager::place(Weight& weight, std::size_t least_distance) {
  occupants_.clear();
  for (const auto& [offset, other] : placed_) {
    const std::size_t distance = other->holds > 0 ? kHeld
                                 : other->promised_passes > 0
                                     ? kPromised
                                     : past_unranked(order_.distance(other->index));
    occupants_.push_back({offset, other->room_bytes(), distance});
  }
  const auto offset =
      choose_room(occupants_, stats_.device_bytes, weight.room_bytes(), least_distance);
  if (!offset) return false;
  for (auto next = placed_.lower_bound(*offset);
       next != placed_.end() && next->first < *offset + weight.room_bytes();) {
    evict(*(next++)->second);
  }
  placed_.emplace(*offset, &weight);
  weight.offset = offset;
  return true;
}

void Pager::evict(Weight& weight) {
  await_readers(weight);
  placed_.erase(weight.offset.value_or(0));
  weight.offset.reset();
  weight.copy = Copy::stale;
  weight.promised_passes = 0;
}

// The caller's kernels may still be reading the memory that the next copy overwrites.
void Pager::await_readers(Weight& weight) {
  if (weight.released_on) up_->wait(*weight.released);
  weight.released_on.reset();
}

// For a weight that has its room. If it is being written, the copy starts when that ends.
void Pager::fetch(Weight& weight) {
  if (weight.copy == Copy::issued || weight.is_handed_out) return;
  weight.copy = Copy::wanted;
  if (weight.writers > 0) return;
  await_readers(weight);
  weight.awaited_on.reset();
  try {
    up_->copy(memory_ + weight.offset.value_or(0), weight.host.data(), weight.host.size());
    up_->record(*weight.arrived);
  } catch (...) {
    ignoring_errors([&] { up_->synchronize(); });  // no event follows the part that was queued
    throw;
  }
  weight.copy = Copy::issued;
  stats_.bytes_to_device += std::ssize(weight.host);
}

// Waits until no copy reads the weight's host memory, as far as the device still answers.
void Pager::finish_copy(const Weight& weight) noexcept {
  if (!ignoring_errors([&] { weight.arrived->synchronize(); }))
    ignoring_errors([&] { up_->synchronize(); });
}

// Looking further than the default budget would evict what a larger one could have kept.
void Pager::look_ahead() {
  if (memory_ == nullptr) return;
  const auto upcoming = order_.upcoming();
  std::int64_t bytes = 0;
  for (std::size_t i = 0; i < std::min(upcoming.size(), kMostUsesAhead); ++i) {
    const auto found = weights_.find(upcoming[i].index);
    if (found == weights_.end() || order_.distance(found->first) != i + 1) continue;
    Weight& weight = *found->second;
    if (!weight.offset && !place(weight, past_unranked(i + 1) + 1)) return;
    fetch(weight);
    if ((bytes += weight.room_bytes()) >= default_bytes()) return;
  }
}

void Pager::await_copies(Lock& lock, std::span<Weight* const> weights, void* stream) {
  const auto is_issued = [](const Weight* weight) { return weight->copy == Copy::issued; };
  const auto is_awaited = [&](const Weight* weight) {
    return is_issued(weight) && weight->awaited_on == CallerStream{stream};
  };
  if (!std::ranges::all_of(weights, is_awaited)) {
    const bool is_for_step = !std::ranges::all_of(weights, is_issued);
    auto stopwatch = meter_.start(stream);
    // Meanwhile another thread may step one that is handed out, whose copy would never come.
    const auto is_settled = [&](const Weight* x) { return is_issued(x) || x->is_handed_out; };
    written_.wait(lock, [&] { return error_ || std::ranges::all_of(weights, is_settled); });
    if (error_) std::rethrow_exception(error_);
    for (const Weight* weight : weights) require_current(*weight);
    for (Weight* weight : weights) weight->is_handed_out = true;
    lock.unlock();  // the host backend makes this thread wait
    for (Weight* weight : weights) weight->arrived->hold_caller(stream);
    lock.lock();
    for (Weight* weight : weights) weight->awaited_on = CallerStream{stream};
    meter_.stop(std::move(stopwatch), stream, is_for_step);
  }
  for (Weight* weight : weights) weight->is_handed_out = true;
}

void Pager::release(Indices indices, void* stream) {
  const Lock lock(*mutex_);
  for (const int index : indices) {
    if (const Weight& weight = at(index); weight.holds < std::ranges::count(indices, index))
      fail(Fault::invalid_state, weight.name, " is not acquired");
  }
  try {
    device_->require_not_capturing(stream);
    mark_readers(indices, stream);
  } catch (const Error& error) {
    if (error.fault() != Fault::device) throw;
    // Nothing tells when these readers end, so no copy may start again.
    if (!error_) error_ = std::current_exception();
    for (const int index : indices) let_go(at(index));
    throw;
  }
  for (const int index : indices) let_go(at(index));
  quietly([&] { look_ahead(); });
}

void Pager::mark_readers(Indices indices, void* stream) {
  for (const int index : indices) {
    Weight& weight = at(index);
    // One event cannot follow two streams.
    if (weight.released_on != CallerStream{stream}) await_readers(weight);
    weight.released->record_on_caller(stream);
    weight.released_on = CallerStream{stream};
  }
}

void Pager::let_go(Weight& weight) {
  if (--weight.holds == 0) weight.is_handed_out = false;
}

void Pager::end_pass() {
  const Lock lock = enter();
  order_.note(UseOrder::kEndOfPass);
  for (const auto& [offset, weight] : placed_) {
    if (weight->promised_passes > 0) --weight->promised_passes;
  }
  if (std::exchange(is_stepped_in_pass_, false) || !is_ever_stepped_) meter_.end_iteration();
  look_ahead();
}

void Pager::before_host_use(int index, bool edits) {
  Lock lock(*mutex_);
  Weight& weight = at(index);
  if (edits && weight.copy == Copy::wanted) weight.copy = Copy::stale;
  written_.wait(lock, [&] { return weight.writers == 0; });
  if (!edits) return;
  weight.copy = Copy::stale;
  finish_copy(weight);  // a use that came before the edit must not see it
}

// Keeps an error for the next call that can report it.
template <class Action>
void Pager::quietly(Action action) noexcept {
  try {
    if (!error_) action();
  } catch (const std::exception&) {
    error_ = std::current_exception();
  }
}

void Pager::Weight::begin_write(int follows_device, std::optional<void*> follows) noexcept {
  Lock lock(*mutex);
  if (owner == nullptr) return;
  Pager& pager = *owner;
  ++writers;
  pager.is_ever_stepped_ = pager.is_stepped_in_pass_ = true;
  // Another thread may be in acquire(), which has yet to hand the weight out.
  const bool is_expected = (holds > 0 || promised_passes > 0) && !is_handed_out;
  copy = is_expected ? Copy::wanted : Copy::stale;
  pager.quietly([&] { pager.look_ahead(); });
  if (follows && follows_device == device && awaited_on == CallerStream{*follows}) return;
  lock.unlock();
  pager.finish_copy(*this);  // a use that came before the step must not see it
}

void Pager::Weight::end_write() noexcept {
  const Lock lock(*mutex);
  if (owner == nullptr) return;
  --writers;
  if (copy == Copy::wanted) owner->quietly([&] { owner->fetch(*this); });
  owner->written_.notify_all();
}

PagingWaits Pager::Weight::last_waits() {
  PagingWaits waits;
  const Lock lock(*mutex);
  if (owner != nullptr) ignoring_errors([&] { waits = owner->meter_.last_iteration(); });
  return waits;
}

}  // namespace offstep::paging
