#pragma once

#include "lib/engine/engine.h"

namespace offstep::bench {

// The memory traffic of an engine's first tensor's step with none of its arithmetic: the same
// arrays, pieces and threads. A tensor that is streamed in host memory has each piece copied down
// just before, and up just after, which is as kind to the caches as can be. A stepped tensor is
// left as it was.
class Roof {
 public:
  // Finds the prefetch distance that this machine's memory likes best.
  Roof(Engine& engine, const std::byte* gradient);

  double seconds() const { return seconds_at(prefetch_bytes_); }

 private:
  double seconds_at(std::int64_t prefetch_bytes) const;

  Engine& engine_;
  const std::byte* gradient_;
  std::int64_t prefetch_bytes_;
};

// What an update reads and writes, without any copies.
std::int64_t update_bytes(const Precision& precision, Format dtype, std::int64_t element_count);

}  // namespace offstep::bench
