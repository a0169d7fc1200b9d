// Tells a model's parameters from the other tensors in its files, which do not mark what is
// trained.
#pragma once

#include "tools/offload-bench/model_files.h"
#include "tools/offload-bench/weight_files.h"

namespace offstep::bench {

bool is_optimizer_state(const StoredTensors& tensors);
bool is_adapter(const StoredTensors& tensors);

// Throws if they are not a model that can be trained. `path` names them in errors.
ModelSizes parameters_in(const StoredTensors& tensors, const nlohmann::json& config,
                         const Path& path);
// The same from a config.json alone, which must be that of a decoder like Llama.
ModelSizes parameters_in_config(const Path& path);

}  // namespace offstep::bench
