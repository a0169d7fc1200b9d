// Times the passes over gradients that come before a step, each beside its own memory roof.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <limits>
#include <map>

#include "bench/timing.h"
#include "lib/engine/engine.h"
#include "tools/offload-bench/over_pieces.h"
#include "tools/offload-bench/report.h"

namespace {

using namespace offstep;
using bench::median;
using bench::seconds_of;

constexpr std::int64_t kParams = std::int64_t{1} << 27;
constexpr int kRounds = 21;

// Reads every cache line of the gradient, and may dirty each of its sum.
double roof_seconds(Engine& engine, const std::byte* gradient, bool adds, std::int64_t ahead) {
  return bench::seconds_over_pieces(engine, [=](const Piece& piece) {
    const std::byte* from = gradient + piece.tensor->spec.caller_offset(piece.first);
    std::byte* sum = adds ? piece.host(kGradient) : nullptr;
    const std::int64_t bytes = piece.bytes();
    for (std::int64_t at = 0; at < bytes; at += 64) {
      __builtin_prefetch(from + at + ahead);
      static_cast<void>(*static_cast<const volatile std::byte*>(from + at));
      if (sum == nullptr) continue;
      __builtin_prefetch(sum + at + ahead);
      volatile std::byte& first = sum[at];
      first = std::byte{first};
    }
  });
}

void time_pass(const char* name, Format format, GradientMode mode) {
  const std::int64_t bytes = kParams * size_of(format);
  const host::Slab weights(bytes);
  const host::Slab gradients(bytes);
  std::ranges::fill(gradients.bytes(), std::byte{0x3C});  // a small, normal number in every format
  const std::byte* gradient = gradients.bytes().data();
  Engine engine({.gradients = mode}, nullptr);
  engine.set_group(0, {});
  const TensorSpec tensor{.name = "weights",
                          .weights = weights.bytes().data(),
                          .element_count = kParams,
                          .format = format};
  engine.add_tensors({&tensor, 1});
  const bool adds = mode == GradientMode::offloaded;
  const auto pass = [&] {
    const void* given = gradient;
    if (!adds) return static_cast<void>(engine.gradient_norm({&given, 1}));
    engine.gradient_ready(0, {gradient, nullptr});
    engine.wait();
  };
  pass();
  std::vector<double> passes;
  std::map<std::int64_t, std::vector<double>> roofs;  // by the distance of their prefetches
  for (int round = 0; round < kRounds; ++round) {
    passes.push_back(seconds_of(pass));
    for (const std::int64_t ahead : {256, 2048, 4096})
      roofs[ahead].push_back(roof_seconds(engine, gradient, adds, ahead));
  }
  const double seconds = median(passes);
  double roof = std::numeric_limits<double>::infinity();
  for (const auto& [ahead, rounds] : roofs) roof = std::min(roof, median(rounds));
  std::printf("| %s, %s | %.1f ms | %.1f ms | %.0f%% |\n", name, name_of(format), seconds * 1e3,
              roof * 1e3, 100 * roof / seconds);
}

}  // namespace

int main() try {
  std::puts("| Pass | Time | Roof | Share of the roof |\n|---|---|---|---|");
  for (const Format format : {Format::bf16, Format::fp32}) {
    time_pass("The norm", format, GradientMode::at_step);
    time_pass("Adding a micro-batch, with its norm", format, GradientMode::offloaded);
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
