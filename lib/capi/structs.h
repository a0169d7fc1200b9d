// Converts between the C structs and the engine's types.
#pragma once

#include "lib/base/c_boundary.h"
#include "lib/engine/engine.h"

namespace offstep::capi {

Options from_c(const offstep_config& config);
ParamGroup from_c(const offstep_group& group);
TensorSpec from_c(const offstep_tensor& tensor);
StepOptions from_c(const offstep_step_options& options);
std::int32_t to_c(Format format);
offstep_group to_c(const ParamGroup& group);
offstep_state to_c(const Tensor& tensor);

// Chooses the backends and the engine that a config asks for.
std::unique_ptr<Engine> open_engine(const offstep_config& config);

}  // namespace offstep::capi
