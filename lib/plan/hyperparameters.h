#pragma once

#include "lib/plan/types.h"

namespace offstep {

// These throw, naming the argument.
void validate(const ParamGroup& group);
void validate(const Options& options);
void validate(const StepOptions& request);

// For the step that brings a tensor's count to `step`.
simd::StepScalars step_scalars(const ParamGroup& group, std::int64_t step, double gradient_scale);

// As in torch.nn.utils.clip_grad_norm_.
double clip_scale(double norm, double max_norm);

}  // namespace offstep
