// waited_seconds and bound. Each wait here is made long by the test, and not left to chance.
#include <thread>

#include "lib/base/numbers.h"
#include "test/cpp/support/environment.h"
#include "test/cpp/support/folder.h"
#include "test/cpp/support/on_double.h"
#include "test/cpp/support/world.h"

namespace {

// Of one step whose gradient and weights each take a quarter of a second to cross the link.
offstep_stats over_a_slow_link(Trainer& trainer) {
  const RestoreSettings restore;
  trainer.train(1);
  trainer.backward(1);
  trainer.caller.finish();
  cuda_double::configure({.link_bytes_per_second = 4.0 * static_cast<double>(trainer.bytes(0))});
  OK(trainer.step());
  return trainer.stats();
}

}  // namespace

TEST_SUITE_BEGIN("waits");

TEST_CASE("a slow link is named as the bound, and in the trace, for that iteration only") {
  const Folder folder;
  const Variable trace("OFFSTEP_TRACE", folder / "trace.json");
  Trainer trainer({.route = kGpu, .sizes = {1000}, .measure_waits = true});
  const offstep_stats stats = over_a_slow_link(trainer);
  CHECK(stats.waited_seconds > 0);
  CHECK(stats.waited_seconds <= stats.step_seconds);
  CHECK(stats.bound == std::string("link"));

  OK(trainer.step());  // of no gradients
  CHECK(trainer.stats().waited_seconds == 0);
  CHECK(trainer.stats().bound == std::string("none"));
  CHECK(folder.read("trace.json").c_str() == doctest::Contains("idle for the link"));
}

TEST_CASE("waits are not measured unless the config asks") {
  Trainer trainer({.route = kGpu, .sizes = {1000}});
  const offstep_stats stats = over_a_slow_link(trainer);
  CHECK(stats.waited_seconds == 0);
  CHECK(stats.bound == std::string("none"));
}

TEST_CASE("waiting for the caller's own work does not count") {
  constexpr double kStallSeconds = 0.4;
  Trainer trainer({.route = kGpu, .sizes = {1000}, .measure_waits = true});
  trainer.train(1);
  trainer.backward(1);
  const double start = offstep::now_seconds();
  trainer.caller.stall(static_cast<int>(1e6 * kStallSeconds));
  OK(trainer.step());
  const double elapsed = offstep::now_seconds() - start;
  // However late the meter looks, it puts the end of the stall no earlier than its middle.
  CHECK(trainer.stats().waited_seconds <= elapsed - kStallSeconds / 2);
}

TEST_CASE("a model on the CPU is bound by the cores or by their memory") {
  Trainer trainer({.sizes = {500'000}, .measure_waits = true});
  trainer.train(1);
  std::string bound = "none";
  // On a busy machine, the workers may be done before the caller comes to wait.
  for (int attempt = 0; attempt < 1000 && (attempt < 2 || bound == "none"); ++attempt) {
    trainer.given[0] = trainer.gradients[0];
    OK(trainer.step());
    bound = trainer.stats().bound;
  }
  CHECK((bound == "cores" || bound == "host_memory"));
  CHECK(trainer.stats().waited_seconds > 0);
}

TEST_CASE("a rank that waits for a late one is bound by the collectives") {
  const Setup like{.route = kGpu, .sizes = {1000}, .measure_waits = true};
  on_ranks(like, 2, [](const Setup& setup, offstep_ranks& ranks) {
    Trainer trainer(setup);
    trainer.train(1);
    if (ranks.rank == 1) std::this_thread::sleep_for(std::chrono::milliseconds(500));
    trainer.train(1);
    if (ranks.rank == 0) CHECK(trainer.stats().bound == std::string("collectives"));
  });
}

TEST_SUITE_END();
