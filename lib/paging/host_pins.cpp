#include "lib/paging/host_pins.h"

#include <unistd.h>

#include <algorithm>

namespace offstep::paging {
namespace {

// Data loaders, NCCL and the optimizer's landing buffers are slow or fail if they can pin nothing.
constexpr std::int64_t kMostSparedBytes = std::int64_t{1} << 30;

// A page that is shared with a neighbour could be pinned for only one of the two.
std::span<std::byte> whole_pages_in(std::span<std::byte> memory) {
  const auto page_bytes = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  void* start = memory.data();
  std::size_t bytes = memory.size();
  if (std::align(page_bytes, page_bytes, start, bytes) == nullptr) return {};
  return {static_cast<std::byte*>(start), bytes / page_bytes * page_bytes};
}

}  // namespace

void HostPins::add(int index, std::span<std::byte> memory, device::Stream& copies) {
  memory = whole_pages_in(memory);
  Entry& added = entries_.emplace_front(Entry{index, std::ssize(memory), nullptr});
  wanted_bytes_ += added.wanted_bytes;
  if (is_at_limit_ || memory.empty()) return;
  added.pin = device_.pin(memory);
  pinned_bytes_ += added.pin->bytes();
  if (added.pin->bytes() == added.wanted_bytes) return;
  is_at_limit_ = true;
  copies.synchronize();
  const std::int64_t kept = pinned_bytes_ - std::min(pinned_bytes_ / 8, kMostSparedBytes);
  for (auto entry = entries_.begin(); pinned_bytes_ > kept; ++entry) unpin(*entry);
}

void HostPins::remove(int index) {
  const auto entry = std::ranges::find(entries_, index, &Entry::index);
  if (entry == entries_.end()) return;
  unpin(*entry);
  wanted_bytes_ -= entry->wanted_bytes;
  entries_.erase(entry);
  is_at_limit_ = is_at_limit_ && !entries_.empty();
}

void HostPins::unpin(Entry& entry) {
  if (entry.pin) pinned_bytes_ -= entry.pin->bytes();
  entry.pin.reset();
}

}  // namespace offstep::paging
