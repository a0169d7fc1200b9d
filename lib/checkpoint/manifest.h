// What a checkpoint holds, and its JSON form. docs/checkpoints.md is the format's reference. Pure.
#pragma once

#include <map>
#include <string_view>

#include "lib/plan/slices.h"

namespace offstep::checkpoint {

// Version 2 adds the clipping history and the average, and version 3 external tensors and the
// caller's arrays. A checkpoint is written as the earliest version that holds it.
inline constexpr int kFormatVersion = 3;
inline constexpr std::int64_t kMostManifestBytes = std::int64_t{64} << 20;
inline constexpr int kMostManifestDepth = 8;
inline constexpr std::int64_t kChunkBytes = std::int64_t{1} << 20;
inline constexpr const char* kManifestName = "manifest.json";

// What a manifest says of one tensor.
struct TensorRecord {
  int index = 0;
  std::string name, shape;
  Format format = Format::bf16, moments = Format::bf16;
  int group = 0;
  bool amsgrad = false, has_master = false;
  std::int64_t element_count = 0, steps = 0;
  double norm_share = 0;          // running clipping's history; 0 for none
  std::vector<Range> parts = {};  // by shard
  bool has_ema = false;
  bool external = false;        // it has none of AdamW's arrays
  std::string array_type = {};  // set if this is no tensor, but an array of the caller's
};

// The caller's arrays are recorded as tensors that follow all the real ones.
inline constexpr int kFirstArrayIndex = 1 << 24;
TensorRecord array_record(int number, std::string name, std::string type,
                          std::int64_t element_count);
// Of a type that is named as in safetensors, or 0 if that is unknown.
std::int64_t bytes_of_type(std::string_view type);

// What a manifest says of one rank's file.
struct ShardRecord {
  std::int64_t header_bytes = 0, bytes = 0;  // both 0 for a shard with no data, which has no file
  std::vector<std::uint64_t> checksums = {};
};

// The contents of manifest.json, which describes a checkpoint and commits it.
struct Manifest {
  std::string generation;
  std::int64_t chunk_bytes = kChunkBytes;
  std::map<int, ParamGroup> groups = {};
  std::vector<TensorRecord> tensors = {};  // by index
  std::vector<ShardRecord> shards = {};
  std::string notes = {};
};

std::string to_json(const Manifest& manifest);

// Throws Fault::invalid_argument with the cause. What it returns is consistent in itself.
Manifest parse_manifest(std::string_view json);

// By its first bytes, whatever its version, and even if it is damaged further on.
bool starts_like_manifest(std::string_view json);

// Sets the checksum of a manifest's text to match the rest of it.
void seal(std::string& json);

void require_utf8(const std::string& notes);
std::string hex(std::uint64_t value);

}  // namespace offstep::checkpoint
