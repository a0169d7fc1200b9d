#include "tools/offload-bench/forecast.h"

#include "tools/offload-bench/muon.h"
#include "tools/offload-bench/roof.h"

namespace offstep::bench {
namespace {

// Forward takes 2 FLOP a token for each parameter, but for an embedding that is only looked up.
Compute compute_of(const Job& job, const Rates& rates) {
  const ModelSizes& sizes = job.sizes;
  const auto params = static_cast<double>(job.params());
  const double multiplied =
      std::max(1.0, params - static_cast<double>(sizes.embedding - sizes.tied));
  const double forward = 2 * multiplied * static_cast<double>(job.tokens) / rates.flops_per_second;
  // Backward makes the gradients of the inputs, and of the weights unless those are frozen.
  const int products = (job.is_frozen() ? 1 : 2) + (job.recomputes ? 1 : 0);
  return {.forward_seconds = forward,
          .backward_seconds = products * forward,
          .embedding_share = job.is_frozen() ? 0 : static_cast<double>(sizes.embedding) / params,
          .head_share = static_cast<double>(sizes.head + sizes.tied) / multiplied};
}

// Backward needs neither the embedding nor, since forward has just used it, the output layer. It
// fetches a recomputed block once, unless the pager's buffer is too small to hold one.
Paging paging_of(const Job& job, Format dtype, const Memory& memory) {
  const auto element = static_cast<double>(size_of(dtype));
  const auto trained = static_cast<double>(job.trained_params());
  const double all = trained + static_cast<double>(job.frozen_params());
  const double blocks = all - static_cast<double>(job.sizes.embedding + job.sizes.head);
  const double room = static_cast<double>(memory.pager_bytes) / element;
  const double block = blocks / static_cast<double>(job.shape.layers);
  const double again = job.recomputes && block > room ? 1 - room / block : 0;
  return {.forward = all / trained,
          .backward = (1 + again) * blocks / trained,
          .activations = static_cast<double>(memory.parked_bytes) / element / trained,
          .backlog = std::min(1.0, static_cast<double>(memory.backlog_bytes) / element / trained)};
}

// Muon's part of a step, whose state streams beside its kernels.
struct MuonStep {
  Delay copies;
  double product_seconds, other_kernel_seconds;

  double kernel_seconds() const { return product_seconds + other_kernel_seconds; }
};

MuonStep muon_step(const Job& job, const NamedMode& mode, const Rates& rates) {
  const MuonShare share = muon_share(job);
  const auto count = static_cast<double>(share.params);
  const bool reads_sums = mode.gradients == GradientMode::offloaded || job.ranks > 1 ||
                          (mode.gradients != GradientMode::at_step && job.accumulation > 1);
  const auto element = static_cast<double>(size_of(Format::bf16));
  const double down = kMuonStateBytes + (mode.pages ? element : 0);
  const double up = down + (reads_sums ? element : 0);
  // Owners receive their gradients and send their weights, between one matrix's kernels and the
  // next.
  const double exchanged = (job.ranks - 1.0) / job.ranks * element * count * (1 + 1.0 / job.ranks);
  const std::array stages = {
      Delay{up * count / job.ranks / rates.link_bytes_per_second, "link"},
      Delay{(up + down) * count / rates.memory_bytes_per_second, "host_memory"}};
  return {std::ranges::max(stages, {}, &Delay::seconds),
          share.flops / job.ranks / rates.flops_per_second,
          kMuonKernelBytes * count / job.ranks / rates.gpu_bytes_per_second +
              exchanged / rates.peer_bytes_per_second};
}

// What Muon adds to an iteration. No kernel can hide, but copies can, behind `beside_seconds`.
Delay muon_delay(const MuonStep& step, double kernel_seconds, double beside_seconds) {
  const double exposed = step.copies.seconds - beside_seconds;
  return exposed > kernel_seconds ? Delay{exposed, step.copies.bound} : Delay{kernel_seconds};
}

void add_muon(const Job& job, const NamedMode& mode, const Rates& rates, Forecast& result) {
  const MuonStep step = muon_step(job, mode, rates);
  const Compute compute = compute_of(job, rates);
  const bool overlaps = mode.gradients == GradientMode::offloaded && !mode.pages && job.ranks == 1;
  const double beside = mode.gradients == GradientMode::step_in_backward ? compute.backward_seconds
                        : overlaps                                       ? compute.forward_seconds
                                                                         : 0;
  // AdamW's part of a step that the GPU waits for hides behind Muon's.
  const double hidden = mode.gradients == GradientMode::at_step ? result.least_ratio - 1 : 0;
  const Delay delay = muon_delay(step, step.kernel_seconds(), beside);
  const auto added = [&](Delay found) {
    return std::max(0.0, found.seconds / result.compute_seconds - hidden);
  };
  if (added(delay) > result.least_ratio - 1) result.bound = delay.bound;
  result.iteration_ratio += added(delay);
  result.least_ratio += added(muon_delay(step, step.product_seconds, beside));
  const double own = std::max(step.copies.seconds, step.kernel_seconds());
  result.seconds_to_hide += std::max(0.0, step.copies.seconds - result.step_seconds);
  result.step_seconds = std::max(result.step_seconds, own);
}

}  // namespace

std::vector<NamedMode> resident_modes_for(const Job& job) {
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

std::vector<NamedMode> paged_modes_for(const Job& job) {
  if (job.ranks > 1) return {};  // ranks cannot train a paged weight
  return {{"paged, offload_gradients", GradientMode::offloaded, false, true},
          {"paged, step_in_backward", GradientMode::step_in_backward, false, true}};
}

Forecast forecast(const Job& job, const NamedPrecision& precision, const NamedMode& mode,
                  const Rates& rates) {
  const Options options =
      precision.applied_to({.gradients = mode.gradients, .bucket_bytes = job.bucket_bytes});
  Forecast result{};
  result.memory = memory_for(job, precision.dtype, mode, options);

  // The ranks share the memory and the cores, but each has a link. Copies cross both.
  const std::int64_t params = job.trained_params();
  const auto model_bytes = static_cast<double>(params * size_of(precision.dtype));
  const double link_seconds = model_bytes / job.ranks / rates.link_bytes_per_second;
  const auto pass_seconds = [&](double bytes) {
    return std::max(link_seconds, bytes / rates.memory_bytes_per_second);
  };
  const Precision kept = choose_precision({.name = "the model",
                                           .element_count = job.trained().front(),
                                           .format = precision.dtype,
                                           .device = 0},
                                          options);
  const bool summed = options.mode().sums_on_host;
  // The update of a paged weight has no copy up.
  const int copies = (summed ? 0 : 1) + (mode.pages ? 0 : 1);
  const double step_bytes =
      static_cast<double>(update_bytes(kept, precision.dtype, params)) + copies * model_bytes;
  const double adamw_share =
      1 - static_cast<double>(muon_share(job).params) / static_cast<double>(params);
  result.step_seconds =
      adamw_share *
      std::max({static_cast<double>(params) / rates.params_per_second,
                step_bytes / rates.memory_bytes_per_second, copies > 0 ? link_seconds : 0});
  // A gradient is copied down and read, and the sum is read and written.
  const auto sum_bytes = static_cast<double>(params * size_of(kept.gradient));
  if (summed) result.backward_seconds = pass_seconds(2 * model_bytes + 2 * sum_bytes);
  result.seconds_to_hide = result.step_seconds + job.accumulation * result.backward_seconds;

  const auto count = static_cast<double>(params);
  const ParameterBytes bytes{
      model_bytes / count, sum_bytes / count,
      static_cast<double>(update_bytes(kept, precision.dtype, params)) / count};
  Schedule schedule{options.mode(), job.accumulation,
                    mode.fsdp,      gpu_sum_share(job, precision.dtype, options),
                    std::nullopt,   adamw_share};
  if (mode.pages) {
    schedule.paging = paging_of(job, precision.dtype, result.memory);
    const Paging& paging = *schedule.paging;
    result.seconds_to_hide += job.accumulation * pass_seconds(model_bytes) *
                              (paging.forward + paging.backward + 2 * paging.activations);
  }
  // FSDP2 gathers frozen weights too.
  const double exchanged_bytes =
      model_bytes +
      (mode.fsdp ? static_cast<double>(job.frozen_params() * size_of(precision.dtype)) : 0);
  const Compute compute = compute_of(job, rates);
  Traffic traffic{.host_seconds_per_byte = count / rates.memory_bytes_per_second,
                  .link_seconds = link_seconds,
                  .collective_seconds =
                      exchanged_bytes * (job.ranks - 1) / job.ranks / rates.peer_bytes_per_second,
                  .core_seconds = 0};
  result.compute_seconds = job.accumulation * (compute.forward_seconds + compute.backward_seconds);
  result.least_ratio =
      1 + iteration_delay(compute, traffic, bytes, schedule).seconds / result.compute_seconds;
  traffic.core_seconds = adamw_share * count / rates.params_per_second;
  const Delay delay = iteration_delay(compute, traffic, bytes, schedule);
  const double kernel_seconds = extra_gpu_bytes(bytes, schedule) * count /
                                (mode.fsdp ? job.ranks : 1) / rates.gpu_bytes_per_second;
  result.iteration_ratio = 1 + (delay.seconds + kernel_seconds) / result.compute_seconds;
  result.bound = delay.bound;
  if (job.uses_muon) add_muon(job, mode, rates, result);
  return result;
}

}  // namespace offstep::bench
