#include "tools/offload-bench/forecast.h"

#include <numeric>

#include "lib/base/numbers.h"
#include "lib/plan/placement.h"
#include "lib/ranks/comm_stream.h"
#include "tools/offload-bench/roof.h"

namespace offstep::bench {
namespace {

constexpr int kHeldBuckets = 8;  // of gradients, before the Python package makes backward wait

std::int64_t params_of(const Job& job) {
  return std::reduce(job.sizes.tensors.begin(), job.sizes.tensors.end());
}

// The gradients that wait on the GPU for their copies.
std::int64_t held_bytes(const Job& job, Format dtype, const Options& options) {
  return size_of(dtype) * std::ranges::max(job.sizes.tensors) + kHeldBuckets * options.bucket_bytes;
}

// The share of the parameters whose fp32 sums fit in what is left of gpu_gradient_bytes.
double gpu_sum_share(const Job& job, Format dtype, const Options& options) {
  if (job.accumulation == 1 || job.ranks > 1 || !options.mode().arrives_in_backward) return 0;
  const auto left = static_cast<double>(job.gpu_gradient_bytes - held_bytes(job, dtype, options));
  return std::clamp(left / static_cast<double>(size_of(Format::fp32) * params_of(job)), 0.0, 1.0);
}

// Forward takes 2 FLOP a token for each parameter, but for an embedding that is only looked up.
Compute compute_of(const Job& job, const Rates& rates) {
  const ModelSizes& sizes = job.sizes;
  const auto params = static_cast<double>(params_of(job));
  const double multiplied =
      std::max(1.0, params - static_cast<double>(sizes.embedding - sizes.tied));
  const double forward = 2 * multiplied * static_cast<double>(job.tokens) / rates.flops_per_second;
  return {.forward_seconds = forward,
          .backward_seconds = (job.recomputes ? 3 : 2) * forward,
          .embedding_share = static_cast<double>(sizes.embedding) / params,
          .head_share = static_cast<double>(sizes.head + sizes.tied) / multiplied};
}

std::int64_t gpu_bytes_for(const Job& job, Format dtype, const NamedMode& mode,
                           const Options& options) {
  const std::int64_t whole = size_of(dtype) * params_of(job);
  const std::int64_t largest = size_of(dtype) * std::ranges::max(job.sizes.tensors);
  const std::int64_t weights = mode.fsdp ? divide_up(whole, job.ranks) : whole;
  const std::int64_t kept = !options.mode().arrives_in_backward
                                ? weights
                                : std::min(weights, held_bytes(job, dtype, options));
  const auto sums =
      static_cast<std::int64_t>(gpu_sum_share(job, dtype, options) *
                                static_cast<double>(size_of(Format::fp32) * params_of(job)));
  // Autograd keeps a tied weight's first gradient until it has the second, and sums them in a
  // third.
  const std::int64_t gradients = kept + sums + 2 * size_of(dtype) * job.sizes.tied;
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
  modes.push_back({sharded ? "FSDP2, step_in_backward" : "step_in_backward",
                   GradientMode::step_in_backward, sharded});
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
  const std::int64_t params = params_of(job);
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

  const auto count = static_cast<double>(params);
  const ParameterBytes bytes{
      model_bytes / count, sum_bytes / count,
      static_cast<double>(update_bytes(kept, precision.dtype, params)) / count};
  const Schedule schedule{options.mode(), job.accumulation, mode.fsdp,
                          gpu_sum_share(job, precision.dtype, options)};
  const Compute compute = compute_of(job, rates);
  Traffic traffic{
      .host_seconds_per_byte = count / rates.memory_bytes_per_second,
      .link_seconds = link_seconds,
      .collective_seconds = model_bytes * (job.ranks - 1) / job.ranks / rates.peer_bytes_per_second,
      .core_seconds = 0};
  result.compute_seconds = job.accumulation * (compute.forward_seconds + compute.backward_seconds);
  result.least_ratio =
      1 + iteration_delay(compute, traffic, bytes, schedule).seconds / result.compute_seconds;
  traffic.core_seconds = count / rates.params_per_second;
  const Delay delay = iteration_delay(compute, traffic, bytes, schedule);
  const double kernel_seconds = extra_gpu_bytes(bytes, schedule) * count /
                                (mode.fsdp ? job.ranks : 1) / rates.gpu_bytes_per_second;
  result.iteration_ratio = 1 + (delay.seconds + kernel_seconds) / result.compute_seconds;
  result.bound = delay.bound;
  return result;
}

}  // namespace offstep::bench
