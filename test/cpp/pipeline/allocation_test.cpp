// Its own program, because it replaces malloc. That also counts oneTBB's and operator new's calls.
#include <atomic>
#include <cstdlib>

#include "test/cpp/paging/paged_weights.h"

namespace {
std::atomic<std::int64_t> allocations = 0;
thread_local std::int64_t mallocs_until_failure = 0;  // 0: none fails
}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): glibc's own names
extern "C" {
void* __libc_malloc(std::size_t size);
void* __libc_memalign(std::size_t alignment, std::size_t size);

void* malloc(std::size_t size) noexcept {
  ++allocations;
  if (mallocs_until_failure > 0 && --mallocs_until_failure == 0) return nullptr;
  return __libc_malloc(size);
}

void* aligned_alloc(std::size_t alignment, std::size_t size) noexcept {
  ++allocations;
  return __libc_memalign(alignment, size);
}
}
// NOLINTEND(bugprone-reserved-identifier)

TEST_CASE("a steady step allocates nothing") {
  for (const Route& route : {kInPlace, kStreamed}) {
    for (const Mode mode : {Mode::at_step, Mode::offloaded, Mode::in_backward}) {
      Trainer trainer({.route = route, .mode = mode, .threads = 3});
      if (mode != Mode::in_backward) trainer.options.max_grad_norm = 1;
      trainer.train(2);
      const std::int64_t before = allocations;
      REQUIRE(before > 0);
      int failures = 0;
      for (int round = 0; round < 20; ++round) {
        for (int i = 0; i < trainer.count(); ++i) {
          if (mode == Mode::at_step) {
            trainer.given[i] = trainer.gradients[i];
          } else {
            failures += offstep_gradient_ready(trainer.optimizer, i, trainer.gradients[i], nullptr);
          }
        }
        failures += trainer.step();
      }
      const std::int64_t after = allocations;
      CHECK(after == before);
      CHECK(failures == 0);
    }
  }
}

TEST_CASE("nor does a step in backward, with micro-batches, running clipping and measured waits") {
  const float norm = 100;
  for (const Route& route : {kInPlace, kStreamed}) {
    for (const int clipping : {OFFSTEP_CLIPPING_EXACT, OFFSTEP_CLIPPING_RUNNING}) {
      Trainer trainer(
          ring_model(route, {.threads = 3, .clipping = clipping, .measure_waits = true}));
      offstep_optimizer* optimizer = trainer.optimizer;
      if (clipping == OFFSTEP_CLIPPING_RUNNING) OK(offstep_set_running_limit(optimizer, 1));
      trainer.train(1);
      trainer.accumulate(0);
      trainer.train(1);
      const std::int64_t before = allocations;
      int failures = 0;
      for (int round = 0; round < 24; ++round) {
        for (int batches_left = round % 3; batches_left >= 0; --batches_left) {
          failures += offstep_set_accumulating(optimizer, batches_left);
          // Sometimes the last backward leaves a sum for the step.
          for (int i = trainer.count() - 1; i >= (batches_left == 0 ? round / 12 : 0); --i) {
            const std::byte* gradient = trainer.gradients[i];
            failures += round % 2 == 0 ? offstep_gradient_ready(optimizer, i, gradient, nullptr)
                                       : offstep_gradient_ready_with_norm(optimizer, i, gradient,
                                                                          &norm, nullptr);
          }
        }
        failures += trainer.step();
      }
      const std::int64_t after = allocations;
      CHECK(after == before);
      CHECK(failures == 0);
    }
  }
}

TEST_CASE("a pager reports any allocation that fails, and leaves no weight acquired") {
  std::int64_t failing = 0;
  for (bool more = true; more;) {
    ++failing;
    INFO("allocation ", failing);
    PagedWeights weights(OFFSTEP_HOST, {1000, 1000, 1000});
    weights.close();
    OK(offstep_pager_create(OFFSTEP_HOST, &weights.pager));
    offstep_pager* pager = weights.pager;
    int wrong = 0;
    const auto works = [&](offstep_status status) {
      wrong += status != OFFSTEP_OK && status != OFFSTEP_OUT_OF_MEMORY ? 1 : 0;
      return status == OFFSTEP_OK;
    };

    mallocs_until_failure = failing;
    for (int i = 0; i < 3; ++i) wrong += works(weights.add(i)) || works(weights.add(i)) ? 0 : 1;
    works(offstep_pager_set_memory(pager, nullptr, 2048));
    for (std::int32_t use = 0; use < 9; ++use) {
      const std::int32_t index = use % 3;
      void* pointer = nullptr;
      if (!works(offstep_pager_acquire(pager, &index, 1, nullptr, &pointer))) continue;
      wrong += std::memcmp(pointer, weights.host[index].data(), 1000) != 0 ? 1 : 0;
      wrong += offstep_pager_release(pager, &index, 1, nullptr);
      if (index == 2) works(offstep_pager_end_pass(pager));
    }
    more = std::exchange(mallocs_until_failure, 0) == 0;

    CHECK(wrong == 0);
    for (int i = 0; i < 3; ++i) OK(offstep_pager_remove(pager, i));
  }
  CHECK(failing > 20);
}
