// Plans how tensors are sliced over ranks, and packed into comm buckets for collectives.
#pragma once

#include <span>
#include <vector>

#include "lib/plan/types.h"

namespace offstep {

// Which rank this is, and of how many.
struct RankPosition {
  int rank = 0;
  int rank_count = 1;
};

// A run of consecutive elements or bytes.
struct Range {
  std::int64_t first = 0, count = 0;

  std::int64_t end() const { return first + count; }
};

// What `a` and `b` have in common; the count is 0 if that is nothing.
Range overlap(Range a, Range b);

// The last slices may be short, or empty. With `whole_blocks`, even a small tensor is cut only
// between blocks, as int8 moments need if their results are not to depend on the number of ranks.
Range slice_of(std::int64_t element_count, RankPosition position, bool whole_blocks = false);

// For each range, the first that equals it. Empty unless the different ones tile the tensor.
std::vector<int> first_holders(std::span<const Range> ranges, std::int64_t element_count);

// The same run of every rank's slice of one tensor, and where it lies in each row.
struct Segment {
  int tensor;
  Range in_slice;
  std::int64_t in_row;
};

// How the buffer of one collective (a comm bucket) is filled. It has a row for each rank, and every
// row holds the same segments, so a rank's slice stays one run whatever the buckets are.
struct CommLayout {
  Format format;
  std::int64_t row_elements = 0;
  std::vector<Segment> segments = {};

  std::int64_t row_bytes() const { return row_elements * size_of(format); }
};

// What each of `term_count` values is multiplied by before they are summed in their own format. It
// is near 1 / term_count and exact in the format, and no order of summing can then overflow.
double reduction_scale(Format format, int term_count);

inline constexpr std::int64_t kRowAlignment = 64;
// The size of a full row, which holds any piece and is a multiple of kRowAlignment.
std::int64_t comm_row_bytes(const Options& options, int rank_count);

// Packs the tensors in the order given, and returns the buckets in the order that they fill up.
std::vector<CommLayout> plan_comm_buckets(std::span<const TensorSpec* const> tensors,
                                          const Options& options, int rank_count,
                                          std::int64_t most_row_bytes);

}  // namespace offstep
