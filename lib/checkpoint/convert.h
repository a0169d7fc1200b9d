// Loads moments that cannot be copied as they are: those of another type, and int8 ones that were
// cut at other places, since their blocks start where each part does.
#pragma once

#include "lib/checkpoint/checkpoint.h"

namespace offstep::checkpoint {

bool needs_converting(const TensorRecord& saved, const HeldTensor& held, Array array);

// `takers` has the tensor that takes each of the manifest's. The shards must have been verified.
void convert_moments(const Path& folder, const Manifest& manifest,
                     std::span<HeldTensor* const> targets, int threads);

}  // namespace offstep::checkpoint
