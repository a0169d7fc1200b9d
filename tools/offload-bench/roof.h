#pragma once

#include "lib/engine/engine.h"

namespace offstep::bench {

// Times the memory traffic of one tensor's step with none of its arithmetic: the same arrays, cuts
// and threads. A tensor that is streamed in host memory has each cut copied down just before, and
// up just after, which is as kind to the caches as can be. A stepped tensor is left as it was.
double roof_seconds(Engine& engine, int index, const std::byte* gradient);

// What an update reads and writes, without any copies.
std::int64_t update_bytes(const Precision& precision, Format dtype, std::int64_t element_count);

}  // namespace offstep::bench
