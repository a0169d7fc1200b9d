#pragma once

#include <span>

#include "lib/plan/types.h"

namespace offstep {

// How much host memory this process may still take, and what sets that limit.
struct FreeMemory {
  std::int64_t bytes;
  const char* holder;  // "this machine" or "this cgroup"
};

// Throws unless the tensors' state fits, and then says which options would make it fit. Linux
// grants any mapping and kills the process later, so this has to be asked beforehand.
void require_room(std::span<const TensorSpec> tensors, const Options& options,
                  const FreeMemory& free, int ranks_on_machine = 1);

}  // namespace offstep
