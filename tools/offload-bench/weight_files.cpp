#include "tools/offload-bench/weight_files.h"

#include <fnmatch.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <optional>
#include <regex>
#include <set>

#include "lib/checkpoint/file.h"
#include "lib/checkpoint/shard.h"

namespace offstep::bench {
namespace {

using checkpoint::File;

// Nothing deeper than a shape is wanted, and the parser would spend memory on every level.
nlohmann::json parse_shallow(const std::string& json) {
  return nlohmann::json::parse(
      json, [](int depth, auto, auto&) { return depth <= 3; }, false);
}

nlohmann::json header_of(const Path& path) {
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

constexpr const char* kIndexPattern = "*.safetensors.index*.json";

bool is_named(const Path& file, const char* pattern) {
  return fnmatch(pattern, file.filename().c_str(), FNM_PERIOD) == 0;
}

std::set<Path> files_named(const Path& folder, const char* pattern) {
  std::set<Path> files;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (is_named(entry.path(), pattern) && !entry.is_directory()) files.insert(entry.path());
  }
  return files;
}

std::string without(std::string name, std::string_view part) {
  const std::size_t at = name.find(part);
  return at == std::string::npos ? name : name.erase(at, part.size());
}

WeightSet indexed_by(const Path& path) {
  const nlohmann::json index = read_json(path);
  if (!index.contains("weight_map")) refuse(path, "it is not JSON with a \"weight_map\"");
  std::set<Path> files;
  for (const auto& name : index["weight_map"]) {
    if (!name.is_string()) refuse(path, "its \"weight_map\" has something that is no file name");
    files.insert(path.parent_path() / name.get<std::string>());
  }
  WeightSet set{without(path.stem(), ".safetensors.index"), path, {}};
  set.indexed_count = index["weight_map"].size();
  for (const Path& file : files) {
    if (exists(file)) {
      set.files.push_back(file);
    } else if (set.lack.empty()) {
      set.lack = text(path.filename().string(), " lists ", file.filename(), ", which is missing");
    }
  }
  return set;
}

// The parts of a name such as model-00001-of-00004.safetensors.
struct ShardName {
  std::string name;
  int total;
};

std::optional<ShardName> shard_name_of(const Path& file) {
  static const std::regex numbered(R"((|.*\D)(\d{1,9})-of-(\d{1,9})(|\D.*))");
  // These number whole models, as in epoch-3-of-5.
  static const std::regex whole(
      "(.*[^a-z])?(epoch|step|iter|iteration|checkpoint|ckpt|fold|run|seed|trial|sample|stage|round"
      "|best|top|version|v)[-_.]?",
      std::regex::icase);
  const std::string stem = file.stem();
  std::smatch parts;
  if (!std::regex_match(stem, parts, numbered) || std::regex_match(parts.str(1), whole))
    return std::nullopt;
  const std::string start = parts.str(1).substr(0, parts.str(1).find_last_not_of("-_.") + 1);
  return ShardName{without(start, ".safetensors") + parts.str(4), std::stoi(parts[3])};
}

WeightSet with_its_shards(const Path& file, const std::set<Path>& others) {
  const auto own = shard_name_of(file);
  if (!own) return {file.stem(), file, {file}};
  WeightSet set{own->name, file, {}};
  for (const Path& other : others) {
    const auto shard = shard_name_of(other);
    if (shard && shard->name == own->name && shard->total == own->total) set.files.push_back(other);
  }
  if (std::ssize(set.files) < own->total) {
    set.lack = text("by their names, the files like ", file.filename().string(), " are only ",
                    set.files.size(), " of a model's ", own->total, " shards");
  }
  return set;
}

}  // namespace

nlohmann::json read_json(const Path& path) {
  if (!is_regular_file(path)) return {};
  return parse_shallow(File(path, File::read).read_start(checkpoint::kMostHeaderBytes));
}

StoredTensors read_tensors(const std::vector<Path>& files) {
  StoredTensors tensors;
  double total = 0;
  for (const Path& file : files) {
    const nlohmann::json header = header_of(file);
    for (const auto& [name, tensor] : header.items()) {
      const auto is_count = [](const nlohmann::json& value) { return value.is_number_unsigned(); };
      if (!tensor.contains("dtype") || !tensor["dtype"].is_string() || !tensor.contains("shape") ||
          !tensor["shape"].is_array() || !std::ranges::all_of(tensor["shape"], is_count)) {
        refuse(file, "its tensor ", nlohmann::json(name).dump(), " has no valid dtype and shape");
      }
      const auto shape = tensor["shape"].get<std::vector<std::uint64_t>>();
      const double count =
          std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies<double>());
      total += count;
      if (!(total <= kMostParams)) refuse(file, "its shapes are too large to be true");
      tensors.try_emplace(name,
                          StoredTensor{tensor["dtype"], shape, static_cast<std::int64_t>(count)});
    }
  }
  return tensors;
}

std::vector<WeightSet> weight_sets_in(const Path& folder) {
  std::vector<WeightSet> sets;
  std::set<Path> rest = files_named(folder, "*.safetensors");
  const auto add = [&](WeightSet set) {
    for (const Path& file : set.files) rest.erase(file);
    sets.push_back(std::move(set));
  };
  for (const Path& index : files_named(folder, kIndexPattern)) add(indexed_by(index));
  while (!rest.empty()) add(with_its_shards(*rest.begin(), rest));
  return sets;
}

WeightSet weight_set_of(const Path& file) {
  if (is_named(file, kIndexPattern)) return indexed_by(file);
  return with_its_shards(file, files_named(absolute(file).parent_path(), "*.safetensors"));
}

}  // namespace offstep::bench
