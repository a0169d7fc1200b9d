#pragma once

#include <span>

#include "lib/engine/types.h"
#include "lib/host/limits.h"

namespace offstep {

// Throws unless the tensors' state fits, and then says which options would make it fit. Linux
// grants any mapping and kills the process later, so this has to be asked beforehand.
void require_room(std::span<const TensorSpec> tensors, const Options& options,
                  const host::FreeMemory& free, int ranks_on_machine = 1);

}  // namespace offstep
