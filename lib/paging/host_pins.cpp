#include "lib/paging/host_pins.h"

#include <unistd.h>

#include <algorithm>

namespace offstep::paging {
namespace {

// Data loaders, NCCL and the optimizer's landing buffers are slow or fail if they can pin nothing.
constexpr std::int64_t kMostSparedBytes = std::int64_t{1} << 30;

// Some drivers refuse a larger range, however much they would still pin.
constexpr std::int64_t kSurelyPinnedBytes = std::int64_t{1} << 30;

// A page that two weights share can be pinned for only one, which is one that starts a page.
std::span<std::byte> pages_of(std::span<std::byte> memory) {
  const auto page_bytes = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  if (reinterpret_cast<std::uintptr_t>(memory.data()) % page_bytes == 0)
    return {memory.data(), (memory.size() + page_bytes - 1) / page_bytes * page_bytes};
  void* start = memory.data();
  std::size_t bytes = memory.size();
  if (std::align(page_bytes, page_bytes, start, bytes) == nullptr) return {};
  return {static_cast<std::byte*>(start), bytes / page_bytes * page_bytes};
}

}  // namespace

void HostPins::add(int index, std::span<std::byte> memory, device::Stream& copies) {
  memory = pages_of(memory);
  Entry& added = entries_.emplace_front(Entry{index, std::ssize(memory), nullptr});
  wanted_bytes_ += added.wanted_bytes;
  if (is_at_limit_ || memory.empty()) return;
  added.pin = device_.pin_as_one(memory);
  pinned_bytes_ += added.pin->bytes();
  if (added.pin->bytes() == added.wanted_bytes || added.wanted_bytes > kSurelyPinnedBytes) return;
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
