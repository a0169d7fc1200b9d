#pragma once

#include <map>
#include <mutex>

#include "gpu/context.h"
#include "lib/device/device.h"

namespace offstep::gpu {

// Pins host memory for one GPU, and remembers which regions of it the driver accepted.
class Pinning {
 public:
  explicit Pinning(const Context& context) : context_(context) {}

  // Registers `memory`, which is whole pages, in regions from its start, as far as the driver lets.
  std::unique_ptr<device::Pin> pin(std::span<std::byte> memory);
  std::unique_ptr<device::Pin> pin_as_one(std::span<std::byte> memory);

  // The bytes from here to the end of their region, which one copy must not leave. 0 if not pinned.
  std::size_t bytes_pinned_at(const std::byte* memory) const;

 private:
  class Prefix;

  bool add_region(std::byte* start, std::size_t bytes);
  std::byte* remove_regions(std::byte* start, std::byte* end) noexcept;

  const Context& context_;
  mutable std::mutex mutex_;
  std::map<std::byte*, std::byte*, std::less<>> starts_by_end_;
};

}  // namespace offstep::gpu
