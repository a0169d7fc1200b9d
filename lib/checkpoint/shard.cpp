#include "lib/checkpoint/shard.h"

#include <bit>
#include <charconv>
#include <cstring>

#include "lib/base/error.h"
#include "lib/base/numbers.h"
#include "simd/int8.h"

namespace offstep::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little, "as safetensors files are");

constexpr PerArray<const char*> kArrayNames = {"values",  "",           "master_remainder", "ema",
                                               "exp_avg", "exp_avg_sq", "max_exp_avg_sq"};
constexpr std::string_view kPrefix = "offstep-";
constexpr std::string_view kHeaderOpening = R"({"__metadata__":{"format":"offstep")";
constexpr std::size_t kLengthBytes = sizeof(std::uint64_t);

const char* type_name(const TensorRecord& tensor, Array array) {
  if (array == kValues) return tensor.array_type.c_str();
  if (array == kMaster) return "I16";
  if (array == kEma) return "F32";
  if (tensor.moments == Format::int8) return "U8";
  return tensor.moments == Format::fp32 ? "F32" : "BF16";
}

}  // namespace

std::int64_t element_bytes(const TensorRecord& tensor, Array array) {
  if (array == kValues) return bytes_of_type(tensor.array_type);
  if (tensor.external || !tensor.array_type.empty()) return 0;
  if (array == kMaster) return tensor.has_master ? 2 : 0;
  if (array == kEma) return tensor.has_ema ? 4 : 0;
  return array != kMaxExpAvgSq || tensor.amsgrad ? size_of(tensor.moments) : 0;
}

bool is_coded(const TensorRecord& tensor, Array array) {
  return array != kValues && element_bytes(tensor, array) == size_of(Format::int8);
}

std::int64_t array_bytes(const TensorRecord& tensor, Array array, std::int64_t element_count) {
  return is_coded(tensor, array) ? simd::int8_bytes(element_count)
                                 : element_bytes(tensor, array) * element_count;
}

std::vector<Entry> entries_of(std::span<const TensorRecord> tensors, std::size_t shard) {
  std::vector<Entry> entries;
  for (const std::int64_t width : {8, 4, 2, 1}) {
    for (std::size_t at = 0; at < tensors.size(); ++at) {
      const std::int64_t count = tensors[at].parts[shard].count;
      for (const Array array : kSavedArrays) {
        if (count == 0 || element_bytes(tensors[at], array) != width) continue;
        entries.push_back({at, array, data_bytes(entries), array_bytes(tensors[at], array, count)});
      }
    }
  }
  return entries;
}

std::int64_t data_bytes(std::span<const Entry> entries) {
  return entries.empty() ? 0 : entries.back().offset + entries.back().bytes;
}

std::string header_of(const Manifest& manifest, std::size_t shard, std::span<const Entry> entries) {
  std::string metadata = text(kHeaderOpening, R"(,"generation":")", manifest.generation, '"');
  std::string members;
  for (const Entry& entry : entries) {
    const TensorRecord& tensor = manifest.tensors[entry.tensor];
    const Range part = tensor.parts[shard];
    const std::string owner = entry.array == kValues
                                  ? text("array", tensor.index - kFirstArrayIndex)
                                  : text(tensor.index);
    if (entry.array == kExpAvg || entry.array == kValues)
      metadata += text(",\"", owner, R"(.first":")", part.first, '"');
    members += text(",\"", owner, '.', kArrayNames.at(entry.array), R"(":{"dtype":")",
                    type_name(tensor, entry.array), R"(","shape":[)",
                    entry.bytes / element_bytes(tensor, entry.array), R"(],"data_offsets":[)",
                    entry.offset, ',', entry.offset + entry.bytes, "]}");
  }
  std::string header = std::string(kLengthBytes, '\0') + metadata + '}' + members + '}';
  header.resize(round_up(std::ssize(header), 8), ' ');
  const std::uint64_t length = header.size() - kLengthBytes;
  std::memcpy(header.data(), &length, sizeof length);
  return header;
}

std::string shard_name(std::string_view generation, std::size_t shard) {
  return text(kPrefix, generation, '-', shard, ".safetensors");
}

std::string draft_name(std::string_view generation) {
  return text(kPrefix, generation, ".draft");
}

std::optional<std::string> generation_of(const std::string& name, std::string_view start) {
  const std::size_t dash = kPrefix.size() + hex(0).size();
  if (name.size() <= dash) return std::nullopt;
  std::uint64_t number = 0;
  std::size_t shard = 0;
  std::from_chars(&name[kPrefix.size()], &name[dash], number, 16);
  std::from_chars(&name[dash + 1], name.data() + name.size(), shard);
  const std::string generation = hex(number);
  // A kill can leave either empty.
  const bool is_draft =
      name == draft_name(generation) && (start.empty() || starts_like_manifest(start));
  const bool is_shard =
      name == shard_name(generation, shard) &&
      (start.empty() ||
       start.substr(std::min(kLengthBytes, start.size())).starts_with(kHeaderOpening));
  return is_draft || is_shard ? std::optional(generation) : std::nullopt;
}

}  // namespace offstep::checkpoint
