#include <doctest/doctest.h>

#include <algorithm>
#include <random>
#include <utility>

#include "lib/plan/budget.h"
#include "lib/plan/layout.h"
#include "lib/plan/placement.h"

using namespace offstep;
using doctest::Contains;

namespace {

std::vector<TensorSpec> one_tensor(double count, Format format) {
  return {{.name = "w",
           .element_count = static_cast<std::int64_t>(count),
           .format = format,
           .device = 0}};
}

std::int64_t bytes_each(Format format, const Options& options, int device = 0) {
  return choose_precision({.name = "w", .format = format, .device = device}, options)
             .bytes_for(1000) /
         1000;
}

}  // namespace

TEST_CASE("each precision takes the bytes that the manual says") {
  CHECK(bytes_each(Format::bf16, {}) == 8);
  CHECK(bytes_each(Format::bf16, {.master_weights = true}) == 10);
  CHECK(bytes_each(Format::bf16, {.master_weights = true, .moments = Format::fp32}) == 14);
  CHECK(bytes_each(Format::fp16, {.moments = Format::bf16}) == 14);
  CHECK(bytes_each(Format::fp32, {}) == 16);
  CHECK(host_bytes_for(one_tensor(256, Format::bf16), {.moments = Format::int8}) == 6 * 256 + 2);
  CHECK(bytes_each(Format::bf16, {}, kHost) == 4);
  CHECK(bytes_each(Format::bf16, {.gradients = GradientMode::offloaded}) == 8);
  CHECK(bytes_each(Format::bf16, {.master_weights = true, .gradients = GradientMode::offloaded}) ==
        12);
}

TEST_CASE("stepping in backward takes 6.4 bytes a parameter, or 4.4 with int8, from 300M up") {
  for (const auto& [width, layers] : {std::pair{1024, 22}, {2048, 16}, {4096, 32}, {8192, 80}}) {
    std::vector<TensorSpec> model;
    double parameters = 0;
    const auto add = [&, columns = width](std::int64_t rows) {
      model.push_back({.name = "w", .element_count = rows * columns, .device = 0});
      parameters += static_cast<double>(rows * columns);
    };
    add(32000);
    for (int layer = 0; layer < layers; ++layer) {
      for (const int rows : {1, 3 * width, width, 1, 4 * width, 4 * width}) add(rows);
    }
    REQUIRE(parameters > 300e6);
    for (const auto& [moments, most] : {std::pair{Format::bf16, 6.4}, {Format::int8, 4.4}}) {
      const Options options{.moments = moments, .gradients = GradientMode::step_in_backward};
      const std::int64_t bytes = host_bytes_for(placed(model, options, std::nullopt, 0), options);
      CHECK(static_cast<double>(bytes) / parameters <= most);
      CHECK(static_cast<double>(bytes) / parameters > most - 0.4);
    }
  }
}

TEST_CASE("a layout covers every element once, with aligned arrays that do not overlap") {
  std::mt19937 random(3);
  for (int trial = 0; trial < 200; ++trial) {
    const Options options{.master_weights = random() % 2 == 0,
                          .transfer = random() % 2 == 0 ? Transfer::stream : Transfer::automatic,
                          .gradients = static_cast<GradientMode>(random() % 3),
                          .bucket_bytes = std::int64_t{1} << random() % 24};
    std::vector<TensorSpec> specs(1 + random() % 12);
    for (TensorSpec& spec : specs) {
      spec.element_count = static_cast<std::int64_t>(random() % (1U << random() % 22));
      spec.format = static_cast<Format>(random() % 3);
      spec.amsgrad = random() % 4 == 0;
    }
    const std::vector threads = {static_cast<int>(random() % 2), 3, 1};
    const Layout layout = plan_layout(specs, options, threads);

    std::array<std::vector<std::pair<std::int64_t, std::int64_t>>, kSlabKinds> used;
    for (std::size_t i = 0; i < specs.size(); ++i) {
      const TensorLayout& tensor = layout.tensors[i];
      std::int64_t next = 0;
      for (const PieceRange& piece : tensor.pieces) {
        REQUIRE((piece.first == next && piece.count > 0 && piece.first % simd::kNormElements == 0));
        REQUIRE(threads.at(piece.node) > 0);
        if (const std::int64_t slot = plan_staging(specs, options).slot_bytes) {
          REQUIRE(piece.count * size_of(specs[i].format) <= slot);
        }
        next += piece.count;
      }
      REQUIRE(next == specs[i].element_count);
      for (std::size_t array = 0; array < kArrayCount; ++array) {
        const std::int64_t bytes = tensor.precision.element_bytes[array];
        if (bytes == 0) continue;
        const SlabOffset& place = tensor.arrays[array];
        REQUIRE(place.offset % bytes == 0);
        used[place.slab].emplace_back(place.offset, place.offset + bytes * next);
      }
    }
    std::int64_t total = 0;
    for (std::size_t slab = 0; slab < kSlabKinds; ++slab) {
      std::ranges::sort(used[slab]);
      std::int64_t end = 0;
      for (const auto& range : used[slab]) REQUIRE(std::exchange(end, range.second) <= range.first);
      REQUIRE(end <= layout.slab_bytes[slab]);
      total += layout.slab_bytes[slab];
    }
    REQUIRE(total <= host_bytes_for(specs, options) + 50000);
  }
}

TEST_CASE("nodes get work in proportion to their threads, and hold the memory that they step") {
  const Layout layout = plan_layout(one_tensor(1e9, Format::bf16), {}, std::vector{6, 2});
  double first_node = 0;
  for (const PieceRange& piece : layout.tensors[0].pieces) {
    if (piece.node == 0) first_node += static_cast<double>(piece.count);
    for (const Array array : {kWeights, kGradient, kExpAvg, kExpAvgSq}) {
      const SlabOffset& place = layout.tensors[0].arrays[array];
      const std::int64_t byte = place.offset + 2 * piece.first;
      const auto range = std::ranges::find_if(layout.node_ranges, [&](const NodeRange& r) {
        return r.start.slab == place.slab && byte >= r.start.offset &&
               byte < r.start.offset + r.bytes;
      });
      REQUIRE((range != layout.node_ranges.end() && range->node == piece.node));
    }
  }
  CHECK(first_node / 1e9 == doctest::Approx(0.75).epsilon(0.01));
}

TEST_CASE("a GPU's state stays on its socket while it fits there") {
  const std::vector<NodeCapacity> nodes = {
      {0, 0, 4, 100}, {1, 0, 3, 100}, {2, 1, 2, 100}, {5, 1, 1, 100}};
  CHECK(choose_nodes(nodes, 5, 140) == std::vector{0, 0, 2, 1});
  CHECK(choose_nodes(nodes, 5, 160) == std::vector{4, 3, 2, 1});
  CHECK(choose_nodes(nodes, 3, 1) == std::vector{4, 3, 2, 1});
  CHECK(choose_nodes(nodes, std::nullopt, 0) == std::vector{4, 3, 2, 1});
}

TEST_CASE(
    "state that does not fit is refused with what it needs, what is free and what would fit") {
  const FreeMemory free{70'000'000'000, "this cgroup"};
  CHECK_NOTHROW(require_room(one_tensor(8.03e9, Format::bf16), {}, free));
  CHECK_THROWS_WITH(require_room(one_tensor(8.03e9, Format::fp32), {}, free),
                    "8.03B parameters need 128 GB of host memory, but this cgroup has 70 GB free. "
                    "With the model loaded in bf16 they need 64.2 GB. That would fit.");
  CHECK_THROWS_WITH(require_room(one_tensor(6.5e9, Format::bf16),
                                 {.master_weights = true, .moments = Format::fp32}, free),
                    Contains("With the default moments they need 65 GB. That would fit."));
  CHECK_THROWS_WITH(require_room(one_tensor(10e9, Format::bf16), {}, free),
                    Contains("With moments=\"int8\" they need 60.1 GB. That would fit."));
  CHECK_THROWS_WITH(require_room(one_tensor(70e9, Format::bf16), {}, free),
                    Contains("they need 421 GB. No option fits"));
}
