#pragma once

#include <list>

#include "lib/device/device.h"

namespace offstep::paging {

// Pins weights one by one. At the system's limit it stops, and leaves some of that for others.
class HostPins {
 public:
  explicit HostPins(device::Device& device) : device_(device) {}

  // `copies` is the stream that may be reading memory which is already pinned.
  void add(int index, std::span<std::byte> memory, device::Stream& copies);
  void remove(int index);

  std::int64_t pinned_bytes() const { return pinned_bytes_; }
  std::int64_t refused_bytes() const { return wanted_bytes_ - pinned_bytes_; }

 private:
  struct Entry {
    int index;
    std::int64_t wanted_bytes;
    std::unique_ptr<device::Pin> pin;
  };

  void unpin(Entry& entry);

  device::Device& device_;
  std::list<Entry> entries_;  // the latest first
  std::int64_t wanted_bytes_ = 0, pinned_bytes_ = 0;
  bool is_at_limit_ = false;
};

}  // namespace offstep::paging
