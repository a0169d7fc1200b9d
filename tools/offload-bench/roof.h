#pragma once

#include "lib/engine/engine.h"

namespace offstep::bench {

// Times the memory traffic of a default-precision step in place, with none of its arithmetic: the
// same arrays, cuts, threads and prefetching. It XORs the gradient into the weights and moments
// twice, which leaves them as they were, and returns the mean time of a pass.
double roof_seconds(Engine& engine, int index, const std::byte* gradient);

}  // namespace offstep::bench
