// The layout of one rank's safetensors file. It follows from the manifest, so the reader checks a
// file's header by its checksum and never parses it. Pure.
#pragma once

#include "lib/checkpoint/manifest.h"
#include "lib/plan/precision.h"

namespace offstep::checkpoint {

inline constexpr std::int64_t kMostHeaderBytes = 100'000'000;  // as in the safetensors library

// Weights are never saved, so their place holds the values of an array of the caller's.
inline constexpr Array kValues = kWeights;
// The arrays that a checkpoint holds, in a shard's order.
inline constexpr std::array kSavedArrays = {kExpAvg, kExpAvgSq, kMaxExpAvgSq,
                                            kMaster, kEma,      kValues};

// 0 for an array that the tensor does not have.
std::int64_t element_bytes(const TensorRecord& tensor, Array array);
// Whether its elements are int8 codes, which their scales follow.
bool is_coded(const TensorRecord& tensor, Array array);
// With those scales.
std::int64_t array_bytes(const TensorRecord& tensor, Array array, std::int64_t element_count);

// Where one array of one tensor lies in a shard's file.
struct Entry {
  std::size_t tensor;  // its place in the manifest
  Array array;
  std::int64_t offset, bytes;  // from the end of the header
};

// In the file's order: the wider type first, so that every element is aligned.
std::vector<Entry> entries_of(std::span<const TensorRecord> tensors, std::size_t shard);
std::int64_t data_bytes(std::span<const Entry> entries);

// All that comes before the data.
std::string header_of(const Manifest& manifest, std::size_t shard, std::span<const Entry> entries);

std::string shard_name(std::string_view generation, std::size_t shard);
std::string draft_name(std::string_view generation);  // of a manifest that is not yet committed

// The generation of a file that has the name of a shard or a draft, and starts as one would.
std::optional<std::string> generation_of(const std::string& name, std::string_view start);

}  // namespace offstep::checkpoint
