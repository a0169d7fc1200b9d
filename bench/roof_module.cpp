// Lets step.py time the memory roof on its own tensors, between the optimizers' steps.
#include <cstdio>

#include "tools/offload-bench/roof.h"

// Returns a negative time on failure.
extern "C" double roof_seconds(std::byte* weights, const std::byte* gradient,
                               std::int64_t element_count, int threads) {
  try {
    offstep::Engine engine({.threads = threads}, nullptr);
    engine.set_group(0, {});
    const offstep::TensorSpec tensor{
        .name = "weights", .weights = weights, .element_count = element_count};
    engine.add_tensors({&tensor, 1});
    return offstep::bench::roof_seconds(engine, 0, gradient);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return -1;
  }
}
