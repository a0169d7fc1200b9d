// Everything goes by way of bf16, which holds int8's values exactly, and is finer than they are.
#include "lib/checkpoint/convert.h"

#include <algorithm>
#include <cstring>

#include "lib/base/numbers.h"
#include "simd/int8.h"

namespace offstep::checkpoint {
namespace {

using simd::kBlockElements;
using Halves = std::span<std::uint16_t>;

constexpr std::int64_t kRunElements = 1024 * kBlockElements;

// One shard's part of a saved array.
struct Source {
  Path path;
  std::int64_t offset;
  Range part;
};

// A run of a held array, counted in the whole tensor. It starts at one of that array's blocks.
struct Run {
  std::size_t tensor;
  Array array;
  Range range;
};

simd::Moment moment_of(Array array) {
  return array == kExpAvg ? simd::Moment::first : simd::Moment::second;
}

std::uint16_t nearest_bf16(std::uint32_t bits) {
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return 0x7FC0;
  return static_cast<std::uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

// `first` counts from the start of the source's part.
void read_values(const Source& source, Format format, Array array, std::int64_t first,
                 Halves values, std::vector<std::byte>& scratch) {
  const File file(source.path, File::read);
  const std::int64_t offset = source.offset + first * size_of(format);
  if (format == Format::bf16) return file.read_at(offset, std::as_writable_bytes(values));
  const std::int64_t bytes = std::ssize(values) * size_of(format);
  const std::int64_t skipped = first % kBlockElements;
  scratch.resize(bytes + divide_up(skipped + std::ssize(values), kBlockElements));
  file.read_at(offset, std::span(scratch).first(bytes));
  if (format == Format::int8) {
    file.read_at(source.offset + source.part.count + first / kBlockElements,
                 std::span(scratch).subspan(bytes));
    return decode_int8(moment_of(array), scratch.data(), &scratch[bytes], skipped, values);
  }
  for (std::size_t i = 0; i < values.size(); ++i) {
    std::uint32_t bits = 0;
    std::memcpy(&bits, &scratch[4 * i], 4);
    values[i] = nearest_bf16(bits);
  }
}

void write_values(const HeldTensor& held, Array array, std::int64_t first, Halves values) {
  const Format format = held.record.moments;
  std::byte* start = held.arrays.at(array);
  std::byte* to = start + first * size_of(format);
  if (format == Format::int8) {
    encode_int8(moment_of(array), values, to, start + held.part.count + first / kBlockElements);
  } else if (format == Format::bf16) {
    std::memcpy(to, values.data(), values.size_bytes());
  } else {
    for (std::size_t i = 0; i < values.size(); ++i) {
      const std::uint32_t bits = std::uint32_t{values[i]} << 16;
      std::memcpy(to + 4 * i, &bits, 4);
    }
  }
}

}  // namespace

bool needs_converting(const TensorRecord& saved, const HeldTensor& held, Array array) {
  if (array == kMaster || array == kEma || element_bytes(saved, array) == 0) return false;
  if (saved.moments != held.record.moments) return true;
  return saved.moments == Format::int8 && std::ranges::none_of(saved.parts, [&](Range part) {
           return part.first == held.part.first && part.count == held.part.count;
         });
}

void convert_moments(const Path& folder, const Manifest& manifest,
                     std::span<HeldTensor* const> targets, int threads) {
  std::map<std::pair<std::size_t, Array>, std::vector<Source>> sources;
  for (std::size_t shard = 0; shard < manifest.shards.size(); ++shard) {
    for (const Entry& entry : entries_of(manifest.tensors, shard)) {
      const TensorRecord& saved = manifest.tensors[entry.tensor];
      const HeldTensor& held = *targets[entry.tensor];
      if (overlap(saved.parts[shard], held.part).count == 0) continue;
      if (!needs_converting(saved, held, entry.array)) continue;
      sources[{entry.tensor, entry.array}].push_back(
          {folder / shard_name(manifest.generation, shard),
           manifest.shards[shard].header_bytes + entry.offset, saved.parts[shard]});
    }
  }
  std::vector<Run> runs;
  for (const auto& [key, unused] : sources) {
    const Range part = targets[key.first]->part;
    for (std::int64_t first = part.first; first < part.end(); first += kRunElements) {
      runs.push_back({key.first, key.second, overlap(Range{first, kRunElements}, part)});
    }
  }

  in_parallel(threads, std::ssize(runs), [&](std::int64_t task, std::vector<std::byte>& scratch) {
    const Run& run = runs[task];
    std::vector<std::uint16_t> values(run.range.count);
    for (const Source& source : sources.at({run.tensor, run.array})) {
      const Range common = overlap(source.part, run.range);
      if (common.count == 0) continue;
      read_values(source, manifest.tensors[run.tensor].moments, run.array,
                  common.first - source.part.first,
                  Halves(values).subspan(common.first - run.range.first, common.count), scratch);
    }
    const HeldTensor& held = *targets[run.tensor];
    write_values(held, run.array, run.range.first - held.part.first, values);
  });
}

}  // namespace offstep::checkpoint
