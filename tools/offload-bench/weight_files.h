// Reads what a model's files say about their tensors. Reads no weights.
#pragma once

#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "lib/base/error.h"

namespace offstep::bench {

using Path = std::filesystem::path;

inline constexpr double kMostParams = 1e15;

template <class... Parts>
[[noreturn]] void refuse(const Path& path, const Parts&... cause) {
  fail(Fault::invalid_argument, "cannot read ", path.string(), ": ", cause...);
}

// The first levels of a JSON file. It has no members if the file is missing or is not JSON.
nlohmann::json read_json(const Path& path);

// One entry of a safetensors header.
struct StoredTensor {
  std::string dtype;
  std::vector<std::uint64_t> shape;
  std::int64_t element_count;
};
using StoredTensors = std::map<std::string, StoredTensor>;

// A name that several of the files hold counts once.
StoredTensors read_tensors(const std::vector<Path>& files);

// Files that are loaded together: those of an index, the shards of one name, or one file alone.
struct WeightSet {
  std::string name;  // with no extension or shard number, as "model" or "model.fp16"
  Path path;         // what a user passes to choose it
  std::vector<Path> files;
  std::string lack = {};          // what is missing from it, if anything
  std::size_t indexed_count = 0;  // the tensors that its index lists
};

// Every safetensors file of the folder is in one of these. Those with an index come first.
std::vector<WeightSet> weight_sets_in(const Path& folder);
// The set that a file stands for: an index's, a shard's, or else the file alone.
WeightSet weight_set_of(const Path& file);

}  // namespace offstep::bench
