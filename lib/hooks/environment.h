#pragma once

#include "offstep/hooks.h"

namespace offstep::hooks {

// Overrides these with the variables that hooks.h lists. Throws on a value that makes no sense.
void apply_environment(offstep_hooks_config& hooks, offstep_config& engine);

}  // namespace offstep::hooks
