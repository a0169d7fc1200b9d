// Where a weight goes in the device's buffer, and how large that buffer is by default.
#include "lib/paging/room.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <limits>
#include <random>
#include <vector>

#include "lib/plan/paged.h"

namespace {

using offstep::paging::Occupant;

// What taking one room costs: how soon an evicted weight is needed, and the evicted bytes.
struct Eviction {
  std::size_t nearest = std::numeric_limits<std::size_t>::max();
  std::int64_t bytes = 0;

  bool is_better_than(const Eviction& other) const {
    return nearest != other.nearest ? nearest > other.nearest : bytes < other.bytes;
  }
};

Eviction eviction_for(const std::vector<Occupant>& occupants, std::int64_t start,
                      std::int64_t bytes) {
  Eviction eviction;
  for (const Occupant& occupant : occupants) {
    if (occupant.offset >= start + bytes || occupant.offset + occupant.bytes <= start) continue;
    eviction.nearest = std::min(eviction.nearest, occupant.distance);
    eviction.bytes += occupant.bytes;
  }
  return eviction;
}

}  // namespace

TEST_CASE("the chosen room is as good as the best of all offsets") {
  std::mt19937_64 random(1);
  const auto below = [&](std::int64_t end) { return static_cast<std::int64_t>(random() % end); };
  int refusals = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    INFO("trial ", trial);
    const std::int64_t capacity = below(50);
    const std::int64_t bytes = 1 + below(14);
    const std::size_t least_distance = below(5);
    std::vector<Occupant> occupants;
    for (std::int64_t at = below(3), size = 0; at + (size = 1 + below(8)) <= capacity;) {
      const std::size_t distance = below(6) == 0 ? Eviction().nearest : below(6);
      occupants.push_back({at, size, distance});
      at += size + (below(2) == 0 ? below(7) : 0);
    }
    std::optional<Eviction> best;
    for (std::int64_t start = 0; start + bytes <= capacity; ++start) {
      const Eviction eviction = eviction_for(occupants, start, bytes);
      if (eviction.nearest >= least_distance && (!best || eviction.is_better_than(*best)))
        best = eviction;
    }

    const auto room = offstep::paging::choose_room(occupants, capacity, bytes, least_distance);
    REQUIRE(room.has_value() == best.has_value());
    if (!room || !best) {
      ++refusals;
      continue;
    }
    REQUIRE((*room >= 0 && *room + bytes <= capacity));
    REQUIRE_FALSE(best->is_better_than(eviction_for(occupants, *room, bytes)));
  }
  CHECK((refusals > 500 && refusals < 4500));
}

TEST_CASE("the default budget holds any weight beside a block's, and never more than all") {
  const auto budget = [](const std::vector<std::int64_t>& sizes) {
    return offstep::default_paging_bytes(sizes);
  };
  CHECK(budget({}) == 0);
  CHECK(budget({1}) == 512);
  CHECK(budget({513, 512}) == 1536);
  CHECK(budget(std::vector<std::int64_t>(100, 1024)) == 3 * 1024);
  CHECK(budget({51200, 1024, 512, 1024, 1024, 51200}) == 51200 + 4 * 1024);

  std::mt19937_64 random(2);
  for (int trial = 0; trial < 1000; ++trial) {
    std::vector<std::int64_t> sizes(3 + random() % 20);
    for (std::int64_t& size : sizes) size = 1 + std::int64_t(random() % (1U << random() % 24));
    const std::int64_t found = budget(sizes);
    std::ranges::sort(sizes, std::greater());
    REQUIRE(budget(sizes) == found);
    std::int64_t total = 0;
    for (std::int64_t& size : sizes) total += size = (size + 511) / 512 * 512;
    REQUIRE(found % 512 == 0);
    REQUIRE(found >= sizes[0] + 2 * sizes[2]);
    REQUIRE(found <= std::min(total, 3 * sizes[0]));
  }
}
