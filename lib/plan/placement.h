// Decides which elements of a tensor this rank steps. Pure.
#pragma once

#include <vector>

#include "lib/plan/slices.h"

namespace offstep {

// Checks the sizes, and fills in what the caller left out. With a position among ranks, tensors
// that were given whole are sliced. `earlier_bytes` is the size of the tensors that came before.
std::vector<TensorSpec> placed(std::span<const TensorSpec> specs, const Options& options,
                               std::optional<RankPosition> position,
                               std::int64_t earlier_bytes = 0);

}  // namespace offstep
