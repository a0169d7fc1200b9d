// Decides which elements of a tensor this rank steps. Pure.
#pragma once

#include <vector>

#include "lib/plan/slices.h"

namespace offstep {

// Checks the sizes, and fills in what the caller left out. With a position among ranks, tensors
// that were given whole are sliced.
std::vector<TensorSpec> placed(std::span<const TensorSpec> specs, const Options& options,
                               std::optional<RankPosition> position);

}  // namespace offstep
