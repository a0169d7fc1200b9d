// Chooses the files of a folder that are one model, once.
#include "tools/offload-bench/model_files.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <numeric>
#include <set>

#include "lib/checkpoint/file.h"
#include "tools/offload-bench/parameters.h"

namespace offstep::bench {
namespace {

namespace fs = std::filesystem;

// A set of files, and the tensors in them.
struct Weights : WeightSet {
  explicit Weights(const WeightSet& set) : WeightSet(set), tensors(read_tensors(set.files)) {}

  ModelSizes sizes() const {
    ModelSizes model = parameters_in(tensors, read_json(path.parent_path() / "config.json"), path);
    model.source = path.string() + others;
    return model;
  }
  std::int64_t param_count() const {
    const ModelSizes model = sizes();
    return std::reduce(model.tensors.begin(), model.tensors.end());
  }
  // False if a name is in both.
  bool absorb(const Weights& part, const std::string& prefix = "") {
    others += " and " + part.path.string();
    return std::ranges::all_of(part.tensors, [&](const auto& entry) {
      return tensors.emplace(prefix + entry.first, entry.second).second;
    });
  }

  StoredTensors tensors;
  std::string others;
};

template <class Items, class Project = std::identity>
std::string one_of(const Items& items, Project path_of = {}) {
  std::string list;
  for (const auto& item : items)
    list += (list.empty() ? "" : " or ") + Path(std::invoke(path_of, item)).string();
  return list;
}

std::string without_digits(std::string name) {
  std::erase_if(name, [](unsigned char letter) { return std::isdigit(letter) != 0; });
  return name;
}

// What Transformers and Diffusers load, whatever else is in the folder.
bool is_standard(const WeightSet& set) {
  return set.name == "model" || set.name == "diffusion_pytorch_model";
}

bool is_whole(const WeightSet& set) {
  return set.files.size() > 1 || set.name.starts_with("consolidated");
}

bool has_pickled_weights(const Path& folder) {
  return exists(folder / "pytorch_model.bin") || exists(folder / "pytorch_model.bin.index.json") ||
         exists(folder / "diffusion_pytorch_model.bin");
}

bool is_trainers_checkpoint(const Path& folder) {
  return without_digits(folder.filename()) == "checkpoint-";
}

std::vector<Path> subfolders_with_weights(const Path& folder) {
  std::set<Path> found;
  for (const auto& entry : fs::directory_iterator(folder)) {
    std::error_code unreadable;
    for (const auto& inside : fs::directory_iterator(entry.path(), unreadable)) {
      const Path& file = inside.path();
      if (file.extension() == ".safetensors" || file.stem().string().ends_with("pytorch_model") ||
          file.filename() == "pytorch_model.bin.index.json")
        found.insert(entry.path());
    }
  }
  return {found.begin(), found.end()};
}

// The names of numbered layers, without their numbers. The parts of one model share them.
std::set<std::string> kinds_of_layer(const Weights& weights) {
  std::set<std::string> kinds;
  for (const auto& [name, tensor] : weights.tensors) {
    if (const std::string kind = without_digits(name); kind != name) kinds.insert(kind);
  }
  return kinds;
}

// Files with no index or shard numbers may still be the parts of one model.
std::optional<Weights> as_parts(const std::vector<Weights>& all) {
  Weights whole = all.front();
  for (const Weights& part : all) {
    if (is_whole(part)) return std::nullopt;
    if (&part == all.data()) continue;
    const std::set<std::string> known = kinds_of_layer(whole);
    const std::set<std::string> own = kinds_of_layer(part);
    const bool continues = std::ranges::find_first_of(own, known) != own.end();
    const bool rivals =
        !(own.empty() || known.empty()) || part.param_count() == whole.param_count();
    if ((rivals && !continues) || !whole.absorb(part)) return std::nullopt;
  }
  return whole;
}

bool are_copies(const std::vector<Weights>& all) {
  const Weights& first = all.front();
  const std::int64_t count = first.param_count();  // so it has a tensor
  std::set<std::string> names;
  return std::ranges::all_of(all, [&](const Weights& one) {
    // Files that differ only in a number may each hold a slice of every tensor.
    const bool is_slice = !names.insert(without_digits(one.name)).second && one.files.size() == 1 &&
                          !one.name.ends_with("fp32");
    const bool is_related =
        is_whole(first) || is_whole(one) || one.tensors.contains(first.tensors.begin()->first);
    return one.param_count() == count && is_related && !is_slice;
  });
}

// A download often takes every JSON file, and so an index, but only one form of the weights.
void drop_unused_indexes(std::vector<WeightSet>& sets) {
  const auto is_unused = [](const WeightSet& set) { return set.files.empty(); };
  if (std::ranges::none_of(sets, is_unused)) return;
  std::size_t most_tensors = 0;
  for (const WeightSet& set : sets) {
    if (set.lack.empty()) most_tensors = std::max(most_tensors, read_tensors(set.files).size());
  }
  std::erase_if(sets, [&](const WeightSet& set) {
    return is_unused(set) && 2 * most_tensors >= set.indexed_count;
  });
}

// Leaves the sets that may be the model.
std::vector<Weights> contenders(const Path& folder, std::vector<WeightSet> sets) {
  drop_unused_indexes(sets);
  std::vector<WeightSet> whole = sets;
  std::erase_if(whole, [](const WeightSet& set) { return !set.lack.empty(); });
  if (const auto first = std::ranges::find_if(sets, is_standard); first != sets.end()) {
    if (first->indexed_count > 0) sets = {WeightSet(*first)};
    std::erase_if(sets, std::not_fn(is_standard));
  }
  for (const WeightSet& set : sets) {
    if (set.lack.empty()) continue;
    refuse(folder, set.lack, ". Fetch the rest, or pass ",
           whole.empty() ? "a parameter count" : one_of(whole, &WeightSet::path));
  }
  std::vector<Weights> all(sets.begin(), sets.end());
  for (const auto is_extra : {is_optimizer_state, is_adapter}) {
    const auto extra = [&](const Weights& one) { return is_extra(one.tensors); };
    if (!std::ranges::all_of(all, extra)) std::erase_if(all, extra);
  }
  return all;
}

Weights choose(const Path& folder, const std::vector<Weights>& all) {
  const Weights& first = all.front();
  if (all.size() == 1 || is_optimizer_state(first.tensors)) return first;
  if (auto whole = as_parts(all)) return *whole;
  if (are_copies(all)) return first;
  refuse(folder, "its files may be several models, or copies or slices of one. Pass ",
         one_of(all, &Weights::path), ", or a parameter count");
}

Weights weights_in(const Path& folder);

Weights weights_below(const Path& folder, const std::vector<Path>& below) {
  // Every checkpoint of one run is the same model. The first is the one not still being written.
  const auto is_earlier = [](const Path& a, const Path& b) {
    return std::pair(a.native().size(), a) < std::pair(b.native().size(), b);
  };
  if (below.size() == 1 || std::ranges::all_of(below, is_trainers_checkpoint))
    return weights_in(std::ranges::min(below, is_earlier));
  refuse(folder, "it holds several models. Pass the one that you train: ", one_of(below));
}

Weights weights_in(const Path& folder) {
  if (const Path latest = folder / "refs/main"; exists(latest)) {  // in Hugging Face's cache
    const std::string revision = checkpoint::File(latest, checkpoint::File::read).read_start(100);
    return weights_in(folder / "snapshots" / revision.substr(0, revision.find_first_of(" \r\n/")));
  }
  std::vector<Path> below = subfolders_with_weights(folder);
  // Whatever is at the top of a Diffusers pipeline is an extra.
  if (exists(folder / "model_index.json") && !below.empty()) return weights_below(folder, below);
  // This is how Accelerate saves a run's second model, which may be trained or only a reference.
  if (const Path second = folder / "model_1.safetensors";
      exists(second) && exists(folder / "model.safetensors")) {
    refuse(folder, "it holds several models. Pass the one that you train: ",
           one_of(std::vector{folder / "model.safetensors", second}));
  }
  for (const char* name : {"model.safetensors", "diffusion_pytorch_model.safetensors"}) {
    if (is_regular_file(folder / name)) return Weights(weight_set_of(folder / name));
  }

  const std::vector<Weights> all = contenders(folder, weight_sets_in(folder));
  const bool is_pickled = has_pickled_weights(folder);
  if (all.empty() || is_optimizer_state(all.front().tensors)) {
    if (!below.empty() && !is_pickled) return weights_below(folder, below);
    if (all.empty() && is_directory(folder / "snapshots")) return weights_in(folder / "snapshots");
    if (all.empty()) refuse(folder, "it has no .safetensors file. Give a parameter count instead");
  }
  Weights chosen = choose(folder, all);
  const bool is_main = chosen.name.starts_with("consolidated") ||
                       chosen.name.starts_with("model") ||
                       chosen.name.find("pytorch_model") != std::string::npos;
  if (is_pickled && !is_main) {
    refuse(folder, "its model is in .bin files. Pass a parameter count, or ", chosen.path.string());
  }
  std::erase_if(below, is_trainers_checkpoint);
  if (is_adapter(chosen.tensors) && chosen.name != "adapter_model" && !below.empty()) {
    refuse(folder, "it has an adapter at its top. Pass ", chosen.path.string(), " or ",
           one_of(below));
  }
  return chosen;
}

// Sentence Transformers keeps a model's last layers in folders of their own.
void add_modules(Weights& weights) {
  const Path folder = weights.path.parent_path();
  const nlohmann::json modules = read_json(folder / "modules.json");
  if (!modules.is_array()) return;
  for (const auto& module : modules) {
    if (!module.contains("path") || !module["path"].is_string()) continue;
    const std::string name = module["path"];
    const Path file = folder / name / "model.safetensors";
    if (!name.empty() && exists(file)) weights.absorb(Weights(weight_set_of(file)), name + '.');
  }
}

bool has_only_a_config(const Path& folder) {
  if (!is_directory(folder) || !shape_in_config(read_json(folder / "config.json"))) return false;
  const auto has_files = [](const WeightSet& set) { return !set.files.empty(); };
  return std::ranges::none_of(weight_sets_in(folder), has_files) &&
         subfolders_with_weights(folder).empty();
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

ModelSizes sizes_for(const ModelShape& shape, bool is_tied) {
  const std::int64_t embedding = shape.vocabulary * shape.width;
  ModelSizes model{.tensors = {embedding, shape.width}, .embedding = embedding, .shape = shape};
  (is_tied ? model.tied : model.head) = embedding;
  if (!is_tied) model.tensors.push_back(embedding);
  const std::vector<std::int64_t> block = shape.block_tensors();
  for (std::int64_t layer = 0; layer < shape.layers; ++layer)
    model.tensors.insert(model.tensors.end(), block.begin(), block.end());
  return model;
}

ModelSizes read_model_sizes(const std::string& path) {
  if (Path(path).filename() == "config.json") return parameters_in_config(path);
  if (has_only_a_config(path)) return parameters_in_config(Path(path) / "config.json");
  if (fs::is_directory(path)) {
    Weights weights = weights_in(path);
    add_modules(weights);
    return weights.sizes();
  }
  const WeightSet set = weight_set_of(path);
  if (!set.lack.empty()) refuse(path, set.lack, ". Fetch the rest, or pass a parameter count");
  return Weights(set).sizes();
}

}  // namespace offstep::bench
