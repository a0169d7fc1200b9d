#include "tools/offload-bench/model_files.h"

#include <cctype>
#include <charconv>
#include <cmath>
#include <numeric>
#include <set>

#include "lib/base/error.h"
#include "lib/checkpoint/file.h"
#include "lib/checkpoint/shard.h"
#include "tools/offload-bench/report.h"

namespace offstep::bench {
namespace {

namespace fs = std::filesystem;
using checkpoint::File;

constexpr double kMostParams = 1e15;

template <class... Parts>
[[noreturn]] void refuse(const fs::path& path, const Parts&... cause) {
  fail(Fault::invalid_argument, "cannot read ", path.string(), ": ", cause...);
}

// Nothing deeper than a shape is wanted, and the parser would spend memory on every level.
nlohmann::json parse_shallow(const std::string& json) {
  return nlohmann::json::parse(
      json, [](int depth, auto, auto&) { return depth <= 3; }, false);
}

// A folder may hold the same weights twice, such as a consolidated file beside its shards.
std::set<fs::path> files_in(const fs::path& folder) {
  if (const fs::path latest = folder / "refs/main"; exists(latest)) {  // in Hugging Face's cache
    const std::string revision = File(latest, File::read).read_start(100);
    return files_in(folder / "snapshots" / revision.substr(0, revision.find_first_of(" \r\n/")));
  }
  if (is_regular_file(folder / "model.safetensors")) return {folder / "model.safetensors"};
  std::set<fs::path> files;
  if (const fs::path path = folder / "model.safetensors.index.json"; exists(path)) {
    const auto index =
        parse_shallow(File(path, File::read).read_start(checkpoint::kMostHeaderBytes));
    if (!index.contains("weight_map")) refuse(path, "it is not JSON with a \"weight_map\"");
    for (const auto& name : index["weight_map"]) {
      if (!name.is_string()) refuse(path, "its \"weight_map\" has something that is no file name");
      files.insert(folder / name.get<std::string>());
    }
    return files;
  }
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (entry.path().extension() == ".safetensors" &&
        !entry.path().filename().string().starts_with('.'))
      files.insert(entry.path());
  }
  if (files.empty()) refuse(folder, "it has no .safetensors file. Give a parameter count instead");
  return files;
}

// Shards are named like model-00001-of-00004.safetensors.
void require_every_shard(const fs::path& path, const std::set<fs::path>& files) {
  for (const fs::path& file : files) {
    const std::string name = file.stem();
    const std::size_t at = name.rfind("-of-");
    if (at == std::string::npos) continue;
    std::size_t shards = 0;
    std::from_chars(name.data() + at + 4, name.data() + name.size(), shards);
    if (files.size() < shards) {
      refuse(path, "it is only ", files.size(), " of a model's ", shards,
             " shards. Give a folder that has them all");
    }
  }
}

nlohmann::json header_of(const fs::path& path) {
  const File file(path, File::read);
  const std::string start = file.read_start(16);
  if (start.starts_with("version https:"))
    refuse(path, "it is a Git LFS pointer. Run git lfs pull");
  std::int64_t length = -1;
  if (start.size() >= sizeof length) std::memcpy(&length, start.data(), sizeof length);
  if (length < 0 ||
      length > std::min<std::int64_t>(checkpoint::kMostHeaderBytes, file.size() - 8)) {
    refuse(path, "it is not a safetensors file, or is cut short");
  }
  nlohmann::json header = parse_shallow(file.read_start(8 + length).substr(8));
  if (!header.is_object()) refuse(path, "its header is not a JSON object");
  header.erase("__metadata__");
  return header;
}

// Files do not mark what is trained. These are the buffers that common models save.
bool is_buffer(std::string_view name, const std::vector<std::uint64_t>& shape) {
  const bool is_mask = shape.size() == 4 && shape[0] == 1 && shape[1] == 1 && shape[2] == shape[3];
  const std::array endings = {"inv_freq", "masked_bias", "running_mean", "running_var"};
  return (is_mask && (name.ends_with("bias") || name.ends_with("mask"))) ||
         std::ranges::any_of(endings, [&](const char* ending) { return name.ends_with(ending); });
}

using NamedSizes = std::map<std::string, std::int64_t>;

// The largest of the tensors whose name has one of these endings.
NamedSizes::const_iterator find_largest(const NamedSizes& sizes,
                                        std::initializer_list<const char*> endings) {
  auto largest = sizes.end();
  for (auto at = sizes.begin(); at != sizes.end(); ++at) {
    const auto ends_name = [&](const char* ending) { return at->first.ends_with(ending); };
    if (std::ranges::any_of(endings, ends_name) &&
        (largest == sizes.end() || at->second > largest->second))
      largest = at;
  }
  return largest;
}

std::optional<bool> tie_in_config(const fs::path& folder) {
  const fs::path path = folder / "config.json";
  if (!is_regular_file(path)) return std::nullopt;
  const auto config =
      parse_shallow(File(path, File::read).read_start(checkpoint::kMostHeaderBytes));
  const auto found = config.find("tie_word_embeddings");
  if (found == config.end() || !found->is_boolean()) return std::nullopt;
  return found->get<bool>();
}

// Returns the tied embedding's size, or 0. Drops the output layer if the files repeat it there.
std::int64_t merge_tied_embedding(NamedSizes& sizes, const fs::path& folder) {
  const auto embedding =
      find_largest(sizes, {"embed_tokens.weight", "wte.weight", "word_embeddings.weight",
                           "shared.weight", "tok_embeddings.weight", "embed_in.weight"});
  if (embedding == sizes.end()) return 0;
  const auto output = find_largest(sizes, {"lm_head.weight", "embed_out.weight", "output.weight"});
  const bool has_output = output != sizes.end() && output->second == embedding->second;
  if (!tie_in_config(folder).value_or(!has_output)) return 0;
  if (has_output) sizes.erase(output);
  return embedding->second;
}

}  // namespace

std::optional<std::int64_t> parse_count(const std::string& word) {
  double value = 0;
  const char* end = word.data() + word.size();
  const char* rest = std::from_chars(word.data(), end, value).ptr;
  if (rest + 1 == end) {
    const std::size_t power = std::string_view("kmbt").find(
        static_cast<char>(std::tolower(static_cast<unsigned char>(*rest))));
    if (power != std::string_view::npos) {
      value = std::round(value * std::pow(1000.0, power + 1));
      ++rest;
    }
  }
  if (rest != end || !(value >= 1 && value <= kMostParams) || value != std::floor(value))
    return std::nullopt;
  return static_cast<std::int64_t>(value);
}

ModelSizes read_model_sizes(const std::string& path) {
  const std::set<std::string> floating = {"BF16", "F16", "F32", "F64"};
  NamedSizes sizes;
  double trained = 0;
  double untrainable = 0;
  const auto files = fs::is_directory(path) ? files_in(path) : std::set<fs::path>{path};
  require_every_shard(path, files);
  for (const fs::path& file : files) {
    const nlohmann::json header = header_of(file);
    for (const auto& [name, tensor] : header.items()) {
      const auto is_count = [](const nlohmann::json& value) { return value.is_number_unsigned(); };
      if (!tensor.contains("dtype") || !tensor["dtype"].is_string() || !tensor.contains("shape") ||
          !tensor["shape"].is_array() || !std::ranges::all_of(tensor["shape"], is_count)) {
        refuse(file, "its tensor ", Json(name).dump(), " has no valid dtype and shape");
      }
      const auto shape = tensor["shape"].get<std::vector<std::uint64_t>>();
      const double count =
          std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies<double>());
      if (!(trained + count <= kMostParams)) refuse(file, "its shapes are too large to be true");
      if (is_buffer(name, shape)) continue;
      if (!floating.contains(tensor["dtype"])) {
        untrainable += count;
      } else if (sizes.try_emplace(name, static_cast<std::int64_t>(count)).second) {
        trained += count;
      }
    }
  }
  if (untrainable > trained / 10) {
    refuse(path,
           "it is quantized, and only floating-point weights train. Give their count instead");
  }
  if (trained == 0) refuse(path, "it has no parameters");
  ModelSizes model{{}, merge_tied_embedding(sizes, files.begin()->parent_path())};
  model.tensors.reserve(sizes.size());
  for (const auto& [name, count] : sizes) model.tensors.push_back(count);
  return model;
}

}  // namespace offstep::bench
