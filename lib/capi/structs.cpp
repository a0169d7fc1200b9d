#include "lib/capi/structs.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "lib/paging/pager.h"
#include "lib/ranks/collectives.h"

namespace offstep::capi {
namespace {

// The C names of the values of Format, Transfer and Clipping, in their order.
constexpr std::array<int, 4> kTypes = {OFFSTEP_BF16, OFFSTEP_FP16, OFFSTEP_FP32, OFFSTEP_INT8};
constexpr std::array<int, 3> kTransfers = {OFFSTEP_TRANSFER_AUTO, OFFSTEP_TRANSFER_STREAM,
                                           OFFSTEP_TRANSFER_IN_PLACE};
constexpr std::array<int, 2> kClippings = {OFFSTEP_CLIPPING_EXACT, OFFSTEP_CLIPPING_RUNNING};

// Fails with `complaint` unless `code` is among `codes`, and is not the one that is `barred`.
template <class Enum, class... Parts>
Enum decoded(std::span<const int> codes, int code, std::optional<int> barred,
             const Parts&... complaint) {
  const auto found = std::ranges::find(codes, code);
  if (found == codes.end() || code == barred) fail(Fault::invalid_argument, complaint...);
  return static_cast<Enum>(found - codes.begin());
}

void warn_on_stderr(const char* message, void* /*context*/) {
  std::fprintf(stderr, "%s\n", message);
}

}  // namespace

Options from_c(const offstep_config& config) {
  Options options;
  options.master_weights = config.master_weights != 0;
  if (config.moments != OFFSTEP_DEFAULT) {
    options.moments = decoded<Format>(
        kTypes, config.moments, OFFSTEP_FP16,
        "moments must be OFFSTEP_BF16, OFFSTEP_FP32 or OFFSTEP_INT8, not ", config.moments);
  }
  options.transfer = decoded<Transfer>(kTransfers, config.transfer, std::nullopt, "transfer is ",
                                       config.transfer, ", which is no OFFSTEP_TRANSFER_* value");
  for (std::size_t mode = 1; mode < kGradientModes.size(); ++mode) {
    if (config.*kGradientModes[mode].flag != 0) options.gradients = static_cast<GradientMode>(mode);
  }
  options.clipping = decoded<Clipping>(kClippings, config.clipping, std::nullopt, "clipping is ",
                                       config.clipping, ", which is no OFFSTEP_CLIPPING_* value");
  options.measure_waits = config.measure_waits != 0;
  options.ema_decay = config.ema_decay;
  options.threads = config.threads;
  options.trace_path = or_empty(std::getenv("OFFSTEP_TRACE"));
  if (config.bucket_bytes != 0) options.bucket_bytes = config.bucket_bytes;
  options.warn = [warn = config.warn != nullptr ? config.warn : warn_on_stderr,
                  context = config.warn_context](const std::string& message) {
    warn(("offstep: " + message).c_str(), context);
  };
  return options;
}

ParamGroup from_c(const offstep_group& group) {
  return {group.lr,           group.beta1,         group.beta2, group.eps,
          group.weight_decay, group.maximize != 0, group.seed,  group.l2_decay != 0};
}

TensorSpec from_c(const offstep_tensor& tensor) {
  const std::string name = tensor.name != nullptr ? tensor.name : text("tensor ", tensor.index);
  TensorSpec spec{
      .index = tensor.index,
      .name = name,
      .weights = static_cast<std::byte*>(tensor.weights),
      .element_count = tensor.element_count,
      .format = decoded<Format>(kTypes, tensor.dtype, OFFSTEP_INT8, "the dtype of ", name, " is ",
                                tensor.dtype, ", not OFFSTEP_BF16, OFFSTEP_FP16 or OFFSTEP_FP32"),
      .device = tensor.device,
      .group = tensor.group,
      .amsgrad = tensor.amsgrad != 0,
      .shape = or_empty(tensor.shape),
      .first_element = tensor.first_element,
      .total_elements = tensor.total_elements};
  if (spec.weights != nullptr && spec.element_count > 0 && spec.element_count <= kMaxElements)
    spec.paged =
        paging::Pager::find(name, spec.device, {spec.weights, spec.weights + spec.bytes()});
  return spec;
}

StepOptions from_c(const offstep_step_options& options) {
  return {
      .gradients = required(options.gradients, options.gradient_count, "gradients"),
      .gradient_scale = options.gradient_scale,
      .max_grad_norm = options.max_grad_norm,
      .skip_nonfinite =
          options.skip_nonfinite < 0 ? std::nullopt : std::optional(options.skip_nonfinite != 0),
      .measure_norm = options.measure_norm != 0,
      .known_norm = options.grad_norm < 0 ? std::nullopt : std::optional(options.grad_norm),
      .keep_gradients = options.keep_gradients != 0,
      .overlap = options.overlap != 0,
  };
}

std::int32_t to_c(Format format) {
  return kTypes.at(static_cast<std::size_t>(format));
}

offstep_group to_c(const ParamGroup& group) {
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
          .has_sum = tensor.sum.present ? 1 : 0,
          .ema = reinterpret_cast<float*>(tensor.arrays[kEma])};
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
  initialise(group, size, offstep::capi::to_c(offstep::ParamGroup()));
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
