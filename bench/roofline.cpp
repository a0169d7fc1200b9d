// Times the step with bf16 and with int8 moments, each beside its two limits: the memory's, which
// is the roof, and the cores', which is the same arithmetic on data that stays in their caches.
#include <algorithm>
#include <cstdio>
#include <functional>

#include "bench/timing.h"
#include "lib/plan/hyperparameters.h"
#include "tools/offload-bench/over_pieces.h"
#include "tools/offload-bench/report.h"
#include "tools/offload-bench/roof.h"

namespace {

using namespace offstep;

constexpr std::int64_t kParams = std::int64_t{1} << 27;
constexpr std::int64_t kCachedElements = 16384;  // 128 KiB in all, which an L2 cache holds
constexpr std::size_t kParts = 3;
constexpr std::size_t kRoundsInPart = 67;

struct Times {
  double step, roof, in_cache;
};

struct Round {
  Times bf16, int8;
  // Above 1, the memory is the tighter limit on the default step. It is taken from the rounds on
  // either side, since sorting rounds by their own times would bias those.
  double balance = 0;
};

void update_in_cache(const simd::Target& target, const Piece& piece) {
  struct alignas(64) Arrays {
    std::array<std::array<std::byte, 2 * kCachedElements>, 4> values{};
    Arrays() { values[0].fill(std::byte{0x3C}); }
  };
  thread_local Arrays bf16;
  thread_local Arrays int8;
  const Format moments = piece.tensor->precision.moments;
  auto& [gradient, weights, exp_avg, exp_avg_sq] = (moments == Format::int8 ? int8 : bf16).values;
  simd::UpdateSpans spans{.weight_format = simd::WeightFormat::bf16,
                          .gradient_format = Format::bf16,
                          .moment_format = moments,
                          .weights = weights.data(),
                          .master = nullptr,
                          .gradient = gradient.data(),
                          .exp_avg = exp_avg.data(),
                          .exp_avg_sq = exp_avg_sq.data(),
                          .max_exp_avg_sq = nullptr,
                          .element_count = kCachedElements};
  if (moments == Format::int8)
    spans.scales = {&exp_avg[kCachedElements], &exp_avg_sq[kCachedElements]};
  const simd::StepScalars scalars = step_scalars({}, 100, 1);
  for (std::int64_t at = 0; at < piece.count; at += kCachedElements)
    simd::adamw(target, scalars, spans, {0, piece.first + at});
}

// An engine that steps the model in place, with one format of moments.
class Contender {
 public:
  Contender(Format moments, std::byte* weights, const std::byte* gradient)
      : engine_({.moments = moments}, nullptr),
        gradient_(gradient),
        roof_(with_tensor(engine_, weights), gradient) {}

  Times time() {
    const auto in_cache = [&](const Piece& piece) { update_in_cache(engine_.target(), piece); };
    return {bench::seconds_of([&] {
              engine_.step({.gradients = {&gradient_, 1}});
            }),
            roof_.seconds(), bench::seconds_over_pieces(engine_, in_cache)};
  }

 private:
  static Engine& with_tensor(Engine& engine, std::byte* weights) {
    engine.set_group(0, {});
    const TensorSpec tensor{.name = "weights", .weights = weights, .element_count = kParams};
    engine.add_tensors({&tensor, 1});
    return engine;
  }

  Engine engine_;
  const void* gradient_;
  bench::Roof roof_;
};

void print_row(const char* name, std::span<const Round> rounds) {
  const auto median = [&](const std::function<double(const Round&)>& figure) {
    std::vector<double> values(rounds.size());
    std::ranges::transform(rounds, values.begin(), figure);
    return bench::median(values);
  };
  std::printf("| %s |", name);
  for (const auto format : {&Round::bf16, &Round::int8}) {
    for (const auto time : {&Times::step, &Times::roof, &Times::in_cache})
      std::printf(" %.0f |", 1e3 * median([&](const Round& x) { return x.*format.*time; }));
  }
  std::printf(" %.0f%% | %.2fx |\n",
              100 * median([](const Round& x) { return x.bf16.roof / x.bf16.step; }),
              median([](const Round& x) { return x.bf16.step / x.int8.step; }));
}

}  // namespace

int main() try {
  const host::Slab weights(2 * kParams);
  const host::Slab gradient(2 * kParams);
  std::ranges::fill(gradient.bytes(), std::byte{0x3C});  // a small, normal number
  Contender bf16(Format::bf16, weights.bytes().data(), gradient.bytes().data());
  Contender int8(Format::int8, weights.bytes().data(), gradient.bytes().data());
  std::vector<Round> timed(kParts * kRoundsInPart + 2);
  for (Round& round : timed) round = {bf16.time(), int8.time()};
  for (std::size_t at = 1; at + 1 < timed.size(); ++at) {
    const Times& before = timed[at - 1].bf16;
    const Times& after = timed[at + 1].bf16;
    timed[at].balance = (before.roof + after.roof) / (before.in_cache + after.in_cache);
  }
  const std::span rounds = std::span(timed).subspan(1, timed.size() - 2);

  // A shared machine's speeds drift, so one run meets several balances of memory and cores.
  std::ranges::sort(rounds, {}, &Round::balance);
  std::puts(
      "| Rounds (times in ms) | bf16 | Its roof | In the cache | int8 | Its roof | In the cache "
      "| bf16's share of its roof | int8's speed against bf16 |\n"
      "|---|---|---|---|---|---|---|---|---|");
  print_row("All", rounds);
  constexpr std::array<const char*, kParts> kNames = {"The third most limited by the cores",
                                                      "The middle third",
                                                      "The third most limited by memory"};
  for (std::size_t part = 0; part < kParts; ++part)
    print_row(kNames.at(part), rounds.subspan(part * kRoundsInPart, kRoundsInPart));
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
