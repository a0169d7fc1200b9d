// Replaces pthread_create, because ulimit -u does not bind root, and counts other processes too.
#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cerrno>

#include "test/cpp/support/environment.h"
#include "test/cpp/support/folder.h"
#include "test/cpp/support/world.h"

namespace {

constexpr int kNoLimit = 1 << 20;
std::atomic<int> running_threads = 0, most_threads = kNoLimit;

// Lets only so many more threads run at once, while it lives.
struct ThreadLimit {
  explicit ThreadLimit(int more) { most_threads = running_threads + more; }
  ~ThreadLimit() { most_threads = kNoLimit; }
};

struct ThreadStart {
  void* (*body)(void*);
  void* argument;
};

void* run_counted(void* start) {
  const ThreadStart own = *std::unique_ptr<ThreadStart>(static_cast<ThreadStart*>(start));
  void* result = own.body(own.argument);
  --running_threads;
  return result;
}

Snapshot after_steps(const Setup& setup, int steps) {
  Trainer trainer(setup);
  trainer.train(steps);
  return trainer.snapshot();
}

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved
extern "C" int pthread_create(pthread_t* thread, const pthread_attr_t* attributes,
                              void* (*body)(void*), void* argument) noexcept {
  if (++running_threads > most_threads) {
    --running_threads;
    return EAGAIN;
  }
  const auto real = reinterpret_cast<decltype(&pthread_create)>(dlsym(RTLD_NEXT, "pthread_create"));
  return real(thread, attributes, run_counted, new (std::nothrow) ThreadStart{body, argument});
}

TEST_CASE("under a limit on threads fewer workers give the same bits, and say so once") {
  constexpr int kHeadroom = 6;
  for (const Route& route : {kInPlace, kStreamed}) {
    const Setup setup{.route = route, .threads = 4};
    const Snapshot expected = after_steps(setup, 2);
    const int copy_threads = route.transfer == OFFSTEP_TRANSFER_STREAM ? 5 : 0;
    for (int allowed = 1 + copy_threads; allowed <= kHeadroom + 5; ++allowed) {
      INFO(route.name, ", ", allowed, " threads");
      const int before = running_threads;
      const ThreadLimit limit(allowed);
      Trainer trainer(setup);
      trainer.train(2);
      const int workers = std::clamp(allowed - kHeadroom, 1, 4);
      CHECK(trainer.stats().threads == workers);
      CHECK(running_threads - before == workers + copy_threads);
      CHECK(trainer.warnings.size() == (workers < 4 ? 1 : 0));
      CHECK((trainer.snapshot() == expected));
    }
  }
}

TEST_CASE("a call that lacks a thread is refused, and works once the limit is lifted") {
  const Setup setup{.route = kStreamed};
  const Snapshot expected = after_steps(setup, 1);
  for (int allowed = 0; allowed < 6; ++allowed) {
    Trainer trainer(setup, false);
    {
      const ThreadLimit limit(allowed);
      REFUSED(trainer.open(), OFFSTEP_SYSTEM_ERROR, "ulimit -u");
    }
    REQUIRE((trainer.optimizer == nullptr) == (allowed == 0));
    std::vector<offstep_tensor> tensors(trainer.count());
    for (int i = 0; i < trainer.count(); ++i) tensors[i] = trainer.describe(i);
    OK(allowed == 0 ? trainer.open()
                    : offstep_add_tensors(trainer.optimizer, tensors.data(), tensors.size()));
    trainer.train(1);
    CHECK((trainer.snapshot() == expected));
  }
}

TEST_CASE("steps, traces and checkpoints need no new thread") {
  const Setup setup{.route = kStreamed, .threads = 4};
  const Snapshot expected = after_steps(setup, 2);
  for (const int allowed : {0, 1}) {
    const Folder folder;
    const Variable tracing("OFFSTEP_TRACE", folder / "trace");
    Trainer trainer(setup);
    Trainer resumed(setup);
    const ThreadLimit limit(allowed);
    trainer.train(2);
    OK(offstep_save(trainer.optimizer, folder.path(), nullptr, 0));
    OK(offstep_load(resumed.optimizer, folder.path(), 0));
    CHECK((trainer.snapshot() == expected));
    CHECK((resumed.snapshot().exp_avg_sq == expected.exp_avg_sq));
    CHECK(folder.read("trace").find("update") != std::string::npos);
    CHECK(trainer.warnings.empty());
  }
}

TEST_CASE("if one rank cannot start a worker, every rank is refused") {
  const ThreadLimit limit(3);  // the two ranks, and one worker between them
  on_ranks({}, 2, [](const Setup& setup, offstep_ranks&) {
    Trainer trainer(setup, false);
    REFUSED(trainer.open(), OFFSTEP_SYSTEM_ERROR, "cannot start the thread offstep-step");
  });
}
