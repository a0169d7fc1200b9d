// Its own program, because it replaces malloc. That also counts oneTBB's and operator new's calls.
#include <atomic>
#include <cstdlib>

#include "test/cpp/support/trainer.h"

namespace {
std::atomic<std::int64_t> allocations = 0;
}

// NOLINTBEGIN(bugprone-reserved-identifier): glibc's own names
extern "C" {
void* __libc_malloc(std::size_t size);
void* __libc_memalign(std::size_t alignment, std::size_t size);

void* malloc(std::size_t size) noexcept {
  ++allocations;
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
