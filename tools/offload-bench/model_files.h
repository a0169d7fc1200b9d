// The size of a model, from what a user types.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tools/offload-bench/shape.h"

namespace offstep::bench {

// "8B", "1.5b", "350M", "7e9" or "134217728".
std::optional<std::int64_t> parse_count(const std::string& word);

// The sizes of a model's tensors, in elements.
struct ModelSizes {
  std::vector<std::int64_t> tensors;
  std::int64_t tied = 0;       // the embedding, if the output layer shares it
  std::int64_t embedding = 0;  // the input's, tied or not
  std::int64_t head = 0;       // the output layer, unless it is tied
  std::string source = {};     // the files that were counted, if any
  std::optional<ModelShape> shape = std::nullopt;
};

// The tensors of a decoder that has this shape.
ModelSizes sizes_for(const ModelShape& shape, bool is_tied);

// Of the parameters in a safetensors file, a model folder or a config.json. Reads no weights.
ModelSizes read_model_sizes(const std::string& path);

}  // namespace offstep::bench
