// Lets step.py time the memory roof on its own tensors, between the optimizers' steps.
#include <cstdio>

#include "tools/offload-bench/roof.h"

struct OpenRoof {
  std::unique_ptr<offstep::Engine> engine;
  offstep::bench::Roof roof;
};

// For bf16 weights, with moments of this many bytes. Returns null on failure.
extern "C" OpenRoof* roof_open(std::byte* weights, const std::byte* gradient,
                               std::int64_t element_count, int threads, bool master_weights,
                               int moment_bytes) {
  using offstep::Format;
  const Format moments = moment_bytes == 4   ? Format::fp32
                         : moment_bytes == 2 ? Format::bf16
                                             : Format::int8;
  try {
    auto engine = std::make_unique<offstep::Engine>(
        offstep::Options{.master_weights = master_weights, .moments = moments, .threads = threads},
        nullptr);
    engine->set_group(0, {});
    const offstep::TensorSpec tensor{
        .name = "weights", .weights = weights, .element_count = element_count};
    engine->add_tensors({&tensor, 1});
    const offstep::bench::Roof roof(*engine, gradient);
    return new OpenRoof{std::move(engine), roof};
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return nullptr;
  }
}

extern "C" double roof_seconds(const OpenRoof* open) {
  return open->roof.seconds();
}

extern "C" void roof_close(const OpenRoof* open) {
  delete open;
}
