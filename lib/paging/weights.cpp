// The half of Pager that keeps the list of weights, and the device's memory.
#include <unistd.h>

#include <algorithm>
#include <atomic>

#include "lib/base/error.h"
#include "lib/base/numbers.h"
#include "lib/host/slab.h"
#include "lib/paging/pager.h"
#include "lib/plan/types.h"

namespace offstep::paging {

class Pager::Directory {
 public:
  const pid_t process = getpid();

  std::shared_ptr<Weight> overlapping(std::span<const std::byte> host) {
    const Lock lock(mutex_);
    return overlapping_while_locked(host);
  }

  void add(const std::shared_ptr<Weight>& weight) {
    const Lock lock(mutex_);
    if (const auto other = overlapping_while_locked(weight->host)) {
      fail(Fault::invalid_argument, weight->name, " and ", other->name,
           ", which is paged already, overlap in memory. Tied weights must be added once");
    }
    by_end_.emplace(key_of(weight->host.data() + weight->host.size()), weight);
  }

  void remove(const Weight& weight) {
    const Lock lock(mutex_);
    by_end_.erase(key_of(weight.host.data() + weight.host.size()));
  }

 private:
  static std::uintptr_t key_of(const std::byte* address) {
    return reinterpret_cast<std::uintptr_t>(address);
  }

  std::shared_ptr<Weight> overlapping_while_locked(std::span<const std::byte> host) const {
    const auto next = by_end_.upper_bound(key_of(host.data()));
    const bool overlaps = !host.empty() && next != by_end_.end() &&
                          key_of(next->second->host.data()) < key_of(host.data() + host.size());
    return overlaps ? next->second : nullptr;
  }

  std::mutex mutex_;
  std::map<std::uintptr_t, std::shared_ptr<Weight>> by_end_;
};

// Never destroyed, since a pager may outlive the static objects. A forked child makes its own: it
// may have other things at its parent's addresses, and the parent's mutex may have been locked.
Pager::Directory& Pager::directory() {
  static std::atomic<Directory*> latest = nullptr;
  Directory* found = latest;
  if (found != nullptr && found->process == getpid()) return *found;
  auto made = std::make_unique<Directory>();
  return latest.compare_exchange_strong(found, made.get()) ? *made.release() : *found;
}

Pager::Pager(int device_number, std::unique_ptr<device::Device> device)
    : device_number_(device_number),
      device_(std::move(device)),
      up_(device_->make_stream(device::Direction::to_device)) {}

Pager::~Pager() {
  Lock lock(*mutex_);
  while (!weights_.empty()) remove(lock, *weights_.rbegin()->second);
  ignoring_errors([&] { drop_memory(); });
}

std::shared_ptr<PagedWeight> Pager::find(const std::string& name, int device,
                                         std::span<const std::byte> host) {
  const std::shared_ptr<Weight> weight = directory().overlapping(host);
  if (!weight) return nullptr;
  if (weight->host.data() != host.data() || weight->host.size() < host.size()) {
    fail(Fault::invalid_argument, name, " overlaps the paged weight ", weight->name,
         ", but is not that weight. Give the pager each tensor on its own");
  }
  if (weight->device != device) {
    fail(Fault::invalid_argument, name, " is paged to device ", weight->device,
         ", so that must be its device here too, and not ", device);
  }
  return weight;
}

std::shared_ptr<PagedWeight> Pager::Weight::successor() noexcept {
  return pager() == nullptr ? directory().overlapping(host) : nullptr;
}

const void* Pager::Weight::pager() const {
  const Lock lock(*mutex);
  return owner;
}

std::int64_t Pager::Weight::room_bytes() const {
  return round_up(std::ssize(host), kPagedAlignmentBytes);
}

Pager::Lock Pager::enter() {
  Lock lock(*mutex_);
  if (error_) std::rethrow_exception(error_);
  return lock;
}

Pager::Weight& Pager::at(int index) {
  const auto found = weights_.find(index);
  if (found == weights_.end()) fail(Fault::invalid_argument, "no paged weight has index ", index);
  return *found->second;
}

void Pager::add(int index, std::string name, std::span<std::byte> host, bool pins) {
  const Lock lock = enter();
  if (index < 0 || weights_.contains(index)) {
    fail(Fault::invalid_argument, name, " has index ", index, ", which is ",
         index < 0 ? "negative" : "taken");
  }
  if (!host::is_readable(host.data(), std::ssize(host)))
    fail(Fault::invalid_argument, name, " is not all in host memory");
  const auto weight = std::make_shared<Weight>();
  weight->mutex = mutex_;
  weight->owner = this;
  weight->index = index;
  weight->device = device_number_;
  weight->name = std::move(name);
  weight->host = host;
  weight->arrived = device_->make_event();
  weight->released = device_->make_event();
  directory().add(weight);
  try {
    if (pins && device_number_ != OFFSTEP_HOST) pins_.add(index, host, *up_);
    order_.expect(index);
    weights_.emplace(index, weight);
  } catch (...) {
    forget(*weight);
    throw;
  }
  stats_.host_bytes += std::ssize(host);
  default_bytes_.reset();
}

void Pager::remove(int index) {
  Lock lock(*mutex_);
  Weight& weight = at(index);
  if (weight.holds > 0) fail(Fault::invalid_state, weight.name, " is acquired. Release it first");
  remove(lock, weight);
}

void Pager::remove(Lock& lock, Weight& weight) {
  if (weight.copy == Copy::wanted) weight.copy = Copy::stale;
  written_.wait(lock, [&] { return weight.writers == 0; });
  if (weight.offset) placed_.erase(*weight.offset);
  // The copy stream takes over the wait for the weight's readers, or else this thread does.
  if (!ignoring_errors([&] { await_readers(weight); }))
    ignoring_errors([&] { weight.released->synchronize(); });
  finish_copy(weight);  // the caller may free the memory that it reads
  stats_.host_bytes -= std::ssize(weight.host);
  default_bytes_.reset();
  forget(weight);
  weights_.erase(int{weight.index});
}

// Leaves the weight nothing of the device's, which it may outlive.
void Pager::forget(Weight& weight) {
  weight.owner = nullptr;
  weight.arrived.reset();
  weight.released.reset();
  pins_.remove(weight.index);
  directory().remove(weight);
}

void Pager::set_memory(std::byte* memory, std::int64_t bytes) {
  const Lock lock = enter();
  if (bytes < 0 || bytes > kMaxElements)
    fail(Fault::invalid_argument, "the pager's budget cannot be ", bytes, " bytes");
  const char* fault = memory != nullptr && bytes > 0 ? device_->fault_in(memory, bytes) : nullptr;
  if (fault != nullptr) {
    fail(Fault::invalid_argument, "the pager's memory should be on GPU ", device_number_, ", but ",
         fault);
  }
  if (device_number_ == OFFSTEP_HOST && memory != nullptr && bytes > 0 &&
      !host::is_readable(memory, bytes)) {
    fail(Fault::invalid_argument, "the pager's memory is not all in host memory");
  }
  for (const auto& [offset, weight] : placed_) {
    if (weight->holds > 0)
      fail(Fault::invalid_state, "cannot change the budget while ", weight->name, " is acquired");
  }
  drop_memory();
  take_memory(memory, bytes);
}

void Pager::drop_memory() {
  while (!placed_.empty()) evict(*placed_.begin()->second);
  up_->synchronize();  // which by now follows every copy, and every reader
  own_memory_.reset();
  memory_ = nullptr;
  stats_.device_bytes = 0;
}

void Pager::take_memory(std::byte* memory, std::int64_t bytes) {
  if (bytes == 0) return;
  if (memory == nullptr) own_memory_ = device_->allocate(bytes);
  memory_ = memory != nullptr ? memory : own_memory_.get();
  stats_.device_bytes = bytes;
  stats_.peak_device_bytes = std::max(stats_.peak_device_bytes, bytes);
}

std::int64_t Pager::default_bytes() {
  if (!default_bytes_) {
    std::vector<std::int64_t> sizes;
    sizes.reserve(weights_.size());
    for (const auto& [index, weight] : weights_) sizes.push_back(std::ssize(weight->host));
    default_bytes_ = default_paging_bytes(sizes);
  }
  return *default_bytes_;
}

offstep_pager_stats Pager::stats() {
  const Lock lock(*mutex_);
  offstep_pager_stats stats = stats_;
  stats.size = sizeof stats;
  stats.pinned_bytes = pins_.pinned_bytes();
  stats.unpinnable_bytes = pins_.refused_bytes();
  stats.default_bytes = default_bytes();
  ignoring_errors([&] {
    const PagingWaits waits = meter_.last_iteration();
    stats.waited_seconds = waits.for_steps + waits.for_link;
    stats.total_waited_seconds = meter_.total_seconds();
  });
  return stats;
}

}  // namespace offstep::paging
