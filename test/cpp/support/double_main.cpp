// Runs the tests on the double, and then fails if any broke a CUDA rule or leaked.
#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <cstdio>

#include "test/cuda_double/control.h"

int main(int argc, char** argv) {
  int result = doctest::Context(argc, argv).run();
  for (const auto& found : {cuda_double::take_violations(), cuda_double::leaks()}) {
    for (const std::string& line : found) {
      std::fprintf(stderr, "CUDA double: %s\n", line.c_str());
      result = 1;
    }
  }
  return result;
}
