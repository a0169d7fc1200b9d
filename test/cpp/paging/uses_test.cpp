// What a use of a paged weight sees, and what it costs.
#include <algorithm>
#include <numeric>
#include <random>

#include "test/cpp/paging/paged_weights.h"

namespace {

void use_at_random(int device, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto below = [&](std::int64_t end) { return static_cast<int>(random() % end); };
  Sizes sizes(3 + below(7));
  for (std::int64_t& bytes : sizes)
    bytes = std::int64_t{2} * (1 + below(below(2) == 0 ? 600 : 9000));
  const std::int64_t largest = room_for(std::ranges::max(sizes));
  PagedWeights weights(device, sizes, 3);
  weights.set_budget(largest + below(2 * largest));

  for (int turn = 0, next = 0; turn < 90; ++turn) {
    const int any = below(weights.count());
    const int action = below(20);
    if (action < 2) {
      weights.edit(any);
    } else if (action < 4) {
      OK(offstep_pager_prefetch(weights.pager, any));
    } else if (action == 4) {
      OK(offstep_pager_end_pass(weights.pager));
    } else if (action == 5) {
      OK(offstep_pager_remove(weights.pager, any));
      std::ranges::reverse(weights.host[any]);
      OK(weights.add(any));
    } else if (action == 6 && below(3) == 0) {
      weights.set_budget(largest + below(3 * largest));
    } else {
      Indices indices = {below(4) == 0 ? any : next++ % weights.count()};
      if (below(3) == 0) indices.push_back(below(weights.count()));
      std::int64_t needed = room_for(sizes[indices.front()]);
      if (indices.back() != indices.front()) needed += room_for(sizes[indices.back()]);
      if (needed <= std::ssize(weights.budget)) {
        weights.use(indices, below(3), below(6) == 0 ? 1500 : 0);
      } else {
        REFUSED(weights.acquire(indices), OFFSTEP_OUT_OF_MEMORY, "Raise the budget");
      }
    }
  }
  weights.verify();
}

void forward_and_backward(PagedWeights& weights) {
  for (int i = 0; i < weights.count(); ++i) weights.use({i});
  for (int i = weights.count() - 1; i > 0; --i) weights.use({i});
  OK(offstep_pager_end_pass(weights.pager));
}

// An embedding, blocks with small and large matrices, and an output layer.
Sizes transformer_sizes(std::int64_t embedding_bytes) {
  Sizes sizes = {embedding_bytes};
  for (int block = 0; block < 3; ++block) sizes.insert(sizes.end(), {2000, 500, 7000, 7000});
  sizes.push_back(embedding_bytes);
  return sizes;
}

}  // namespace

TEST_CASE("every use sees its weight, within the budget, whatever the order, streams and edits") {
  for (const int device : kPagingDevices) {
    for (std::uint64_t seed = 0; seed < 12; ++seed) {
      INFO("device ", device, ", seed ", seed);
      use_at_random(device, seed);
    }
  }
}

TEST_CASE("at the default budget, no use after the first pass is a miss") {
  for (const int device : kPagingDevices) {
    for (const std::int64_t embedding_bytes : {3000, 7000, 9000, 20000, 60000}) {
      INFO("device ", device, ", embedding ", embedding_bytes);
      PagedWeights weights(device, transformer_sizes(embedding_bytes));
      forward_and_backward(weights);
      const offstep_pager_stats first = weights.stats();
      for (int pass = 0; pass < 3; ++pass) forward_and_backward(weights);
      weights.verify();
      CHECK(first.misses > 0);
      CHECK(weights.stats().misses == first.misses);
      CHECK(weights.stats().peak_device_bytes == first.default_bytes);
      CHECK(first.default_bytes < first.host_bytes * 2 / 3);
    }
  }
}

TEST_CASE("what a larger budget holds is not fetched again") {
  const auto bytes_in_third_pass = [](std::int64_t budget) {
    PagedWeights weights(OFFSTEP_HOST, Sizes(20, 1024));
    weights.set_budget(budget);
    for (int pass = 0; pass < 2; ++pass) forward_and_backward(weights);
    const std::int64_t before = weights.stats().bytes_to_device;
    forward_and_backward(weights);
    return weights.stats().bytes_to_device - before;
  };
  CHECK(bytes_in_third_pass(20480) == 0);
  CHECK(bytes_in_third_pass(15360) <= 2 * 5 * 1024);
}

TEST_CASE("weights that fit beside an acquired one are moved until they do") {
  PagedWeights weights(OFFSTEP_HOST, {512, 512, 512, 1024});
  weights.set_budget(2048);
  OK(weights.acquire({0, 1, 2}));
  OK(weights.release({1, 2}));
  weights.use({2, 3});  // weight 2 lay in the middle of what is free
  weights.verify();
  REFUSED(weights.acquire({1, 2, 3}), OFFSTEP_OUT_OF_MEMORY, "beside those that are acquired");
}

TEST_CASE("a prefetched weight keeps its room for its use, but not for ever") {
  PagedWeights weights(OFFSTEP_HOST, Sizes(5, 512));
  weights.set_budget(1024);
  const auto misses_in_passes = [&](int count) {
    const std::int64_t before = weights.stats().misses;
    for (int pass = 0; pass < count; ++pass) {
      for (int i = 0; i < 4; ++i) weights.use({i});
      OK(offstep_pager_end_pass(weights.pager));
    }
    return weights.stats().misses - before;
  };
  const auto is_miss = [&](int index) {
    const std::int64_t before = weights.stats().misses;
    weights.use({index});
    return weights.stats().misses > before;
  };
  misses_in_passes(2);
  OK(offstep_pager_prefetch(weights.pager, 4));
  SUBCASE("used") {
    misses_in_passes(1);
    CHECK_FALSE(is_miss(4));
  }
  SUBCASE("never used") {
    misses_in_passes(3);
    CHECK(is_miss(4));
  }
}
