#include "tools/offload-bench/parameters.h"

#include <algorithm>

namespace offstep::bench {
namespace {

using Words = std::initializer_list<const char*>;

bool has_any(std::string_view name, Words words) {
  return std::ranges::any_of(words, [&](const char* word) { return name.find(word) != name.npos; });
}

bool ends_in_any(std::string_view name, Words endings) {
  return std::ranges::any_of(endings, [&](const char* ending) { return name.ends_with(ending); });
}

bool is_floating(const StoredTensor& tensor) {
  const std::string& type = tensor.dtype;
  return type == "BF16" || type == "F16" || type == "F32" || type == "F64";
}

// The buffers that common models save, and a moving average of the weights.
bool is_buffer(std::string_view name, const StoredTensor& tensor) {
  const auto& shape = tensor.shape;
  const bool is_mask = shape.size() == 4 && shape[0] == 1 && shape[1] == 1 && shape[2] == shape[3];
  if (is_mask && ends_in_any(name, {"bias", "mask"})) return true;
  if (is_floating(tensor)) {
    return name.starts_with("model_ema.") ||
           ends_in_any(name, {"inv_freq", "masked_bias", "running_mean", "running_var"});
  }
  return tensor.dtype == "I64" || tensor.dtype == "BOOL" ||
         ends_in_any(name, {"ids", "index", "mask", "num_batches_tracked"});
}

// Packed weights may be few beside a large embedding, so their size alone does not show them.
void refuse_quantized(const StoredTensors& tensors, const nlohmann::json& config,
                      const Path& path) {
  const auto declares = [&](const char* key) {
    return config.contains(key) && config[key].is_object();
  };
  const bool declared = declares("quantization_config") || declares("quantization");
  std::int64_t floating = 0;
  std::int64_t unexplained = 0;
  bool found = false;
  for (const auto& [name, tensor] : tensors) {
    if (is_buffer(name, tensor)) continue;
    if (is_floating(tensor)) {
      floating += tensor.element_count;
      found = found || (declared && ends_in_any(name, {"weight_scale", "weight_scale_inv"}));
    } else {
      unexplained += tensor.element_count;
      found = found || declared || tensor.dtype.starts_with('F') ||
              has_any(name, {"weight", "scale", "zero", "packed", "W_q"}) ||
              ends_in_any(name, {"blocks", "codes", "trellis"});
    }
  }
  if (found || unexplained > floating / 10) {
    refuse(path,
           "it is quantized, and only floating-point weights train. Pass the model that it "
           "was made from, an adapter, or the number of trained parameters");
  }
}

using NamedSizes = std::map<std::string, std::int64_t>;

// The largest of the tensors whose name has one of these endings.
NamedSizes::const_iterator find_largest(const NamedSizes& sizes, Words endings) {
  auto largest = sizes.end();
  for (auto at = sizes.begin(); at != sizes.end(); ++at) {
    if (ends_in_any(at->first, endings) && (largest == sizes.end() || at->second > largest->second))
      largest = at;
  }
  return largest;
}

NamedSizes::const_iterator find_embedding(const NamedSizes& sizes) {
  return find_largest(sizes, {"embed_tokens.weight", "wte.weight", "word_embeddings.weight",
                              "shared.weight", "tok_embeddings.weight", "embed_in.weight"});
}

// The layer that has the embedding's size, and gives the logits.
NamedSizes::const_iterator find_output(const NamedSizes& sizes) {
  const auto embedding = find_embedding(sizes);
  const auto output = find_largest(sizes, {"lm_head.weight", "embed_out.weight", "output.weight"});
  const bool matches =
      embedding != sizes.end() && output != sizes.end() && output->second == embedding->second;
  return matches ? output : sizes.end();
}

std::optional<bool> tie_in(const nlohmann::json& config) {
  for (const char* place : {"/tie_word_embeddings", "/text_config/tie_word_embeddings"}) {
    const nlohmann::json::json_pointer key(place);
    if (config.contains(key) && config[key].is_boolean()) return config[key].get<bool>();
  }
  return std::nullopt;
}

// Returns the tied embedding's size, or 0. Drops the layers in which the files repeat it.
std::int64_t merge_tied_embedding(NamedSizes& sizes, const nlohmann::json& config) {
  if (const auto shared = find_largest(sizes, {"shared.weight"}); shared != sizes.end()) {
    std::erase_if(sizes, [count = shared->second](const auto& other) {
      return other.second == count && other.first.ends_with("coder.embed_tokens.weight");
    });
  }
  const auto embedding = find_embedding(sizes);
  if (embedding == sizes.end()) return 0;
  const auto output = find_output(sizes);
  const bool has_output = output != sizes.end();
  if (!tie_in(config).value_or(!has_output)) return 0;
  if (has_output) sizes.erase(output);
  return embedding->second;
}

}  // namespace

bool is_optimizer_state(const StoredTensors& tensors) {
  return std::ranges::any_of(tensors, [](const auto& entry) {
    return ends_in_any(entry.first, {"exp_avg", "exp_avg_sq", "momentum_buffer"});
  });
}

// An adapter may also hold a few whole layers, such as a classifier's head.
bool is_adapter(const StoredTensors& tensors) {
  const auto adapts = std::ranges::count_if(tensors, [](const auto& entry) {
    return has_any(entry.first, {"lora_", "lora.", "lokr_", "hada_", "ia3_"}) ||
           entry.first.starts_with("base_model.");
  });
  return 2 * adapts > std::ssize(tensors);
}

ModelSizes parameters_in(const StoredTensors& tensors, const nlohmann::json& config,
                         const Path& path) {
  if (is_optimizer_state(tensors))
    refuse(path, "it holds an optimizer's state. Pass the model's folder, or a parameter count");
  refuse_quantized(tensors, config, path);
  NamedSizes sizes;
  for (const auto& [name, tensor] : tensors) {
    if (is_floating(tensor) && !is_buffer(name, tensor) && tensor.element_count > 0)
      sizes[name] = tensor.element_count;
  }
  if (sizes.empty()) refuse(path, "it has no parameters");
  ModelSizes model{{}, merge_tied_embedding(sizes, config)};
  if (const auto found = find_embedding(sizes); found != sizes.end()) {
    model.embedding = found->second;
    model.shape = shape_of_tensors(tensors, tensors.at(found->first), config);
  }
  if (const auto found = find_output(sizes); found != sizes.end()) model.head = found->second;
  model.tensors.reserve(sizes.size());
  for (const auto& [name, count] : sizes) model.tensors.push_back(count);
  return model;
}

ModelSizes parameters_in_config(const Path& path) {
  const nlohmann::json config = read_json(path);
  const auto shape = shape_in_config(config);
  if (!shape || config.contains("quantization_config")) {
    refuse(path,
           "a config alone gives only the tensors of an unquantized, dense decoder like Llama. "
           "Pass the folder with the safetensors files, or a parameter count");
  }
  ModelSizes model = sizes_for(*shape, tie_in(config).value_or(true));  // Transformers' default
  model.source = path.string();
  return model;
}

}  // namespace offstep::bench
