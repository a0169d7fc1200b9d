// What a collective does, once every rank has come to it.
#pragma once

#include <algorithm>
#include <vector>

#include "offstep/offstep.h"
#include "test/cpp/support/reference.h"

namespace cuda_double {

struct Part {
  int kind;  // OFFSTEP_REDUCE_SCATTER and so on
  const std::byte* input;
  std::byte* output;
  std::int64_t count;
  reference::Format format;  // when reducing
  int root = 0;
  double scale = 1;

  bool matches(const Part& other) const {
    return kind == other.kind && count == other.count && root == other.root &&
           scale == other.scale && (kind != OFFSTEP_REDUCE_SCATTER || format == other.format);
  }
};

inline void reduce_for(std::size_t rank, const std::vector<Part>& parts) {
  const auto [kind, input, output, count, format, root, scale] = parts[rank];
  const std::int64_t bytes = count * size_of(format);
  const auto rounded = [format = format](const std::vector<double>& values) {
    return reference::decode(reference::encode(values, format), format);
  };
  std::vector<double> sums(count);
  for (const Part& part : parts) {
    const std::byte* row = part.input + rank * bytes;
    std::vector<double> values = reference::decode({row, row + bytes}, format);
    // As in NCCL, every product and every partial sum is rounded to the format.
    for (double& value : values) value *= scale;
    values = rounded(values);
    for (std::int64_t i = 0; i < count; ++i) sums[i] += values[i];
    sums = rounded(sums);
  }
  std::ranges::copy(reference::encode(sums, format), output);
}

inline void carry_out(const std::vector<Part>& parts) {
  for (std::size_t rank = 0; rank < parts.size(); ++rank) {
    const Part& own = parts[rank];
    if (own.kind == OFFSTEP_REDUCE_SCATTER) {
      reduce_for(rank, parts);
    } else if (own.kind == OFFSTEP_ALL_GATHER) {
      std::byte* to = own.output;
      for (const Part& part : parts) to = std::copy_n(part.input, own.count, to);
    } else if (static_cast<int>(rank) != own.root) {
      std::copy_n(parts[own.root].input, own.count, own.output);
    }
  }
}

}  // namespace cuda_double
