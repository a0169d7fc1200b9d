// Measures how much memory slows the workers, which tells a bound by it from one by the cores.
#pragma once

#include "lib/pipeline/tensor.h"

namespace offstep {

// Updates the piece. Returns how many times as long that took as it would with the piece in the
// cache, or 0 if the piece cannot tell. Both are timed on this thread, one right after the other:
// cores differ, and one that is shared can halve its speed from one moment to the next.
double update_and_measure_slowdown(const simd::Target& target, const Piece& piece,
                                   const std::byte* staged);

}  // namespace offstep
