// Gradients that are handed over during backward.
#include "test/cpp/support/trainer.h"

using namespace reference;

namespace {

std::vector<double> sum_of(const Trainer& trainer, int tensor) {
  std::vector<float> values(trainer.setup.sizes[tensor]);
  OK(offstep_read_sum(trainer.optimizer, tensor, values.data()));
  return {values.begin(), values.end()};
}

}  // namespace

TEST_CASE("sums and norms match float64 when micro-batches vary, miss tensors and are scaled") {
  for (const Route& route : kRoutes) {
    INFO(std::string(route.name));
    Trainer trainer({.route = route, .mode = Mode::offloaded, .master_weights = true});
    int round = 0;
    for (const int micro_batches : {3, 1, 5}) {
      std::vector<std::vector<double>> expected;
      for (const std::int64_t size : trainer.setup.sizes) expected.emplace_back(size);
      for (int batch = 0; batch < micro_batches; ++batch, ++round) {
        for (int i = 0; i < trainer.count(); ++i) {
          const double scale = batch == 1 ? -0.5 : 1;
          const bool used = (round + i) % 4 != 0;
          if (used) OK(trainer.give(i, trainer.gradient(i, round)));
          OK(offstep_scale_sum(trainer.optimizer, i, scale));
          const std::vector<double> added = decode(trainer.gradient(i, round), Format::bf16);
          for (std::size_t k = 0; k < added.size(); ++k) {
            expected[i][k] = (expected[i][k] + (used ? added[k] : 0)) * scale;
          }
        }
      }
      double total = 0;
      double found = 0;
      for (int i = 0; i < trainer.count(); ++i) {
        CHECK(excess(sum_of(trainer, i), expected[i], 1e-6, 3e-7) <= 1);
        OK(offstep_sum_norm(trainer.optimizer, i, &found));
        CHECK(std::abs(found - norm(expected[i])) <= 1e-6 * found);
        total = std::hypot(total, norm(expected[i]));
      }
      OK(offstep_gradient_norm(trainer.optimizer, nullptr, 0, &found));
      CHECK(std::abs(found / total - 1) < 1e-6);
      OK(trainer.step());
    }
  }
}

TEST_CASE("512 micro-batches of 1 sum to 512") {
  for (const bool fp32_sums : {false, true}) {
    Trainer trainer({.route = kStreamed,
                     .mode = Mode::offloaded,
                     .master_weights = fp32_sums,
                     .sizes = {20000}});
    const Bytes ones = filled(20000, 1, Format::bf16);
    for (int batch = 0; batch < 512; ++batch) OK(trainer.give(0, ones));
    std::vector<double> errors = sum_of(trainer, 0);
    for (double& error : errors) error -= 512;
    CHECK(std::abs(mean(errors)) <= (fp32_sums ? 0 : 5.12));
    CHECK(norm(errors) / std::sqrt(20000) <= (fp32_sums ? 0 : 25));
  }
}

TEST_CASE("rounded sums have the same bits on every route") {
  std::vector<Snapshot> results;
  for (const Route& route : kRoutes) {
    Trainer trainer({.route = route,
                     .mode = Mode::offloaded,
                     .bucket_bytes = 20000 * (1 + std::ssize(results))});
    trainer.options.max_grad_norm = 1;
    for (int round = 0; round < 6; ++round) {
      trainer.backward(round);
      if (round % 3 == 2) OK(trainer.step());
    }
    results.push_back(trainer.snapshot());
    CHECK(results.back() == results.front());
  }
}

TEST_CASE("a zeroed sum is stepped as zeros, a dropped one is not stepped, a kept one is again") {
  for (const Route& route : kRoutes) {
    Trainer plain({.sizes = {500, 500, 500}});
    Trainer trainer({.route = route, .mode = Mode::offloaded, .sizes = {500, 500, 500}});
    trainer.options.keep_gradients = 1;
    plain.train(1);
    trainer.train(1);
    OK(trainer.give(0, filled(500, NAN, Format::bf16)));
    OK(offstep_reset_sum(trainer.optimizer, 0, 1));
    OK(offstep_reset_sum(trainer.optimizer, 1, 0));
    OK(trainer.step());
    OK(plain.give(0, filled(500, 0, Format::bf16)));
    OK(plain.give(2, plain.gradient(2, 0)));
    OK(plain.step());
    CHECK(trainer.snapshot() == plain.snapshot());
  }
}

TEST_CASE("one buffer can serve every tensor's gradient") {
  Trainer plain({});
  plain.train(1);
  for (const Route& route : kRoutes) {
    for (const Mode mode : {Mode::offloaded, Mode::in_backward}) {
      Trainer trainer({.route = route, .mode = mode});
      for (int i = 0; i < trainer.count(); ++i) {
        trainer.caller.write(trainer.gradients[1], trainer.gradient(i, 0));
        OK(offstep_gradient_ready(trainer.optimizer, i, trainer.gradients[1],
                                  trainer.caller.stream()));
        OK(offstep_before_gradient_write(trainer.optimizer, i));
      }
      OK(trainer.step());
      CHECK(trainer.snapshot() == plain.snapshot());
    }
  }
}

TEST_CASE("offloading stays within 8 bytes a parameter, plus 5%") {
  const Trainer trainer(
      {.route = kGpu, .mode = Mode::offloaded, .bucket_bytes = 0, .sizes = {5'000'000}});
  CHECK(trainer.stats().host_bytes <= 42'000'000);
  CHECK(trainer.stats().pinned_bytes ==
        doctest::Approx(trainer.stats().host_bytes - 20'000'000).epsilon(0.01));
}

TEST_CASE("a large tensor that is added after a small one still comes down in large copies") {
  Trainer trainer({.route = kGpu, .mode = Mode::offloaded, .bucket_bytes = 0, .sizes = {10}});
  offstep_tensor large = trainer.describe(0);
  large.index = 1;
  large.element_count = 20'000'000;
  large.weights = trainer.caller.allocate(40'000'000);
  OK(offstep_add_tensors(trainer.optimizer, &large, 1));
  const std::byte* gradient = trainer.caller.allocate(40'000'000);
  for (int batch = 0; batch < 2; ++batch)
    OK(offstep_gradient_ready(trainer.optimizer, 1, gradient, nullptr));
  OK(offstep_wait(trainer.optimizer));
  CHECK(trainer.stats().copies < 50);
}

TEST_CASE("step_in_backward refuses whatever needs to look ahead") {
  Trainer trainer({.mode = Mode::in_backward});
  const offstep_step_options usual = trainer.options;
  trainer.backward(0);
  REFUSED(trainer.give(1, trainer.gradient(1, 0)), OFFSTEP_INVALID_STATE,
          "second gradient for tensor 1");
  REFUSED(offstep_scale_sum(trainer.optimizer, 1, 0.5), OFFSTEP_INVALID_STATE, "scale or clip");
  CHECK(offstep_last_error() == doctest::Contains("clipping=\"running\" and max_grad_norm"));
  REFUSED(offstep_reset_sum(trainer.optimizer, 1, 1), OFFSTEP_INVALID_STATE, "discard");
  trainer.options.max_grad_norm = 1;
  REFUSED(trainer.step(), OFFSTEP_INVALID_STATE, "cannot clip");
  trainer.options = usual;
  trainer.options.gradient_scale = 2;
  REFUSED(trainer.step(), OFFSTEP_INVALID_STATE, "cannot scale");
  trainer.options = usual;
  trainer.options.skip_nonfinite = 1;
  REFUSED(trainer.step(), OFFSTEP_INVALID_STATE, "cannot skip");

  trainer.options = usual;
  REFUSED(offstep_reset_sum(trainer.optimizer, 1, 1), OFFSTEP_INVALID_STATE, "gradient of zeros");
  trainer.backward(1);
  auto group = initialised(offstep_group_init);
  group.lr = 0.5;
  OK(offstep_set_group(trainer.optimizer, 0, &group));
  REFUSED(trainer.step(), OFFSTEP_INVALID_STATE, "changed between backward and step()");
  trainer.train(1);
  CHECK(trainer.snapshot().steps == std::vector<std::int64_t>(6, 3));
}
