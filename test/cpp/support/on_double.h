// For tests that steer the CUDA double, and so cannot run on a real driver.
#pragma once

#include "test/cpp/support/trainer.h"
#include "test/cuda_double/control.h"

// Settings last as long as the process, and must not reach the next test.
struct RestoreSettings {
  ~RestoreSettings() { cuda_double::configure({}); }
};

inline std::string joined(const std::vector<std::string>& lines) {
  std::string all;
  for (const std::string& line : lines) all += line + "\n";
  return all;
}

// Fails the test unless the GPU was left clean: no rule broken, and nothing leaked.
inline void require_clean() {
  REQUIRE(joined(cuda_double::take_violations()) == "");
  REQUIRE(joined(cuda_double::leaks()) == "");
}
