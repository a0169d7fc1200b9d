// The ways in which gradients reach the engine. Other code asks for a mode's properties, and never
// compares modes. A new mode is a row here, and a case in Engine::strategy_for.
#pragma once

#include <array>

#include "offstep/offstep.h"

namespace offstep {

enum class GradientMode { at_step, offloaded, step_in_backward };

// What memory planning, argument checks and the ranks need to know about one gradient mode.
struct GradientModeTraits {
  const char* option;  // the name of the flag that selects it; null for the default
  std::int32_t offstep_config::*flag;
  bool arrives_in_backward;  // through gradient_ready(), and not as an argument of step()
  bool sums_on_host;         // every tensor always has room for a sum over micro-batches
  bool steps_on_arrival;     // so an update may be in flight at any time during backward
};

// In the order of GradientMode. If a config sets several flags, the last row wins.
inline constexpr auto kGradientModes = std::to_array<GradientModeTraits>({
    {nullptr, nullptr, false, false, false},
    {"offload_gradients", &offstep_config::offload_gradients, true, true, false},
    {"step_in_backward", &offstep_config::step_in_backward, true, false, true},
});

}  // namespace offstep
