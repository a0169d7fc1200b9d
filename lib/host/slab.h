#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <span>

namespace offstep::host {

// Zeroed memory on huge pages where the system has them. It is untouched, so that it can be bound
// to NUMA nodes first. A forked child does not inherit it, and so never makes the parent copy it.
class Slab {
 public:
  explicit Slab(std::int64_t bytes);
  ~Slab();
  Slab(const Slab&) = delete;
  Slab& operator=(const Slab&) = delete;

  std::span<std::byte> bytes() const { return bytes_; }

 private:
  std::span<std::byte> bytes_;
  pid_t owner_;
};

// False if reading the first or the last of these bytes is known to fault, as GPU memory does.
bool is_readable(const std::byte* memory, std::int64_t bytes);

}  // namespace offstep::host
