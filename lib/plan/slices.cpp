#include "lib/plan/slices.h"

#include <algorithm>
#include <bit>
#include <map>
#include <utility>

#include "lib/base/numbers.h"
#include "lib/plan/layout.h"

namespace offstep {

Range overlap(Range a, Range b) {
  const std::int64_t first = std::max(a.first, b.first);
  return {first, std::max<std::int64_t>(0, std::min(a.end(), b.end()) - first)};
}

Range slice_of(std::int64_t element_count, RankPosition position, bool whole_blocks) {
  std::int64_t length = divide_up(element_count, position.rank_count);
  // The kernels are fastest on whole blocks. This makes a slice 1.6% longer at most.
  if (whole_blocks || length >= 64 * simd::kBlockElements)
    length = round_up(length, simd::kBlockElements);
  const std::int64_t first = std::min(length * position.rank, element_count);
  return {first, std::min(length, element_count - first)};
}

std::vector<int> first_holders(std::span<const Range> ranges, std::int64_t element_count) {
  std::map<std::pair<std::int64_t, std::int64_t>, int> distinct;
  std::vector<int> holders;
  for (const Range& range : ranges) {
    holders.push_back(
        distinct.try_emplace({range.first, range.count}, holders.size()).first->second);
  }
  std::int64_t covered = 0;
  for (const auto& [range, holder] : distinct) {
    const auto [first, count] = range;
    if (count > 0 && first != covered) return {};
    covered += count;
  }
  return covered == element_count ? holders : std::vector<int>();
}

double reduction_scale(Format format, int term_count) {
  // A power of two changes no digit. But in fp16, where small gradients are subnormal, it would
  // lose more of them than dividing by the count does. With a multiple of 1 / 2048, every partial
  // sum stays below a number that has fp16's 11 bits, and so cannot round up past it.
  constexpr int kFp16Steps = 2048;
  if (format != Format::fp16 || term_count > kFp16Steps)
    return 1.0 / std::bit_ceil(static_cast<unsigned>(term_count));
  const int steps = kFp16Steps / term_count;
  return static_cast<double>(steps) / kFp16Steps;
}

std::int64_t comm_row_bytes(const Options& options, int rank_count) {
  // So that a slot is one bucket. Larger collectives than these gain nothing.
  constexpr std::int64_t kMostSlotBytes = std::int64_t{256} << 20;
  const std::int64_t share = std::min(options.bucket_bytes, kMostSlotBytes) / (rank_count + 1);
  return round_up(std::max(share, largest_piece_bytes(options)), kRowAlignment);
}

std::vector<CommLayout> plan_comm_buckets(std::span<const TensorSpec* const> tensors,
                                          const Options& options, int rank_count,
                                          std::int64_t most_row_bytes) {
  std::vector<CommLayout> layouts;
  // One for each type, so that a few fp32 tensors among bf16 ones do not each end a comm bucket.
  std::map<Format, CommLayout> open;
  const auto close = [&](CommLayout& layout) {
    layout.row_elements = round_up(layout.row_bytes(), kRowAlignment) / size_of(layout.format);
    if (!layout.segments.empty()) layouts.push_back(std::exchange(layout, {layout.format}));
  };

  for (const TensorSpec* tensor : tensors) {
    const Format format = tensor->format;
    CommLayout& layout = open.try_emplace(format, CommLayout{format}).first->second;
    Range rest = slice_of(tensor->total_elements, {0, rank_count}, options.slices_whole_blocks());
    while (true) {
      const std::int64_t room = most_row_bytes / size_of(format) - layout.row_elements;
      const bool fits = rest.count <= room;
      const std::int64_t count = fits ? rest.count : room - room % piece_elements(format, options);
      if (count > 0) {
        layout.segments.push_back({tensor->index, {rest.first, count}, layout.row_elements});
        layout.row_elements += count;
      }
      if (fits) break;
      rest = {rest.first + count, rest.count - count};
      close(layout);
    }
  }
  for (auto& [format, layout] : open) close(layout);
  return layouts;
}

}  // namespace offstep
