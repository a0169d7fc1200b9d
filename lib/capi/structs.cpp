#include "lib/capi/structs.h"

#include <cstdio>
#include <cstdlib>

#include "lib/ranks/transport.h"

namespace offstep::capi {
namespace {

Format format_of(std::int32_t dtype, const std::string& subject) {
  switch (dtype) {
    case OFFSTEP_BF16: return Format::bf16;
    case OFFSTEP_FP16: return Format::fp16;
    case OFFSTEP_FP32: return Format::fp32;
    default:
      fail(Fault::invalid_argument, subject, " is ", dtype,
           ", not OFFSTEP_BF16, OFFSTEP_FP16 or OFFSTEP_FP32");
  }
}

std::optional<Format> moments_of(std::int32_t moments) {
  switch (moments) {
    case OFFSTEP_DEFAULT: return std::nullopt;
    case OFFSTEP_BF16: return Format::bf16;
    case OFFSTEP_FP32: return Format::fp32;
    case OFFSTEP_INT8: return Format::int8;
    default:
      fail(Fault::invalid_argument,
           "moments must be OFFSTEP_BF16, OFFSTEP_FP32 or OFFSTEP_INT8, not ", moments);
  }
}

Transfer transfer_of(std::int32_t transfer) {
  switch (transfer) {
    case OFFSTEP_TRANSFER_AUTO: return Transfer::automatic;
    case OFFSTEP_TRANSFER_STREAM: return Transfer::stream;
    case OFFSTEP_TRANSFER_IN_PLACE: return Transfer::in_place;
    default:
      fail(Fault::invalid_argument, "transfer is ", transfer,
           ", which is no OFFSTEP_TRANSFER_* value");
  }
}

void warn_on_stderr(const char* message, void* /*context*/) {
  std::fprintf(stderr, "%s\n", message);
}

}  // namespace

Options from_c(const offstep_config& config) {
  Options options;
  options.master_weights = config.master_weights != 0;
  options.moments = moments_of(config.moments);
  options.transfer = transfer_of(config.transfer);
  if (config.offload_gradients != 0) options.gradients = GradientMode::summed;
  if (config.step_in_backward != 0) options.gradients = GradientMode::step_in_backward;
  options.threads = config.threads;
  options.trace_path = or_empty(std::getenv("OFFSTEP_TRACE"));
  if (config.bucket_bytes != 0) options.bucket_bytes = config.bucket_bytes;
  options.warn = [warn = config.warn != nullptr ? config.warn : warn_on_stderr,
                  context = config.warn_context](const std::string& message) {
    warn(("offstep: " + message).c_str(), context);
  };
  return options;
}

Group from_c(const offstep_group& group) {
  return {group.lr,           group.beta1,         group.beta2, group.eps,
          group.weight_decay, group.maximize != 0, group.seed,  group.l2_decay != 0};
}

TensorSpec from_c(const offstep_tensor& tensor) {
  const std::string name = tensor.name != nullptr ? tensor.name : text("tensor ", tensor.index);
  return {.index = tensor.index,
          .name = name,
          .weights = static_cast<std::byte*>(tensor.weights),
          .element_count = tensor.element_count,
          .format = format_of(tensor.dtype, "the dtype of " + name),
          .device = tensor.device,
          .group = tensor.group,
          .amsgrad = tensor.amsgrad != 0,
          .shape = or_empty(tensor.shape),
          .first_element = tensor.first_element,
          .total_elements = tensor.total_elements};
}

StepRequest from_c(const offstep_step_options& options) {
  return {
      .gradients = required(options.gradients, options.gradient_count, "gradients"),
      .gradient_scale = options.gradient_scale,
      .max_grad_norm = options.max_grad_norm,
      .skip_nonfinite =
          options.skip_nonfinite < 0 ? std::nullopt : std::optional(options.skip_nonfinite != 0),
      .measure_norm = options.measure_norm != 0,
      .known_norm = options.grad_norm < 0 ? std::nullopt : std::optional(options.grad_norm),
      .keep_sums = options.keep_gradients != 0,
      .overlap = options.overlap != 0,
  };
}

std::int32_t to_c(Format format) {
  constexpr std::array kTypes = {OFFSTEP_BF16, OFFSTEP_FP16, OFFSTEP_FP32, OFFSTEP_INT8};
  return kTypes.at(static_cast<std::size_t>(format));
}

offstep_group to_c(const Group& group) {
  return {sizeof(offstep_group),
          group.lr,
          group.beta1,
          group.beta2,
          group.eps,
          group.weight_decay,
          group.seed,
          group.maximize ? 1 : 0,
          group.l2_decay ? 1 : 0};
}

offstep_state to_c(const Tensor& tensor) {
  const Precision& precision = tensor.precision;
  return {.size = sizeof(offstep_state),
          .weights = tensor.weights_stale ? nullptr : tensor.arrays[kWeights],
          .exp_avg = tensor.arrays[kExpAvg],
          .exp_avg_sq = tensor.arrays[kExpAvgSq],
          .max_exp_avg_sq = tensor.arrays[kMaxExpAvgSq],
          .master_remainder = reinterpret_cast<std::int16_t*>(tensor.arrays[kMaster]),
          .moment_dtype = to_c(precision.moments),
          .first_element = tensor.spec.first_element,
          .element_count = tensor.spec.element_count,
          .has_sum = tensor.sum.present ? 1 : 0};
}

offstep_stats to_c(const Stats& stats) {
  return {.size = sizeof(offstep_stats),
          .backend = stats.backend,
          .simd_target = stats.simd_target,
          .threads = stats.threads,
          .numa_nodes = stats.numa_nodes,
          .bucket_bytes = stats.bucket_bytes,
          .host_bytes = stats.host_bytes,
          .pinned_bytes = stats.pinned_bytes,
          .bytes_to_host = stats.traffic.bytes_to_host,
          .bytes_to_device = stats.traffic.bytes_to_device,
          .copies = stats.traffic.copies,
          .collectives = stats.collectives,
          .skipped_steps = stats.skipped_steps,
          .last_step_skipped = stats.last_step_skipped ? 1 : 0,
          .grad_norm = stats.grad_norm.value_or(-1),
          .step_seconds = stats.times.call_seconds,
          .norm_seconds = stats.times.norm_seconds,
          .download_seconds = stats.times.download_seconds,
          .update_seconds = stats.times.update_seconds,
          .upload_seconds = stats.times.upload_seconds};
}

}  // namespace offstep::capi

using offstep::initialise;

void offstep_config_init(offstep_config* config, size_t size) {
  initialise(config, size, {});
}

void offstep_ranks_init(offstep_ranks* ranks, size_t size) {
  offstep_ranks defaults{};
  defaults.device = OFFSTEP_HOST;
  defaults.reduce_gradients = 1;
  defaults.timeout_seconds = offstep::ranks::Setup().timeout_seconds;
  initialise(ranks, size, defaults);
}

void offstep_group_init(offstep_group* group, size_t size) {
  initialise(group, size, offstep::capi::to_c(offstep::Group()));
}

void offstep_tensor_init(offstep_tensor* tensor, size_t size) {
  offstep_tensor defaults{};
  defaults.device = OFFSTEP_HOST;
  defaults.total_elements = -1;
  initialise(tensor, size, defaults);
}

void offstep_step_options_init(offstep_step_options* options, size_t size) {
  offstep_step_options defaults{};
  defaults.gradient_scale = 1;
  defaults.max_grad_norm = std::numeric_limits<double>::infinity();
  defaults.grad_norm = -1;
  defaults.skip_nonfinite = -1;
  initialise(options, size, defaults);
}
