#include "lib/plan/paged.h"

#include <algorithm>
#include <array>
#include <functional>

#include "lib/base/numbers.h"

namespace offstep {

// Room for the largest weight, and for enough of a block's to compute with while that one comes.
// The two largest are usually the embedding and the output layer, so the third stands for a
// block's.
std::int64_t default_paging_bytes(std::span<const std::int64_t> weight_bytes) {
  std::array<std::int64_t, 3> largest{};
  std::ranges::partial_sort_copy(weight_bytes, largest, std::greater());
  std::int64_t total = 0;
  for (const std::int64_t bytes : weight_bytes) total += round_up(bytes, kPagedAlignmentBytes);
  const std::int64_t first = round_up(largest[0], kPagedAlignmentBytes);
  const std::int64_t third = round_up(largest[2], kPagedAlignmentBytes);
  return third == 0 ? total : std::min(total, first + std::min(4 * third, first + third));
}

}  // namespace offstep
