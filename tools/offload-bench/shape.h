// The proportions of a transformer, which set the size of its activations and logits.
#pragma once

#include <optional>

#include "tools/offload-bench/weight_files.h"

namespace offstep::bench {

// A decoder like Llama: attention and a gated MLP in each block, each behind an RMS norm.
struct ModelShape {
  std::int64_t layers, width, inner_width;
  std::int64_t query_width, key_width;  // of all heads together
  std::int64_t vocabulary;
  bool is_assumed = false;

  std::vector<std::int64_t> block_tensors() const;  // their sizes, in elements
  std::string description() const;
};

// Llama 3's proportions, at about this many parameters.
ModelShape shape_for_count(std::int64_t params);
// Nothing unless the config is that of such a decoder, and so gives all of its tensors.
std::optional<ModelShape> shape_in_config(const nlohmann::json& config);
// Of any model whose blocks are numbered. What the config does not say follows from the sizes.
std::optional<ModelShape> shape_of_tensors(const StoredTensors& tensors,
                                           const StoredTensor& embedding,
                                           const nlohmann::json& config);

}  // namespace offstep::bench
