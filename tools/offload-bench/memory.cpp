#include "tools/offload-bench/memory.h"

#include <algorithm>

#include "lib/base/numbers.h"
#include "lib/plan/layout.h"
#include "lib/plan/placement.h"
#include "lib/ranks/comm_stream.h"
#include "tools/offload-bench/muon.h"

namespace offstep::bench {
namespace {

constexpr int kHeldBuckets = 8;  // of gradients, before the Python package makes backward wait
constexpr std::int64_t kChunkTokens = 1024;  // whose logits a chunked loss has at once
constexpr std::int64_t kFloatBytes = 4;

// Saturates far beyond any machine, so that a sum of these cannot overflow.
std::int64_t times(std::int64_t count, std::int64_t bytes) {
  return static_cast<std::int64_t>(
      std::min(1e18, static_cast<double>(count) * static_cast<double>(bytes)));
}

// The gradients that wait on the GPU for their copies.
std::int64_t held_bytes(const Job& job, Format dtype, const Options& options) {
  const std::int64_t largest = size_of(dtype) * std::ranges::max(job.trained());
  const std::int64_t usual = largest + kHeldBuckets * options.bucket_bytes;
  if (job.gpu_gradient_bytes == 0) return usual;
  return std::clamp<std::int64_t>(job.gpu_gradient_bytes - largest, 0, usual);
}

// What one micro-batch takes besides weights and gradients.
struct Activations {
  std::int64_t saved;    // on the GPU when forward ends
  std::int64_t parked;   // on the host then
  std::int64_t working;  // what one block's backward adds
  std::int64_t logits;   // at their peak, in the loss's backward
  std::int64_t outputs;  // the logits that the training loop may hold through backward
};

// As Transformers' Llama saves them, with a fused attention kernel.
Activations activations_of(const Job& job, std::int64_t element, bool parks) {
  const ModelShape& shape = job.shape;
  // A norm keeps its input in fp32, and its result both before and after its own weight.
  const std::int64_t norm = (kFloatBytes + (job.is_frozen() ? 1 : 2) * element) * shape.width;
  const std::int64_t mlp = element * shape.inner_width;
  const std::int64_t block =
      2 * norm + 2 * element * (shape.query_width + shape.key_width) + 4 * mlp;
  const std::int64_t each = job.recomputes ? element * shape.width : block;
  const std::int64_t saved = times(job.tokens, times(shape.layers, each) + norm);
  const std::int64_t logits =
      times(job.chunks_loss ? std::min(job.tokens, kChunkTokens) : job.tokens, shape.vocabulary);
  // By the time that backward reaches the last block, it has freed what the last norm saved.
  const std::int64_t working = (job.recomputes ? block : 0) + 2 * mlp - norm;
  // The loss has three fp32 arrays at once: the log-probabilities, and a gradient on each side.
  Activations found{.saved = saved,
                    .parked = 0,
                    .working = times(job.tokens, std::max<std::int64_t>(0, working)),
                    .logits = times(logits, element + 3 * kFloatBytes),
                    .outputs = job.chunks_loss ? 0 : times(logits, element)};
  if (!parks) return found;
  // Only the few tensors that are on their way stay.
  found.parked = saved + (job.chunks_loss ? 0 : times(logits, kFloatBytes));
  found.saved = std::min(saved, times(job.tokens, 2 * (job.recomputes ? each : mlp)));
  return found;
}

// The weights of one rank.
struct WeightBytes {
  std::int64_t on_gpu, pager, paged;
};

WeightBytes weights_of(const Job& job, std::int64_t element, const NamedMode& mode) {
  const std::int64_t whole = element * (job.trained_params() + job.frozen_params());
  if (!mode.pages) return {mode.fsdp ? divide_up(whole, job.ranks) : whole, 0, 0};
  std::vector<std::int64_t> paged;
  for (const auto* counts : {&job.sizes.tensors, &job.adapters}) {
    for (const std::int64_t count : *counts) {
      if (count >= kSmallElements) paged.push_back(element * count);
    }
  }
  const std::int64_t on_host = std::reduce(paged.begin(), paged.end());
  const std::int64_t pager = default_paging_bytes(paged);
  return {whole - on_host + pager, pager, on_host};
}

// Marks a tensor as paged, for the engine's arithmetic.
class PlannedWeight final : public PagedWeight {
 public:
  std::shared_ptr<PagedWeight> successor() noexcept override { return nullptr; }
  void begin_write(int /*device*/, std::optional<void*> /*follows*/) noexcept override {}
  void end_write() noexcept override {}
  PagingWaits last_waits() override { return {}; }
  const void* pager() const override { return nullptr; }
};

// What the optimizer itself takes on the host.
struct OptimizerBytes {
  std::int64_t at_first, later_sums, for_gradients;
};

OptimizerBytes optimizer_bytes(const Job& job, Format dtype, const NamedMode& mode,
                               const Options& options) {
  const auto paged = std::make_shared<PlannedWeight>();
  std::vector<TensorSpec> tensors;
  const MuonShare muon = muon_share(job);
  tensors.reserve(job.trained().size());
  for (const std::int64_t count : job.trained()) {
    tensors.push_back({.name = "the model", .element_count = count, .format = dtype, .device = 0});
    if (mode.pages && count >= kSmallElements) tensors.back().paged = paged;
    tensors.back().external = muon.is_matrix[tensors.size() - 1];
  }
  std::optional<RankPosition> position;
  if (job.ranks > 1) position = RankPosition{0, job.ranks};
  tensors = placed(tensors, options, position);
  OptimizerBytes bytes{host_bytes_for(tensors, options), 0, plan_staging(tensors, options).bytes()};
  bytes.at_first += divide_up(kMuonStateBytes * muon.params, job.ranks);
  // Running clipping holds the first step's gradients, and Muon has no moments to keep them in.
  const bool makes_sums =
      job.accumulation > 1 || (job.uses_muon && options.mode().steps_on_arrival);
  for (const TensorSpec& tensor : tensors) {
    const Precision precision = choose_precision(tensor, options);
    std::int64_t array = precision.array_bytes(kGradient, tensor.element_count);
    // Stepping in backward makes its sums only once it accumulates.
    if (array == 0 && makes_sums && options.mode().arrives_in_backward) {
      array = size_of(precision.gradient) * tensor.element_count;
      bytes.later_sums += array;
    }
    bytes.for_gradients += array;
  }
  return bytes;
}

std::int64_t collective_bytes(const Job& job, Format dtype, const NamedMode& mode,
                              const Options& options) {
  if (job.ranks == 1) return 0;
  // FSDP2 has at least one tensor and its gradient whole.
  if (mode.fsdp) return 2 * size_of(dtype) * std::ranges::max(job.sizes.tensors);
  return ranks::CommStream::slots_bytes(job.ranks, comm_row_bytes(options, job.ranks));
}

}  // namespace

double gpu_sum_share(const Job& job, Format dtype, const Options& options) {
  if (job.accumulation == 1 || job.ranks > 1 || !options.mode().arrives_in_backward) return 0;
  const std::int64_t passing =
      held_bytes(job, dtype, options) + size_of(dtype) * std::ranges::max(job.trained());
  const auto left = static_cast<double>(job.gpu_gradient_bytes - passing);
  return std::clamp(left / static_cast<double>(kFloatBytes * job.trained_params()), 0.0, 1.0);
}

Memory memory_for(const Job& job, Format dtype, const NamedMode& mode, const Options& options) {
  const std::int64_t element = size_of(dtype);
  const WeightBytes weights = weights_of(job, element, mode);
  const Activations batch = activations_of(job, element, mode.pages && job.pages_activations);
  const auto sums = static_cast<std::int64_t>(
      gpu_sum_share(job, dtype, options) * static_cast<double>(kFloatBytes * job.trained_params()));
  const std::int64_t lasting = weights.on_gpu + sums + collective_bytes(job, dtype, mode, options);

  const bool offloads = options.mode().arrives_in_backward;
  const std::int64_t all = divide_up(element * job.trained_params(), mode.fsdp ? job.ranks : 1);
  const std::int64_t held = offloads ? std::min(all, held_bytes(job, dtype, options)) : all;
  const std::int64_t trained = job.is_frozen() ? 0 : element;
  const std::int64_t head = trained * job.shape.vocabulary * job.shape.width;
  const std::int64_t matrix = trained * job.shape.inner_width * job.shape.width;
  // Autograd keeps a tied weight's first gradient until it has the second, and sums them in a
  // third.
  const std::int64_t tied = trained * job.sizes.tied;
  // The gradients that exist before backward, early in it, and as it makes the embedding's.
  const std::int64_t before = !offloads && job.accumulation > 1 ? all : 0;
  const std::int64_t early =
      offloads ? std::min(all, held + matrix + tied) : before + head + matrix;
  const std::int64_t last = std::min(all + before, held + head) + 2 * tied;

  const std::int64_t in_loss = batch.logits + (job.chunks_loss ? 2 * head : 0);
  const std::int64_t muon = muon_working_bytes(muon_share(job), mode);
  const std::int64_t in_backward = options.mode().steps_on_arrival ? muon : 0;
  const std::int64_t most =
      std::max({before + batch.saved + in_loss, before + batch.saved + 2 * batch.outputs + head,
                early + batch.saved + batch.working + batch.outputs + in_backward,
                last + batch.outputs, (offloads ? 0 : all) + muon + batch.outputs});
  const OptimizerBytes optimizer = optimizer_bytes(job, dtype, mode, options);
  const std::int64_t host = optimizer.at_first + weights.paged + batch.parked;
  return {.host_bytes = host,
          .peak_host_bytes = host + optimizer.later_sums,
          .gpu_bytes = lasting + held + 2 * tied,
          .activation_bytes = batch.saved + batch.working,
          .logit_bytes = batch.logits,
          .peak_gpu_bytes = lasting + most,
          .pager_bytes = weights.pager,
          .parked_bytes = batch.parked,
          .backlog_bytes = optimizer.for_gradients};
}

}  // namespace offstep::bench
