// Calls that the pager refuses, after which it works as before.
#include "test/cpp/paging/paged_weights.h"

TEST_CASE("the pager refuses bad arguments, and goes on") {
  constexpr offstep_status kBad = OFFSTEP_INVALID_ARGUMENT;
  offstep_pager* none = nullptr;
  REFUSED(offstep_pager_create(OFFSTEP_HOST, nullptr), kBad, "created is null");
  REFUSED(offstep_pager_create(-2, &none), kBad, "no device -2");
  REFUSED(offstep_pager_end_pass(none), kBad, "pager is null");
  offstep_pager_destroy(none);

  for (const int device : kPagingDevices) {
    PagedWeights weights(device, {2000, 2000});
    offstep_pager* pager = weights.pager;
    reference::Bytes spare(100);
    auto* unmapped = std::bit_cast<void*>(std::uintptr_t{4096});
    REFUSED(offstep_pager_add(pager, -1, "w", spare.data(), 100, 1), kBad, "negative");
    REFUSED(offstep_pager_add(pager, 1, "w", spare.data(), 100, 1), kBad, "taken");
    REFUSED(offstep_pager_add(pager, 2, "w", nullptr, 100, 1), kBad, "host is null");
    REFUSED(offstep_pager_add(pager, 2, "w", unmapped, 100, 1), kBad, "not all in host memory");
    REFUSED(offstep_pager_add(pager, 2, "w", &weights.host[0][1999], 1, 1), kBad, "overlap");
    for (const std::int64_t bytes : {std::int64_t{0}, std::int64_t{-1}, INT64_MAX})
      REFUSED(offstep_pager_add(pager, 2, "w", spare.data(), bytes, 1), kBad, "w cannot have");

    for (const std::int64_t bytes : {std::int64_t{-1}, INT64_MAX})
      REFUSED(offstep_pager_set_memory(pager, nullptr, bytes), kBad, "budget cannot be");
    REFUSED(offstep_pager_set_memory(pager, unmapped, 4096), kBad, "the pager's memory");

    const std::int32_t index = 0;
    void* pointer = nullptr;
    REFUSED(offstep_pager_acquire(pager, nullptr, 1, nullptr, &pointer), kBad, "indices is null");
    REFUSED(offstep_pager_acquire(pager, &index, 1, nullptr, nullptr), kBad, "pointers is null");
    REFUSED(weights.acquire({0, 2}), kBad, "no paged weight has index 2");
    REFUSED(weights.release({2}), kBad, "index 2");
    REFUSED(offstep_pager_prefetch(pager, 2), kBad, "index 2");
    REFUSED(offstep_pager_remove(pager, 2), kBad, "index 2");
    REFUSED(offstep_pager_before_host_use(pager, 2, 1), kBad, "index 2");
    offstep_pager_stats unsized{};
    REFUSED(offstep_pager_get_stats(pager, &unsized), kBad, "stats.size is 0");

    weights.use({});
    weights.use({0, 1});
    weights.verify();
    OK(offstep_pager_remove(pager, 0));
  }
}

TEST_CASE("a weight is released once for each acquire, and stays where it is until then") {
  constexpr offstep_status kNotNow = OFFSTEP_INVALID_STATE;
  PagedWeights weights(OFFSTEP_HOST, {1000, 1000});
  weights.set_budget(1024);
  REFUSED(weights.acquire({0, 1}), OFFSTEP_OUT_OF_MEMORY, "2048 bytes of paged weights");
  REFUSED(weights.release({0}), kNotNow, "weight 0 is not acquired");
  OK(weights.acquire({0, 0}));
  REFUSED(weights.release({0, 0, 0}), kNotNow, "is not acquired");
  OK(weights.release({0}));
  REFUSED(weights.acquire({1}), OFFSTEP_OUT_OF_MEMORY, "beside those that are acquired");
  REFUSED(offstep_pager_remove(weights.pager, 0), kNotNow, "Release it first");
  REFUSED(offstep_pager_set_memory(weights.pager, nullptr, 0), kNotNow, "weight 0 is acquired");
  OK(weights.release({0}));
  OK(offstep_pager_set_memory(weights.pager, nullptr, 0));
  CHECK(weights.stats().device_bytes == 0);
}

TEST_CASE("a stream that captures a graph can neither acquire nor release") {
  PagedWeights weights(0, {1000, 1000});
  weights.set_budget(1024);
  OK(weights.acquire({0}));
  weights.callers[0].begin_capture();
  REFUSED(weights.acquire({0}), OFFSTEP_INVALID_STATE, "capturing");
  REFUSED(weights.release({0}), OFFSTEP_INVALID_STATE, "capturing");
  weights.callers[0].end_capture();
  OK(weights.release({0}));
  weights.use({1});
  weights.verify();
}
