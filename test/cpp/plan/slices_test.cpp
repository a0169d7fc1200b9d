// The pure planning among ranks: slices, comm buckets and memory.
#include "lib/plan/slices.h"

#include <doctest/doctest.h>

#include <map>
#include <random>

#include "lib/plan/budget.h"
#include "test/cpp/support/reference.h"

using namespace offstep;

TEST_CASE("slices tile a tensor, and none is much above its share") {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    const auto count = static_cast<std::int64_t>(random() >> (22 + trial % 42));
    const int size = 1 + static_cast<int>(random() % (trial % 8 == 0 ? 512 : 8));
    std::int64_t next = 0;
    std::int64_t longest = 0;
    for (int rank = 0; rank < size; ++rank) {
      const Range slice = slice_of(count, {rank, size});
      next = slice.first == next && slice.count >= 0 ? slice.end() : -1;
      longest = std::max(longest, slice.count);
    }
    REQUIRE(next == count);
    REQUIRE(static_cast<double>(longest) <= 1.016 * static_cast<double>(count) / size + 1);
  }
}

TEST_CASE("comm buckets hold every element once, start on pieces, and are more than half full") {
  std::mt19937_64 random(2);
  for (int trial = 0; trial < 300; ++trial) {
    const int size = 1 + static_cast<int>(random() % 5);
    const std::int64_t row_bytes = std::int64_t{65536} << (random() % 3);
    std::vector<TensorSpec> specs(40);
    std::vector<const TensorSpec*> order;
    for (TensorSpec& spec : specs) {
      spec.index = static_cast<int>(order.size());
      spec.format = static_cast<Format>(random() % 3);
      spec.total_elements = static_cast<std::int64_t>(random() >> (45 + random() % 19));
      order.push_back(&spec);
    }
    const Options smallest_pieces{.bucket_bytes = 1};
    std::map<int, std::int64_t> covered;
    int short_ones = 0;
    for (const CommLayout& layout : plan_comm_buckets(order, smallest_pieces, size, row_bytes)) {
      std::int64_t used = 0;
      for (const auto& [tensor, in_slice, in_row] : layout.segments) {
        REQUIRE(
            (in_row == used && in_slice.first == covered[tensor] && in_slice.first % 8192 == 0));
        REQUIRE(specs[tensor].format == layout.format);
        used += in_slice.count;
        covered[tensor] += in_slice.count;
      }
      REQUIRE((used <= layout.row_elements && layout.row_bytes() <= row_bytes));
      short_ones += 2 * layout.row_bytes() < row_bytes ? 1 : 0;
    }
    CHECK(short_ones <= 3);  // the last of each type
    for (const TensorSpec& spec : specs) {
      REQUIRE(covered[spec.index] == slice_of(spec.total_elements, {0, size}).count);
    }
  }
}

TEST_CASE("shards may repeat or be empty, but not overlap in part or leave a gap") {
  const auto holders = [](const std::vector<Range>& ranges) { return first_holders(ranges, 9); };
  CHECK(holders({{5, 4}, {0, 5}, {5, 4}, {9, 0}, {0, 5}}) == std::vector{0, 1, 0, 3, 1});
  CHECK(holders({{0, 5}, {4, 4}}).empty());
  CHECK(holders({{0, 4}, {5, 4}}).empty());
  CHECK(holders({{0, 4}, {4, 4}}).empty());
}

TEST_CASE("ranks on one machine count together against its memory") {
  const std::vector<TensorSpec> slice = {
      {.name = "w", .element_count = 1'000'000'000, .device = 0}};
  const FreeMemory free{20'000'000'000, "this machine"};
  CHECK_NOTHROW(require_room(slice, {}, free, 2));
  CHECK_THROWS_WITH(
      require_room(slice, {}, free, 3),
      doctest::Contains("8 GB of host memory on each of 3 ranks, but this machine has 20 GB"));
}

TEST_CASE("scaled fp16 terms have a finite sum, for any number of ranks and in any order") {
  const auto rounded = [](double x) { return reference::fp16_value(reference::fp16_bits(x)); };
  for (int count = 1; count <= 2048; count += count < 130 ? 1 : 137) {
    const double scale = reduction_scale(Format::fp16, count);
    CHECK((rounded(scale) == scale && scale * count > 1 - count / 2048.0 - 1e-9));
    // Rounding is monotonic, so the largest sum of n terms joins two largest sums.
    std::vector<double> largest(count + 1);
    largest[1] = rounded(65504 * scale);
    for (int n = 2; n <= count; ++n) {
      for (int k = 1; k < n; ++k) largest[n] = std::max(largest[n], largest[k] + largest[n - k]);
      largest[n] = rounded(largest[n]);
    }
    CHECK(largest[count] <= 65504);
  }
}
