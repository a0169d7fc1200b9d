// The half of Pager that moves weights: uses, prefetching, and writes to the host's copy.
#include "lib/paging/pager.h"

#include <algorithm>
#include <utility>

#include "lib/base/error.h"

namespace offstep::paging {
namespace {

constexpr std::size_t kMostUsesAhead = 128;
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
  weight.is_promised = true;
  fetch(weight);
}

void Pager::acquire(Indices indices, void* stream, std::span<void*> pointers) {
  Lock lock = enter();
  wanted_.clear();
  for (const int index : indices) {
    Weight& weight = at(index);
    if (weight.is_handed_out && weight.copy != Copy::issued) {
      fail(Fault::invalid_state, weight.name,
           " has been stepped or edited since it was acquired. Release it first");
    }
    if (std::ranges::find(wanted_, &weight) == wanted_.end()) wanted_.push_back(&weight);
  }
  device_->require_not_capturing(stream);
  if (memory_ == nullptr) take_memory(nullptr, default_bytes());

  for (const int index : indices) ++at(index).holds;
  try {
    make_room_for(wanted_);
    for (Weight* weight : wanted_) {
      stats_.misses += weight->copy == Copy::stale ? 1 : 0;
      weight->is_promised = false;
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

// Each of them is held once already.
void Pager::make_room_for(std::span<Weight* const> weights) {
  const auto has_room = [&](Weight* weight) { return weight->offset || place(*weight, kPromised); };
  if (std::ranges::all_of(weights, has_room)) return;

  // They may be in each other's way, so put them end to end. One that is in use cannot move.
  const bool is_alone =
      std::ranges::none_of(placed_, [](const auto& entry) { return entry.second->is_handed_out; });
  std::int64_t bytes = 0;
  std::string names;
  for (const Weight* weight : weights) {
    bytes += weight->room_bytes();
    names += text(names.empty() ? "" : ", ", weight->name);
  }
  if (is_alone && bytes <= stats_.device_bytes) {
    while (!placed_.empty()) evict(*placed_.begin()->second);
    if (std::ranges::all_of(weights, has_room)) return;
  }
  fail(Fault::out_of_memory, "one operation needs ", bytes, " bytes of paged weights (", names,
       "), for which a budget of ", stats_.device_bytes, " bytes has no room",
       is_alone ? "" : " beside those that are acquired", ". Raise the budget");
}

bool Pager::place(Weight& weight, std::size_t least_distance) {
  occupants_.clear();
  for (const auto& [offset, other] : placed_) {
    const std::size_t distance = other->holds > 0 ? kHeld
                                 : other->is_promised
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
  weight.is_promised = false;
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
  up_->copy(memory_ + weight.offset.value_or(0), weight.host.data(), weight.host.size());
  up_->record(*weight.arrived);
  weight.copy = Copy::issued;
  stats_.bytes_to_device += std::ssize(weight.host);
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
    return is_issued(weight) && weight->awaited_on == stream;
  };
  if (!std::ranges::all_of(weights, is_awaited)) {
    const bool is_for_step = !std::ranges::all_of(weights, is_issued);
    auto stopwatch = meter_.start(stream);
    written_.wait(lock, [&] { return error_ || std::ranges::all_of(weights, is_issued); });
    if (error_) std::rethrow_exception(error_);
    for (Weight* weight : weights) weight->is_handed_out = true;
    lock.unlock();  // the host backend makes this thread wait
    for (Weight* weight : weights) weight->arrived->hold_caller(stream);
    lock.lock();
    for (Weight* weight : weights) weight->awaited_on = stream;
    meter_.stop(std::move(stopwatch), stream, is_for_step);
  }
  for (Weight* weight : weights) weight->is_handed_out = true;
}

void Pager::release(Indices indices, void* stream) {
  const Lock lock(mutex_);
  for (const int index : indices) {
    if (const Weight& weight = at(index); weight.holds < std::ranges::count(indices, index))
      fail(Fault::invalid_state, weight.name, " is not acquired");
  }
  for (const int index : indices) {
    Weight& weight = at(index);
    if (weight.released_on != stream) await_readers(weight);  // one event cannot follow two streams
    weight.released->record_on_caller(stream);
    weight.released_on = stream;
  }
  for (const int index : indices) let_go(at(index));
  quietly([&] { look_ahead(); });
}

void Pager::let_go(Weight& weight) {
  if (--weight.holds == 0) weight.is_handed_out = false;
}

void Pager::end_pass() {
  const Lock lock = enter();
  order_.note(UseOrder::kEndOfPass);
  if (std::exchange(is_stepped_in_pass_, false) || !is_ever_stepped_) meter_.end_iteration();
  look_ahead();
}

void Pager::before_host_use(int index, bool edits) {
  Lock lock(mutex_);
  Weight& weight = at(index);
  if (edits && weight.copy == Copy::wanted) weight.copy = Copy::stale;
  written_.wait(lock, [&] { return weight.writers == 0; });
  if (!edits) return;
  weight.copy = Copy::stale;
  weight.arrived->synchronize();  // a use that came before the edit must not see it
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

void Pager::Weight::begin_write(std::optional<void*> follows) noexcept {
  const std::shared_ptr<Pager> alive = owner.lock();
  if (!alive) return;
  Lock lock(alive->mutex_);
  if (is_removed) return;
  ++writers;
  alive->is_ever_stepped_ = alive->is_stepped_in_pass_ = true;
  // Another thread may be in acquire(), which has yet to hand the weight out.
  copy = holds > 0 && !is_handed_out ? Copy::wanted : Copy::stale;
  alive->quietly([&] { alive->look_ahead(); });
  if (follows && awaited_on == follows) return;
  lock.unlock();
  try {
    arrived->synchronize();  // a use that came before the step must not see it
  } catch (const std::exception&) {
    lock.lock();
    alive->error_ = std::current_exception();
  }
}

void Pager::Weight::end_write() noexcept {
  const std::shared_ptr<Pager> alive = owner.lock();
  if (!alive) return;
  const Lock lock(alive->mutex_);
  if (is_removed) return;
  --writers;
  if (copy == Copy::wanted) alive->quietly([&] { alive->fetch(*this); });
  alive->written_.notify_all();
}

PagingWaits Pager::Weight::last_waits() {
  PagingWaits waits;
  if (const std::shared_ptr<Pager> alive = owner.lock()) {
    const Lock lock(alive->mutex_);
    alive->quietly([&] { waits = alive->meter_.last_iteration(); });
  }
  return waits;
}

}  // namespace offstep::paging
