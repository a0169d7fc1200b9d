#include <algorithm>
#include <map>
#include <utility>

#include "test/cpp/support/environment.h"
#include "test/cpp/support/trainer.h"

using namespace reference;

namespace {

Snapshot trained(const Setup& setup, double max_grad_norm, bool overlap = false) {
  Trainer trainer(setup);
  trainer.options.max_grad_norm = max_grad_norm;
  trainer.options.overlap = overlap ? 1 : 0;
  trainer.train(3);
  return trainer.snapshot();
}

}  // namespace

TEST_CASE("scaled and clipped steps match float64, in weights, moments, norm and counts") {
  for (const Route& route : kRoutes) {
    INFO(std::string(route.name));
    Trainer trainer({.route = route, .format = Format::fp32});
    trainer.options.gradient_scale = 0.25;
    trainer.options.max_grad_norm = 35;  // only rounds with the large tensor exceed it
    std::vector<AdamW> expected;
    expected.reserve(trainer.count());
    for (int i = 0; i < trainer.count(); ++i) {
      expected.push_back({decode(trainer.initial_weights(i), Format::fp32)});
    }
    for (int round = 0; round < 6; ++round) {
      std::map<int, std::vector<double>> gradients;
      double total = 0;
      for (int i = 0; i < trainer.count(); ++i) {
        if ((round + i) % 3 == 0) continue;
        OK(trainer.give(i, trainer.gradient(i, round)));
        gradients[i] = decode(trainer.gradient(i, round), Format::fp32);
        total = std::hypot(total, 0.25 * norm(gradients[i]));
      }
      OK(trainer.step());
      CHECK(std::abs(trainer.stats().grad_norm / total - 1) < 1e-6);
      for (const auto& [i, gradient] : gradients) {
        expected[i].step(gradient, 0.25 * std::min(1.0, 35 / (total + 1e-6)));
      }
    }
    const Snapshot found = trainer.snapshot();
    for (int i = 0; i < trainer.count(); ++i) {
      CHECK(found.steps[i] == 4);
      CHECK(excess(decode(found.weights[i], Format::fp32), expected[i].w, 1e-6, 1e-8) <= 1);
      CHECK(excess(decode(found.exp_avg[i], Format::fp32), expected[i].m, 1e-6, 2e-8) <= 1);
      CHECK(excess(decode(found.exp_avg_sq[i], Format::fp32), expected[i].v, 1e-6, 0) <= 1);
    }
  }
}

TEST_CASE("every route, mode, thread count and bucket size gives the same bits") {
  std::mt19937 random(5);
  for (Setup setup : kPrecisions) {
    for (const double limit : {double{INFINITY}, 1.0}) {
      setup.route = kInPlace;
      setup.mode = Mode::at_step;
      const Snapshot plain = trained(setup, limit);
      for (const Route& route : kRoutes) {
        for (const Mode mode : {Mode::at_step, Mode::offloaded, Mode::in_backward}) {
          if (mode == Mode::in_backward && limit == 1) continue;
          setup.route = route;
          setup.mode = mode;
          setup.threads = 1 + static_cast<int>(random() % 4);
          setup.bucket_bytes = std::int64_t{1} << (10 + random() % 12);
          setup.null_stream = random() % 2 == 0;
          INFO(std::string(route.name), ", mode ", mode, ", bucket_bytes ", setup.bucket_bytes);
          REQUIRE(trained(setup, limit, random() % 2 == 0) == plain);
        }
      }
    }
  }
}

TEST_CASE("two NUMA nodes give the same bits as one") {
  const Snapshot one_node = trained({}, 1);
  const Variable shape("HWLOC_SYNTHETIC", "pack:2 numa:1 core:1 pu:1");
  CHECK(Trainer({}).stats().numa_nodes == 2);
  for (const Route& route : kRoutes) {
    for (const Mode mode : {Mode::at_step, Mode::offloaded}) {
      CHECK(trained({.route = route, .mode = mode}, 1) == one_node);
    }
  }
}

TEST_CASE("one NaN in the last element skips the whole step, and the next is as if it never was") {
  for (const Route& route : kRoutes) {
    for (const Mode mode : {Mode::at_step, Mode::offloaded}) {
      Trainer trainer({.route = route, .mode = mode});
      trainer.options.max_grad_norm = 1;
      trainer.train(2);
      const Snapshot before = trainer.snapshot();
      std::vector<double> poisoned(trainer.setup.sizes.back());
      poisoned.back() = NAN;
      trainer.backward(2);
      OK(trainer.give(5, encode(poisoned, Format::bf16)));
      OK(trainer.step());
      CHECK(trainer.snapshot() == before);
      CHECK(trainer.stats().skipped_steps == 1);
      CHECK(trainer.warnings.at(0).c_str() ==
            doctest::Contains("gradient of tensor 5 is not finite"));
      trainer.backward(2);
      OK(trainer.step());
      CHECK(trainer.snapshot() == trained({}, 1));
    }
  }
}

TEST_CASE("skips warn with back-off, and the fiftieth in a row is an error") {
  Trainer trainer({.sizes = {3}});
  trainer.options.skip_nonfinite = 1;
  const auto step_on = [&](double value) {
    OK(trainer.give(0, filled(3, value, Format::bf16)));
    return trainer.step();
  };
  for (int i = 0; i < 49; ++i) OK(step_on(INFINITY));
  OK(step_on(1));
  for (int i = 0; i < 49; ++i) OK(step_on(INFINITY));
  CHECK(trainer.warnings.size() == 7);  // skips 1, 2, 4, ..., 64
  REFUSED(step_on(INFINITY), OFFSTEP_NONFINITE, "50 steps in a row");
  OK(step_on(1));
  CHECK(trainer.snapshot().steps[0] == 2);
}

TEST_CASE("a norm that the caller gives clips as the host's own would, in one pass") {
  Trainer trainer({.route = kGpu});
  trainer.options.max_grad_norm = 1;
  for (int round = 0; round < 3; ++round) {
    trainer.backward(round);
    OK(offstep_gradient_norm(trainer.optimizer, trainer.given.data(), trainer.given.size(),
                             &trainer.options.grad_norm));
    OK(trainer.step());
    CHECK(trainer.stats().norm_seconds == 0);
  }
  CHECK(trainer.snapshot() == trained({}, 1));
  trainer.backward(0);
  trainer.options.grad_norm = INFINITY;
  OK(trainer.step());
  CHECK(trainer.stats().last_step_skipped == 1);
}

TEST_CASE("announced edits and moves of weights are what the next step updates") {
  std::vector<Snapshot> results;
  for (const Route& route : kRoutes) {
    Trainer trainer({.route = route, .master_weights = true});
    trainer.train(1);
    trainer.weights[5] = trainer.caller.allocate(trainer.bytes(5));
    for (const int i : {1, 5}) {
      trainer.caller.write(trainer.weights[i], filled(trainer.setup.sizes[i], 8, Format::bf16));
      OK(offstep_set_weights(trainer.optimizer, i, trainer.weights[i]));
    }
    trainer.train(1);
    results.push_back(trainer.snapshot());
    for (const int i : {1, 5})
      CHECK(std::abs(mean(decode(results.back().weights[i], Format::bf16)) - 8) < 0.02);
    CHECK(results.back() == results.front());
  }
}

TEST_CASE("each byte crosses the link once, and tiny neighbours share their copies") {
  for (const Route& route : {kStreamed, kGpu}) {
    // 256 bytes each, so that they are neighbours on the GPU too, in allocations of their own.
    Trainer trainer(
        {.route = route, .bucket_bytes = 0, .sizes = std::vector<std::int64_t>(2000, 128)}, false);
    if (route.device == OFFSTEP_HOST) {
      std::byte* flat = trainer.caller.allocate(std::size_t{4000} * 256);
      for (std::ptrdiff_t i = 0; i < 2000; ++i) {
        trainer.weights[i] = flat + i * 256;
        trainer.gradients[i] = flat + (2000 + i) * 256;
      }
    }
    OK(trainer.open());
    trainer.options.max_grad_norm = 1;
    trainer.train(2);
    CHECK(trainer.stats().bytes_to_host == 3 * 2000 * 256);  // the weights once, and two gradients
    CHECK(trainer.stats().bytes_to_device == 2 * 2000 * 256);
    if (route.device == OFFSTEP_HOST) CHECK(trainer.stats().copies == 5);
  }
}

TEST_CASE("state written back into a new optimizer resumes the run exactly") {
  for (Setup setup : kPrecisions) {
    setup.route = kGpu;
    Trainer first(setup);
    first.train(2);
    const Snapshot saved = first.snapshot();
    Trainer second(setup);
    for (int i = 0; i < second.count(); ++i) {
      offstep_state state{};
      state.size = sizeof state;
      OK(offstep_get_state(second.optimizer, i, &state));
      std::ranges::copy(saved.exp_avg[i], static_cast<std::byte*>(state.exp_avg));
      std::ranges::copy(saved.exp_avg_sq[i], static_cast<std::byte*>(state.exp_avg_sq));
      std::ranges::copy(saved.master[i], reinterpret_cast<std::byte*>(state.master_remainder));
      OK(offstep_set_step_count(second.optimizer, i, saved.steps[i]));
      second.caller.write(second.weights[i], saved.weights[i]);
    }
    second.backward(2);
    OK(second.step());
    CHECK(second.snapshot() == trained(setup, INFINITY));
  }
}

TEST_CASE("leased state outlives its optimizer") {
  Trainer trainer({});
  trainer.train(1);
  const Bytes expected = trainer.snapshot().exp_avg[1];
  offstep_state state{};
  state.size = sizeof state;
  offstep_lease* lease = nullptr;
  OK(offstep_get_state(trainer.optimizer, 1, &state));
  OK(offstep_lease_state(trainer.optimizer, &lease));
  offstep_destroy(std::exchange(trainer.optimizer, nullptr));
  CHECK(std::memcmp(state.exp_avg, expected.data(), expected.size()) == 0);
  offstep_release_state(lease);
}
