// Runs the tests on a real driver. Making a context takes up to a second, so each is made once.
#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <cstdio>

#include "test/cpp/support/caller.h"

int main(int argc, char** argv) {
  try {
    std::deque<Caller> contexts;
    for (int gpu = 0; gpu < gpu_count(); ++gpu) contexts.emplace_back(gpu);
    return doctest::Context(argc, argv).run();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "cannot open the GPUs: %s\n", error.what());
    return 1;
  }
}
