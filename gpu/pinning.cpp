#include "gpu/pinning.h"

#include <algorithm>
#include <atomic>

namespace offstep::gpu {
namespace {

// Some drivers refuse one large range, and Windows caps the total near half of RAM.
constexpr std::size_t kLargestRegionBytes = std::size_t{1} << 30;
constexpr std::size_t kSmallestRegionBytes = std::size_t{1} << 16;  // whole pages on any system
// Left free under such a cap, since data loaders and NCCL fail if they can pin nothing.
constexpr std::size_t kMostSparedBytes = std::size_t{256} << 20;

// Every GPU and optimizer is under the same cap, so none may take what an earlier one left free.
std::atomic<std::size_t> spared_bytes;
std::atomic<int> live_pins;

std::size_t whole_pages(std::size_t bytes) {
  return bytes / kSmallestRegionBytes * kSmallestRegionBytes;
}

}  // namespace

// Keeps pinned as much of the start of some memory as the driver allows.
class Pinning::Prefix final : public device::Pin {
 public:
  Prefix(Pinning& pinning, std::byte* start) : pinning_(pinning), start_(start), end_(start) {
    ++live_pins;
  }
  ~Prefix() override {
    pinning_.remove_regions(start_, end_);
    if (--live_pins == 0) spared_bytes = 0;
  }

  std::int64_t bytes() const override { return end_ - start_; }

  // A refused region is tried again at half its size. Returns false if even the smallest is
  // refused.
  bool grow_to(std::byte* end) {
    for (std::size_t most = kLargestRegionBytes; end_ < end;) {
      const std::size_t bytes = std::min<std::size_t>(most, end - end_);
      if (pinning_.add_region(end_, bytes)) {
        end_ += bytes;
      } else if ((most = whole_pages(bytes / 2)) == 0) {
        return false;
      }
    }
    return true;
  }

  void grow_at_once(std::size_t bytes) {
    if (pinning_.add_region(end_, bytes)) end_ += bytes;
  }

  void shrink_by(std::size_t bytes) {
    std::byte* const end = end_ - bytes;
    end_ = pinning_.remove_regions(end, end_);
    grow_to(end);
  }

 private:
  Pinning& pinning_;
  std::byte *start_, *end_;
};

std::unique_ptr<device::Pin> Pinning::pin(std::span<std::byte> memory) {
  auto prefix = std::make_unique<Prefix>(*this, memory.data());
  if (!prefix->grow_to(memory.data() + memory.size())) {
    const auto pinned = static_cast<std::size_t>(prefix->bytes());
    spared_bytes = std::clamp(whole_pages(pinned / 8), spared_bytes.load(), kMostSparedBytes);
    prefix->shrink_by(std::min(pinned, spared_bytes.load()));
  }
  return prefix;
}

std::unique_ptr<device::Pin> Pinning::pin_as_one(std::span<std::byte> memory) {
  auto prefix = std::make_unique<Prefix>(*this, memory.data());
  prefix->grow_at_once(memory.size());
  return prefix;
}

std::size_t Pinning::bytes_pinned_at(const std::byte* memory) const {
  const std::lock_guard lock(mutex_);
  const auto region = starts_by_end_.upper_bound(memory);
  return region != starts_by_end_.end() && region->second <= memory ? region->first - memory : 0;
}

bool Pinning::add_region(std::byte* start, std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  const auto region = starts_by_end_.emplace(start + bytes, start).first;
  if (context_.attempt(&Driver::cuMemHostRegister, start, bytes, 0U) == CUDA_SUCCESS) return true;
  starts_by_end_.erase(region);
  return false;
}

// Removes every region that has bytes in this range, and returns where the first of them began.
std::byte* Pinning::remove_regions(std::byte* start, std::byte* end) noexcept {
  const std::lock_guard lock(mutex_);
  auto region = starts_by_end_.upper_bound(start);
  while (region != starts_by_end_.end() && region->first <= end) {
    start = std::min(start, region->second);
    context_.attempt(&Driver::cuMemHostUnregister, region->second);
    region = starts_by_end_.erase(region);
  }
  return start;
}

}  // namespace offstep::gpu
