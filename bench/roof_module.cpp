// Lets step.py time the memory roof on its own tensors, between the optimizers' steps.
#include <cstdio>

#include "tools/offload-bench/roof.h"

using offstep::Engine;

// For bf16 weights, with moments of this many bytes. Returns null on failure.
extern "C" Engine* roof_open(std::byte* weights, std::int64_t element_count, int threads,
                             bool master_weights, int moment_bytes) {
  using offstep::Format;
  const Format moments = moment_bytes == 4   ? Format::fp32
                         : moment_bytes == 2 ? Format::bf16
                                             : Format::int8;
  try {
    auto engine = std::make_unique<Engine>(
        offstep::Options{.master_weights = master_weights, .moments = moments, .threads = threads},
        nullptr);
    engine->set_group(0, {});
    const offstep::TensorSpec tensor{
        .name = "weights", .weights = weights, .element_count = element_count};
    engine->add_tensors({&tensor, 1});
    return engine.release();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return nullptr;
  }
}

extern "C" double roof_seconds(Engine* engine, const std::byte* gradient) {
  return offstep::bench::roof_seconds(*engine, 0, gradient);
}

extern "C" void roof_close(Engine* engine) {
  delete engine;
}
