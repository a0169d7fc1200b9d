#include "lib/checkpoint/manifest.h"

#include <charconv>
#include <nlohmann/json.hpp>

#include "lib/base/error.h"
#include "lib/base/numbers.h"
#include "lib/checkpoint/checksum.h"
#include "lib/checkpoint/shard.h"
#include "lib/plan/hyperparameters.h"

namespace offstep::checkpoint {
namespace {

using Json = nlohmann::json;

// The checksum is of the bytes that follow it, so that it does not depend on how JSON is printed.
constexpr std::string_view kOpening = R"({"format":"offstep","checksum":")";
constexpr std::size_t kHexDigits = 16;
constexpr std::size_t kSealedBytes = kOpening.size() + kHexDigits;

template <class... Parts>
[[noreturn]] void refuse(const Parts&... cause) {
  fail(Fault::invalid_argument, cause...);
}

// The parser would otherwise spend memory on every level.
void require_shallow(std::string_view json) {
  int depth = 0;
  bool in_string = false;
  for (std::size_t at = 0; at < json.size(); ++at) {
    const char letter = json[at];
    if (in_string) {
      at += letter == '\\' ? 1 : 0;
      in_string = letter != '"';
    } else if (letter == '"') {
      in_string = true;
    } else if (letter == ']' || letter == '}') {
      --depth;
    } else if ((letter == '[' || letter == '{') && ++depth > kMostManifestDepth) {
      refuse("it is nested deeper than the limit of ", kMostManifestDepth);
    }
  }
}

const Json& field(const Json& object, const char* key, bool (Json::*is_right)() const noexcept) {
  const auto found = object.find(key);
  if (found == object.end() || !((*found).*is_right)()) refuse("it has no valid \"", key, '"');
  return *found;
}

std::int64_t in_range(const Json& value, const char* key, std::int64_t least, std::int64_t most) {
  if (!value.is_number_unsigned() ||
      value.get<std::uint64_t>() > static_cast<std::uint64_t>(most) ||
      value.get<std::int64_t>() < least) {
    refuse("its \"", key, "\" is not a whole number from ", least, " to ", most);
  }
  return value.get<std::int64_t>();
}

std::int64_t count_in(const Json& object, const char* key, std::int64_t most) {
  return in_range(field(object, key, &Json::is_number), key, 0, most);
}

int index_in(const Json& object, const char* key) {
  return static_cast<int>(count_in(object, key, std::numeric_limits<int>::max()));
}

const std::string& string_in(const Json& object, const char* key) {
  return field(object, key, &Json::is_string).get_ref<const std::string&>();
}

bool flag_in(const Json& object, const char* key) {
  return field(object, key, &Json::is_boolean).get<bool>();
}

Format format_in(const Json& object, const char* key) {
  for (const Format format : {Format::bf16, Format::fp16, Format::fp32, Format::int8}) {
    if (string_in(object, key) == name_of(format)) return format;
  }
  refuse("its \"", key, "\" is no type that this version knows");
}

std::uint64_t from_hex(std::string_view digits, const char* key) {
  std::uint64_t value = 0;
  std::from_chars(digits.begin(), digits.end(), value, 16);
  if (hex(value) != digits) refuse("its \"", key, "\" is not in lower-case hexadecimal");
  return value;
}

ParamGroup group_from(const Json& json) {
  const auto number = [&](const char* key) {
    return field(json, key, &Json::is_number).get<double>();
  };
  const ParamGroup group{number("lr"),
                         number("beta1"),
                         number("beta2"),
                         number("eps"),
                         number("weight_decay"),
                         flag_in(json, "maximize"),
                         field(json, "seed", &Json::is_number_unsigned).get<std::uint64_t>(),
                         flag_in(json, "l2_decay")};
  validate(group);
  return group;
}

void read_parts(const Json& json, std::size_t shard_count, TensorRecord& tensor) {
  const Json& firsts = field(json, "first", &Json::is_array);
  const Json& counts = field(json, "count", &Json::is_array);
  if (firsts.size() != shard_count || counts.size() != shard_count) {
    refuse("tensor ", tensor.index, " does not have a part for each shard");
  }
  std::int64_t left = tensor.element_count;
  for (std::size_t shard = 0; shard < shard_count; ++shard) {
    tensor.parts.push_back({in_range(firsts[shard], "first", 0, tensor.element_count),
                            in_range(counts[shard], "count", 0, left)});
    left -= tensor.parts.back().count;
  }
  if (first_holders(tensor.parts, tensor.element_count).empty()) {
    refuse("the parts of tensor ", tensor.index, " do not make a whole");
  }
}

TensorRecord tensor_from(const Json& json, std::size_t shard_count) {
  TensorRecord tensor{.index = index_in(json, "index"),
                      .name = string_in(json, "name"),
                      .shape = string_in(json, "shape"),
                      .format = format_in(json, "dtype"),
                      .moments = format_in(json, "moments"),
                      .group = index_in(json, "group"),
                      .amsgrad = flag_in(json, "amsgrad"),
                      .has_master = flag_in(json, "master_remainder"),
                      .element_count = count_in(json, "elements", kMaxElements),
                      .steps = count_in(json, "step", kMaxSteps)};
  if (json.contains("norm_share")) {
    tensor.norm_share = field(json, "norm_share", &Json::is_number).get<double>();
    if (!(tensor.norm_share >= 0 && tensor.norm_share <= 1))
      refuse("its \"norm_share\" is not from 0 to 1");
  }
  tensor.has_ema = json.contains("ema") && flag_in(json, "ema");
  tensor.external = json.contains("external") && flag_in(json, "external");
  if (tensor.moments == Format::fp16) refuse("its \"moments\" are fp16");
  if (tensor.format == Format::int8) refuse("its \"dtype\" is int8");
  read_parts(json, shard_count, tensor);
  return tensor;
}

ShardRecord shard_from(const Json& json, std::int64_t data_bytes, std::int64_t chunk_bytes) {
  ShardRecord shard{count_in(json, "header_bytes", kMostHeaderBytes),
                    count_in(json, "bytes", 20 * kMaxElements)};
  const std::string_view digits = string_in(json, "checksums");
  const bool adds_up = shard.bytes == shard.header_bytes + data_bytes &&
                       shard.header_bytes % 8 == 0 && (shard.header_bytes > 0) == (data_bytes > 0);
  if (!adds_up || digits.size() != kHexDigits * divide_up(shard.bytes, chunk_bytes)) {
    refuse("a shard's size does not match its tensors, or its checksums");
  }
  for (std::size_t at = 0; at < digits.size(); at += kHexDigits) {
    shard.checksums.push_back(from_hex(digits.substr(at, kHexDigits), "checksums"));
  }
  return shard;
}

Manifest manifest_from(const Json& json) {
  const Json kNone = Json::array();
  Manifest manifest{.generation = hex(from_hex(string_in(json, "generation"), "generation")),
                    .chunk_bytes = in_range(field(json, "chunk_bytes", &Json::is_number),
                                            "chunk_bytes", 4096, 2 * kChunkBytes),
                    .notes = string_in(json, "notes")};
  if (manifest.chunk_bytes % 8 != 0) refuse("its \"chunk_bytes\" is no multiple of 8");
  for (const Json& group : field(json, "groups", &Json::is_array)) {
    manifest.groups[index_in(group, "index")] = group_from(group);
  }
  const Json& shards = field(json, "shards", &Json::is_array);
  if (shards.empty()) refuse("it has no shards");
  std::int64_t room = kMaxElements;
  for (const Json& described : field(json, "tensors", &Json::is_array)) {
    TensorRecord tensor = tensor_from(described, shards.size());
    const bool ascends = manifest.tensors.empty() || manifest.tensors.back().index < tensor.index;
    if (!ascends || !manifest.groups.contains(tensor.group) || (room -= tensor.element_count) < 0) {
      refuse("tensor ", tensor.index, " is out of order, in no group, or too large");
    }
    manifest.tensors.push_back(std::move(tensor));
  }
  int number = 0;
  for (const Json& described :
       json.contains("arrays") ? field(json, "arrays", &Json::is_array) : kNone) {
    TensorRecord array =
        array_record(number++, string_in(described, "name"), string_in(described, "type"),
                     count_in(described, "elements", kMaxElements));
    read_parts(described, shards.size(), array);
    const bool ascends = manifest.tensors.empty() || manifest.tensors.back().index < array.index;
    if (!ascends || (room -= array.element_count) < 0) refuse("its arrays are too large");
    manifest.tensors.push_back(std::move(array));
  }
  for (const Json& shard : shards) {
    const std::vector<Entry> entries = entries_of(manifest.tensors, manifest.shards.size());
    manifest.shards.push_back(shard_from(shard, data_bytes(entries), manifest.chunk_bytes));
  }
  return manifest;
}

Json json_of(const TensorRecord& tensor) {
  Json firsts = Json::array();
  Json counts = Json::array();
  for (const Range& part : tensor.parts) {
    firsts.push_back(part.first);
    counts.push_back(part.count);
  }
  if (!tensor.array_type.empty()) {
    return {{"name", tensor.name},
            {"type", tensor.array_type},
            {"elements", tensor.element_count},
            {"first", std::move(firsts)},
            {"count", std::move(counts)}};
  }
  return {{"index", tensor.index},
          {"name", tensor.name},
          {"shape", tensor.shape},
          {"dtype", name_of(tensor.format)},
          {"moments", name_of(tensor.moments)},
          {"group", tensor.group},
          {"amsgrad", tensor.amsgrad},
          {"master_remainder", tensor.has_master},
          {"elements", tensor.element_count},
          {"step", tensor.steps},
          {"first", std::move(firsts)},
          {"count", std::move(counts)}};
}

}  // namespace

std::int64_t bytes_of_type(std::string_view type) {
  constexpr auto kTypes = std::to_array<std::pair<std::string_view, int>>({{"F64", 8},
                                                                           {"I64", 8},
                                                                           {"C64", 8},
                                                                           {"F32", 4},
                                                                           {"I32", 4},
                                                                           {"BF16", 2},
                                                                           {"F16", 2},
                                                                           {"I16", 2},
                                                                           {"I8", 1},
                                                                           {"U8", 1},
                                                                           {"BOOL", 1},
                                                                           {"F8_E4M3", 1},
                                                                           {"F8_E5M2", 1}});
  for (const auto& [name, bytes] : kTypes) {
    if (name == type) return bytes;
  }
  return 0;
}

TensorRecord array_record(int number, std::string name, std::string type,
                          std::int64_t element_count) {
  if (bytes_of_type(type) == 0)
    refuse(name, " has the type ", type, ", which this version does not know");
  std::string shape = text(element_count, " of ", type);
  return {.index = kFirstArrayIndex + number,
          .name = std::move(name),
          .shape = std::move(shape),
          .element_count = element_count,
          .array_type = std::move(type)};
}

std::string hex(std::uint64_t value) {
  std::string digits(kHexDigits, '0');
  for (char& digit : digits) {
    digit = "0123456789abcdef"[value >> 60];
    value <<= 4;
  }
  return digits;
}

bool starts_like_manifest(std::string_view json) {
  return json.starts_with(kOpening.substr(0, kOpening.find(',')));
}

void seal(std::string& json) {
  if (json.size() < kSealedBytes) return;
  const Bytes rest = std::as_bytes(std::span(json).subspan(kSealedBytes));
  json.replace(kOpening.size(), kHexDigits, hex(checksum_of_joined({&rest, 1})));
}

void require_utf8(const std::string& notes) {
  try {
    static_cast<void>(Json(notes).dump());
  } catch (const Json::exception&) {
    refuse("a checkpoint's notes, and its tensors' shapes, must be UTF-8");
  }
}

std::string to_json(const Manifest& manifest) {
  Json json = {{"version", 1},
               {"generation", manifest.generation},
               {"notes", manifest.notes},
               {"chunk_bytes", manifest.chunk_bytes},
               {"groups", Json::array()},
               {"tensors", Json::array()},
               {"shards", Json::array()}};
  for (const auto& [index, group] : manifest.groups) {
    json["groups"].push_back({{"index", index},
                              {"lr", group.lr},
                              {"beta1", group.beta1},
                              {"beta2", group.beta2},
                              {"eps", group.eps},
                              {"weight_decay", group.weight_decay},
                              {"l2_decay", group.l2_decay},
                              {"maximize", group.maximize},
                              {"seed", group.seed}});
  }
  for (const TensorRecord& tensor : manifest.tensors) {
    const bool is_array = !tensor.array_type.empty();
    Json& described = json[is_array ? "arrays" : "tensors"].emplace_back(json_of(tensor));
    if (tensor.norm_share != 0) described["norm_share"] = tensor.norm_share;
    if (tensor.has_ema) described["ema"] = true;
    if (tensor.external) described["external"] = true;
    const int version = is_array || tensor.external ? 3 : 2;
    if (version == 3 || tensor.norm_share != 0 || tensor.has_ema)
      json["version"] = std::max(json["version"].get<int>(), version);
  }
  for (const ShardRecord& shard : manifest.shards) {
    std::string digits;
    for (const std::uint64_t checksum : shard.checksums) digits += hex(checksum);
    json["shards"].push_back(
        {{"header_bytes", shard.header_bytes}, {"bytes", shard.bytes}, {"checksums", digits}});
  }
  const std::string members = json.dump(-1, ' ', false, Json::error_handler_t::replace).substr(1);
  std::string whole = text(kOpening, hex(0), "\",", members, '\n');
  seal(whole);
  return whole;
}

Manifest parse_manifest(std::string_view json) {
  require_shallow(json);
  const Json parsed = Json::parse(json, nullptr, false);
  if (!starts_like_manifest(json)) {
    const bool is_ours = parsed.is_object() && parsed.value("format", Json()) == "offstep";
    refuse(is_ours ? "it has been reformatted since it was written" : "it is not offstep's");
  }
  if (parsed.is_discarded()) refuse("it is cut short or damaged, and no longer JSON");
  const int version = index_in(parsed, "version");
  if (version > kFormatVersion) {
    refuse("it has format version ", version, ", and offstep " OFFSTEP_VERSION " reads up to ",
           kFormatVersion, ". Upgrade offstep");
  }
  std::string resealed(json);
  seal(resealed);
  if (version < 1 || !json.starts_with(kOpening) || resealed != json) {
    refuse("it does not match its checksum, so it has been damaged or edited");
  }
  return manifest_from(parsed);
}

}  // namespace offstep::checkpoint
