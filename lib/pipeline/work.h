// What a worker does to one piece.
#pragma once

#include "lib/pipeline/tensor.h"

namespace offstep {

// `staged` is where this piece's gradient was copied to, if not in the tensor's own array.
void work_on(const simd::Target& target, const Piece& piece, Work work, const std::byte* staged);

// Whether the tensor's moments are all zero, and large enough to hold its gradient meanwhile.
bool can_stash(const Tensor& tensor);

}  // namespace offstep
