#include "tools/offload-bench/step.h"

#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>

#include "lib/base/error.h"
#include "lib/base/numbers.h"
#include "lib/host/limits.h"
#include "tools/offload-bench/roof.h"

namespace offstep::bench {
namespace {

constexpr std::int64_t kHeldBytes = 8;  // weight, gradient and two moments
constexpr double kMovedBytes = 8 + 6;   // all four in, all but the gradient out

// Both signs, and magnitudes that span a factor of 16 from the given exponent.
void fill_bf16(std::span<std::uint16_t> values, int exponent) {
  std::uint64_t index = 0;
  for (std::uint16_t& value : values) {
    const auto bits = static_cast<std::uint16_t>(simd::chain(exponent, index++));
    value = static_cast<std::uint16_t>((bits & 0x81FF) + ((127 + exponent) << 7));
  }
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

void print(const StepArguments& arguments, const Stats& stats, double step, double roof) {
  const auto params = static_cast<double>(arguments.params);
  if (arguments.json) {
    std::printf("{\"params\": %" PRId64
                ", \"threads\": %d, \"numa_nodes\": %d, \"simd_target\": \"%s\", "
                "\"step_seconds\": %.6g, \"roof_seconds\": %.6g, \"params_per_second\": %.6g, "
                "\"roof_fraction\": %.4f}\n",
                arguments.params, stats.threads, stats.numa_nodes, stats.simd_target, step, roof,
                params / step, roof / step);
    return;
  }
  std::printf("%s bf16 parameters, in place; SIMD target %s, threads %d, NUMA nodes %d\n\n",
              count_text(arguments.params).c_str(), stats.simd_target, stats.threads,
              stats.numa_nodes);
  std::printf("%-12s %10s %12s %8s\n", "", "ms", "Gparams/s", "GB/s");
  for (const auto& [name, seconds] :
       {std::pair("AdamW step", step), std::pair("memory roof", roof)}) {
    std::printf("%-12s %10.3f %12.2f %8.1f\n", name, seconds * 1e3, params / seconds / 1e9,
                params * kMovedBytes / seconds / 1e9);
  }
  std::printf("\nThe step runs at %.0f%% of the roof (medians of %d, interleaved).\n",
              100 * roof / step, arguments.repeats);
  if (arguments.params < 50'000'000)
    std::puts(
        "At this size caches and wake-ups count for much: use 100M or more to measure memory.");
}

}  // namespace

void run_step(const StepArguments& arguments) {
  const std::int64_t count = arguments.params;
  if (const auto free = host::free_memory(); free && count > free->bytes / kHeldBytes) {
    fail(Fault::out_of_memory, count_text(count), " parameters need ",
         bytes_text(count * kHeldBytes), " of host memory, but ", free->holder, " has ",
         bytes_text(free->bytes), " free");
  }
  // One slab, with a gap that keeps the two arrays from sharing cache sets.
  const std::int64_t gradient_start = round_up(count, 32) + 5 * 1024 + 32;
  const host::Slab model(2 * (gradient_start + count));
  auto* weights = reinterpret_cast<std::uint16_t*>(model.bytes().data());
  fill_bf16({weights, weights + count}, -8);
  fill_bf16({weights + gradient_start, weights + gradient_start + count}, -12);
  const void* gradient = weights + gradient_start;

  Engine engine({.threads = arguments.threads}, nullptr);
  engine.set_group(0, {.lr = 1e-5});
  const TensorSpec tensor{
      .name = "weights", .weights = model.bytes().data(), .element_count = count};
  engine.add_tensors({&tensor, 1});

  std::vector<double> steps;
  std::vector<double> roofs;
  const bool shows_progress = isatty(STDERR_FILENO) != 0;
  for (int round = 0; round <= arguments.repeats; ++round) {
    if (shows_progress) std::fprintf(stderr, "\rround %d of %d", round, arguments.repeats);
    const double start = now_seconds();
    engine.step({.gradients = {&gradient, 1}});
    if (round == 0) continue;  // warming up
    steps.push_back(now_seconds() - start);
    roofs.push_back(roof_seconds(engine, 0, static_cast<const std::byte*>(gradient)));
  }
  if (shows_progress) std::fputs("\r\033[K", stderr);
  print(arguments, engine.stats(), median(steps), median(roofs));
}

}  // namespace offstep::bench
