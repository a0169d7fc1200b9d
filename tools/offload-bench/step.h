#pragma once

#include <cstdint>

namespace offstep::bench {

struct StepArguments {
  std::int64_t params = std::int64_t{1} << 27;
  int threads = 0;
  int repeats = 15;
  bool json = false;
};

// Times the in-place bf16 step beside the memory roof, and prints the result.
void run_step(const StepArguments& arguments);

}  // namespace offstep::bench
