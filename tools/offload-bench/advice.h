// What a plan ends with: whether the job fits, and how to run it or what to change. Pure.
#pragma once

#include "tools/offload-bench/plan.h"

namespace offstep::bench {

std::string time_text(double seconds);
std::string ratio_text(const Row& row);

// The launcher's flags for the row to use, if any row fits.
std::optional<std::vector<std::string>> flags_of(const Plan& plan);
std::string verdict_of(const Plan& plan);

}  // namespace offstep::bench
