#include "tools/offload-bench/forecast.h"

#include <numeric>

#include "lib/base/numbers.h"
#include "lib/plan/placement.h"
#include "lib/ranks/comm_stream.h"
#include "tools/offload-bench/roof.h"

namespace offstep::bench {
namespace {

constexpr int kHeldBuckets = 8;  // of gradients, before the Python package makes backward wait

std::int64_t gpu_bytes_for(const Job& job, Format dtype, const NamedMode& mode,
                           const Options& options) {
  const std::int64_t whole =
      size_of(dtype) * std::reduce(job.sizes.tensors.begin(), job.sizes.tensors.end());
  const std::int64_t largest = size_of(dtype) * std::ranges::max(job.sizes.tensors);
  const std::int64_t weights = mode.fsdp ? divide_up(whole, job.ranks) : whole;
  const std::int64_t kept = !options.mode().arrives_in_backward
                                ? weights
                                : std::min(weights, largest + kHeldBuckets * options.bucket_bytes);
  // Autograd keeps a tied weight's first gradient until it has the second, and sums them in a
  // third.
  const std::int64_t gradients = kept + 2 * size_of(dtype) * job.sizes.tied;
  if (job.ranks == 1) return weights + gradients;
  // FSDP2 has at least one tensor and its gradient whole.
  if (mode.fsdp) return weights + gradients + 2 * largest;
  return weights + gradients +
         ranks::CommStream::slots_bytes(job.ranks, comm_row_bytes(options, job.ranks));
}

}  // namespace

std::vector<NamedMode> modes_for(const Job& job) {
  const bool sharded = job.ranks > 1;
  std::vector<NamedMode> modes = {{"plain", GradientMode::at_step, false},
                                  {"offload_gradients", GradientMode::offloaded, false}};
  if (sharded) {
    modes.push_back({"FSDP2", GradientMode::at_step, true});
    modes.push_back({"FSDP2, offload_gradients", GradientMode::offloaded, true});
  }
  if (job.accumulation == 1) {
    modes.push_back({sharded ? "FSDP2, step_in_backward" : "step_in_backward",
                     GradientMode::step_in_backward, sharded});
  }
  return modes;
}

Forecast forecast(const Job& job, const NamedPrecision& precision, const NamedMode& mode,
                  const Rates& rates) {
  const Options options = precision.applied_to({.gradients = mode.gradients});
  std::vector<TensorSpec> tensors;
  tensors.reserve(job.sizes.tensors.size());
  for (const std::int64_t count : job.sizes.tensors) {
    tensors.push_back(
        {.name = "the model", .element_count = count, .format = precision.dtype, .device = 0});
  }
  Forecast result{};
  result.host_bytes = host_bytes_for(placed(tensors, options, RankPosition{0, job.ranks}), options);
  result.gpu_bytes = gpu_bytes_for(job, precision.dtype, mode, options);

  // The ranks share the memory and the cores, but each has a link. Copies cross both.
  const std::int64_t params = std::reduce(job.sizes.tensors.begin(), job.sizes.tensors.end());
  const auto model_bytes = static_cast<double>(params * size_of(precision.dtype));
  const double link_seconds = model_bytes / job.ranks / rates.link_bytes_per_second;
  const auto pass_seconds = [&](double bytes) {
    return std::max(link_seconds, bytes / rates.memory_bytes_per_second);
  };
  const Precision kept = choose_precision(tensors.front(), options);
  const bool summed = options.mode().sums_on_host;
  result.step_seconds =
      std::max(static_cast<double>(params) / rates.params_per_second,
               pass_seconds(static_cast<double>(update_bytes(kept, precision.dtype, params)) +
                            (summed ? 1 : 2) * model_bytes));
  // A gradient is copied down and read, and the sum is read and written.
  const auto sum_bytes = static_cast<double>(params * size_of(kept.gradient));
  if (summed) result.backward_seconds = pass_seconds(2 * model_bytes + 2 * sum_bytes);
  result.seconds_to_hide = result.step_seconds + job.accumulation * result.backward_seconds;
  return result;
}

}  // namespace offstep::bench
