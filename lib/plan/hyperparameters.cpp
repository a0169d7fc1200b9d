#include "lib/plan/hyperparameters.h"

#include <cmath>

#include "lib/base/error.h"

namespace offstep {
namespace {

template <class Value>
void require(bool holds, const char* name, const std::string_view rule, Value value) {
  if (!holds) fail(Fault::invalid_argument, name, " must be ", rule, ", not ", value);
}

void require_non_negative(const char* name, double value) {
  require(value >= 0 && value <= std::numeric_limits<float>::max(), name, "finite and at least 0",
          value);
}

void require_fraction(const char* name, double value) {
  require(value >= 0 && value < 1, name, "at least 0 and below 1", value);
}

// The bf16 kernel relies on NaNs that have no payload.
float narrow(double value) {
  return std::isnan(value) ? std::numeric_limits<float>::quiet_NaN() : static_cast<float>(value);
}

}  // namespace

void validate(const ParamGroup& group) {
  require_non_negative("lr", group.lr);
  require_fraction("betas[0]", group.beta1);
  require_fraction("betas[1]", group.beta2);
  require_non_negative("eps", group.eps);
  require_non_negative("weight_decay", group.weight_decay);
}

void validate(const Options& options) {
  require(options.threads >= 0 && options.threads <= kMaxThreads, "threads",
          text("from 1 to ", kMaxThreads), options.threads);
  require_fraction("ema_decay", options.ema_decay);
  require(options.bucket_bytes > 0, "bucket_bytes", "positive", options.bucket_bytes);
  if (options.clipping == Clipping::running && !options.mode().steps_on_arrival) {
    fail(Fault::invalid_argument,
         "running clipping is an estimate for step_in_backward. Other modes clip exactly");
  }
}

void validate(const StepOptions& request) {
  require(std::isfinite(request.gradient_scale), "gradient_scale", "finite",
          request.gradient_scale);
  require(request.max_grad_norm > 0, "max_grad_norm", "positive", request.max_grad_norm);
}

simd::StepScalars step_scalars(const ParamGroup& group, std::int64_t step, double gradient_scale) {
  const auto steps = static_cast<double>(step);
  const double correction1 = 1 - std::pow(group.beta1, steps);
  const double root_correction2 = std::sqrt(1 - std::pow(group.beta2, steps));
  const double signed_scale = group.maximize ? -gradient_scale : gradient_scale;
  const float l2 = group.l2_decay ? narrow(group.weight_decay) : 0;
  const bool has_l2 = std::isnormal(l2);
  const double scale = has_l2 ? 1 : signed_scale;
  // A positive eps must not be flushed to zero, or a zero gradient would give 0 / 0.
  const double least_eps = group.eps > 0 ? std::numeric_limits<float>::min() : 0;
  return {
      .beta1 = narrow(group.beta1),
      .gain1 = narrow((1 - group.beta1) * scale),
      .beta2 = narrow(group.beta2),
      .root_gain2 = narrow(std::sqrt(1 - group.beta2) * scale),
      .decay = group.l2_decay ? 1 : narrow(1 - group.lr * group.weight_decay),
      .step_size = narrow(group.lr * root_correction2 / correction1),
      .eps = narrow(std::max(group.eps * root_correction2, least_eps)),
      .l2 = has_l2 ? l2 : 0,
      .l2_scale = narrow(signed_scale),
  };
}

double clip_scale(double norm, double max_norm) {
  const double scale = max_norm / (norm + 1e-6);
  return scale >= 1 ? 1 : scale;
}

}  // namespace offstep
