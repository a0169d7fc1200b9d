#include "tools/offload-bench/shape.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>

namespace offstep::bench {
namespace {

// With these limits, no sum of a model's sizes overflows.
constexpr std::int64_t kMostLayers = 10'000;
constexpr std::int64_t kMostWidth = 4'000'000;

std::optional<std::int64_t> size_in(const nlohmann::json& config, const char* key,
                                    std::int64_t most = kMostWidth) {
  if (!config.contains(key) || !config[key].is_number_unsigned()) return std::nullopt;
  const auto value = config[key].get<std::int64_t>();
  return value >= 1 && value <= most ? std::optional(value) : std::nullopt;
}

void read_attention(const nlohmann::json& config, ModelShape& shape) {
  const auto heads = size_in(config, "num_attention_heads", kMostLayers);
  if (!heads) return;
  const std::int64_t each = size_in(config, "head_dim", kMostLayers).value_or(shape.width / *heads);
  shape.query_width = *heads * each;
  shape.key_width = size_in(config, "num_key_value_heads", *heads).value_or(*heads) * each;
}

// The MLP takes what attention leaves of the blocks' parameters.
std::int64_t inner_width_for(const ModelShape& shape, std::int64_t params_in_blocks) {
  const std::int64_t attention = 2 * (shape.query_width + shape.key_width + 1);
  return std::max<std::int64_t>(1, (params_in_blocks / shape.layers / shape.width - attention) / 3);
}

bool has_experts(const nlohmann::json& config) {
  return std::ranges::any_of(
      config.get_ref<const nlohmann::json::object_t&>(), [](const auto& item) {
        return item.first.ends_with("experts") && item.second.is_number() && item.second > 1;
      });
}

}  // namespace

std::vector<std::int64_t> ModelShape::block_tensors() const {
  const std::int64_t query = query_width * width;
  const std::int64_t key = key_width * width;
  const std::int64_t mlp = inner_width * width;
  return {width, query, key, key, query, width, mlp, mlp, mlp};
}

std::string ModelShape::description() const {
  return text(layers, layers == 1 ? " block" : " blocks", " of width ", width, ", MLPs of ",
              inner_width, ", a vocabulary of ", vocabulary);
}

ModelShape shape_for_count(std::int64_t params) {
  static constexpr std::int64_t kVocabulary = 128256;
  constexpr std::int64_t kWidthPerLayer = 112;  // 128 in Llama-3-8B, and 102 in Llama-3-70B
  const auto with_width = [](std::int64_t width) {
    return ModelShape{.layers = std::max<std::int64_t>(1, width / kWidthPerLayer),
                      .width = width,
                      .inner_width = width * 7 / 2,
                      .query_width = width,
                      .key_width = std::max<std::int64_t>(1, width / 4),
                      .vocabulary = std::min(kVocabulary, 32 * width),
                      .is_assumed = true};
  };
  const auto outside_blocks = [](const ModelShape& x) { return (2 * x.vocabulary + 1) * x.width; };
  ModelShape shape = with_width(1);
  while (true) {
    const ModelShape wider = with_width(shape.width + std::min<std::int64_t>(shape.width, 64));
    const std::vector<std::int64_t> block = wider.block_tensors();
    if (wider.layers * std::reduce(block.begin(), block.end()) + outside_blocks(wider) > params)
      break;
    shape = wider;
  }
  shape.inner_width = inner_width_for(shape, params - outside_blocks(shape));
  return shape;
}

std::optional<ModelShape> shape_in_config(const nlohmann::json& config) {
  const auto layers = size_in(config, "num_hidden_layers", kMostLayers);
  const auto width = size_in(config, "hidden_size");
  const auto inner = size_in(config, "intermediate_size");
  const auto vocabulary = size_in(config, "vocab_size");
  if (!layers || !width || !inner || !vocabulary || !config.contains("rms_norm_eps") ||
      config.contains("vision_config") || has_experts(config))
    return std::nullopt;
  ModelShape shape{*layers, *width, *inner, *width, *width, *vocabulary};
  read_attention(config, shape);
  const std::vector<std::int64_t> block = shape.block_tensors();
  const auto block_params = static_cast<double>(std::reduce(block.begin(), block.end()));
  if (static_cast<double>(*layers) * block_params > kMostParams) return std::nullopt;
  return shape;
}

std::optional<ModelShape> shape_of_tensors(const StoredTensors& tensors,
                                           const StoredTensor& embedding,
                                           const nlohmann::json& config) {
  const nlohmann::json& own = config.contains("text_config") ? config["text_config"] : config;
  std::int64_t layers = 0;
  std::int64_t params_in_blocks = 0;
  for (const auto& [name, tensor] : tensors) {
    const std::size_t at = std::min(name.find_first_of("0123456789"), name.size());
    std::int64_t number = kMostLayers;
    std::from_chars(name.data() + at, name.data() + name.size(), number);
    if (number >= kMostLayers) continue;
    layers = std::max(layers, number + 1);
    params_in_blocks += tensor.element_count;
  }
  if (layers == 0 || embedding.shape.size() != 2) return std::nullopt;
  const auto width = static_cast<std::int64_t>(embedding.shape[1]);
  ModelShape shape{.layers = size_in(own, "num_hidden_layers", kMostLayers).value_or(layers),
                   .width = width,
                   .inner_width = 0,
                   .query_width = width,
                   .key_width = std::max<std::int64_t>(1, width / 4),
                   .vocabulary = static_cast<std::int64_t>(embedding.shape[0])};
  if (width > kMostWidth) return std::nullopt;
  read_attention(own, shape);
  shape.inner_width =
      size_in(own, "intermediate_size").value_or(inner_width_for(shape, params_in_blocks));
  return shape;
}

}  // namespace offstep::bench
