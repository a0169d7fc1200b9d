// Running clipping, from the second step on.
#include <algorithm>

#include "test/cpp/support/trainer.h"

using namespace reference;

namespace {

constexpr double kLimit = 10;  // a gradient of the whole model has a norm of about 200

// The fp32 gradient of this round, multiplied by `gain`.
std::vector<double> gained(const Trainer& trainer, int tensor, int round, double gain) {
  return decode(
      random(trainer.setup.sizes[tensor], Format::fp32, 100 * round + tensor, -gain, gain),
      Format::fp32);
}

// The manual's rule, for tensors that arrive last first. The caller keeps clear of the cap.
std::vector<double> running_scales(const std::vector<double>& squares,
                                   const std::vector<double>& shares) {
  std::vector<double> scales(squares.size());
  double seen = 0;
  double share = 0;
  for (std::size_t i = squares.size(); i-- > 0;) {
    seen += squares[i];
    share += shares[i];
    scales[i] = std::min(1.0, kLimit / (std::sqrt(seen / share) + 1e-6));
  }
  return scales;
}

template <class Body>
void on_every_route(Body body) {
  for (const Route& route : kRoutes) {
    for (const bool gives_norms : {false, true}) {
      INFO(std::string(route.name), ", norms given: ", gives_norms);
      body(route, gives_norms);
    }
  }
}

}  // namespace

TEST_SUITE_BEGIN("running clipping");

TEST_CASE("running clipping matches float64, in weights, moments, counts, norm and history") {
  on_every_route([](const Route& route, bool gives_norms) {
    Trainer trainer(clipped_model(route, gives_norms, {.format = Format::fp32}));
    OK(offstep_set_running_limit(trainer.optimizer, kLimit));
    const int count = trainer.count();
    std::vector<AdamW> expected;
    expected.reserve(count);
    for (int i = 0; i < count; ++i)
      expected.push_back({decode(trainer.initial_weights(i), Format::fp32)});
    std::vector<double> shares(count);
    for (int round = 0; round < 4; ++round) {
      std::vector<std::vector<double>> gradients(count);
      std::vector<double> squares(count);
      double total = 0;
      for (int i = count - 1; i >= 0; --i) {
        const double gain = (round == 2 ? 0.01 : 1) * (1 + 0.2 * ((i + round) % 3));
        gradients[i] = gained(trainer, i, round, gain);
        total += squares[i] = std::pow(norm(gradients[i]), 2);
        OK(trainer.give(i, encode(gradients[i], Format::fp32)));
      }
      OK(trainer.step());
      CHECK(std::abs(trainer.stats().grad_norm / std::sqrt(total) - 1) < 1e-6);
      const std::vector<double> scales = round == 0 ? std::vector(count, kLimit / std::sqrt(total))
                                                    : running_scales(squares, shares);
      for (int i = 0; i < count; ++i) {
        expected[i].step(gradients[i], scales[i]);
        shares[i] += (round == 0 ? 1 : 0.2) * (squares[i] / total - shares[i]);
      }
    }
    CHECK(excess(trainer.norm_shares(), shares, 1e-5, 1e-12) <= 1);
    const Snapshot found = trainer.snapshot();
    for (int i = 0; i < count; ++i) {
      CHECK(found.steps[i] == 4);
      CHECK(excess(decode(found.weights[i], Format::fp32), expected[i].w, 1e-6, 1e-8) <= 1);
      CHECK(excess(decode(found.exp_avg[i], Format::fp32), expected[i].m, 1e-5, 2e-8) <= 1);
      CHECK(excess(decode(found.exp_avg_sq[i], Format::fp32), expected[i].v, 1e-5, 0) <= 1);
    }
  });
}

TEST_CASE("sums are clipped to near the limit, and a late spike to at most 1.25 times that") {
  on_every_route([](const Route& route, bool gives_norms) {
    Trainer trainer(clipped_model(route, gives_norms, {.format = Format::fp32}));
    OK(offstep_set_running_limit(trainer.optimizer, kLimit));
    auto group = initialised(offstep_group_init);
    group.beta1 = 0;  // so that the first moment is what was applied
    OK(offstep_set_group(trainer.optimizer, 0, &group));
    for (int step = 0; step < 3; ++step) {
      const bool spikes = step == 2;
      std::vector<std::vector<double>> sums(trainer.count());
      for (const int left : {1, 0}) {
        OK(offstep_set_accumulating(trainer.optimizer, left));
        for (int i = trainer.count() - 1; i >= 0; --i) {
          const double gain = i == 5 ? 1 : spikes && i <= 1 ? 100 : 0.5;
          const std::vector<double> gradient = gained(trainer, i, 2 * step + left, gain);
          sums[i].resize(gradient.size());
          if (i == 3 && left == 0) continue;  // which leaves its sum to step()
          OK(trainer.give(i, encode(gradient, Format::fp32)));
          for (std::size_t k = 0; k < gradient.size(); ++k) sums[i][k] += gradient[k];
        }
      }
      OK(trainer.step());
      const Snapshot found = trainer.host_state();
      double applied = 0;
      double total = 0;
      for (const int i : {0, 1, 3, 4, 5}) {
        const std::vector<double> moment = decode(found.exp_avg[i], Format::fp32);
        applied = std::hypot(applied, norm(moment));
        total = std::hypot(total, norm(sums[i]));
        const double scale = norm(moment) / norm(sums[i]);
        for (double& value : sums[i]) value *= scale;
        CHECK(excess(moment, sums[i], 1e-5, 1e-9) <= 1);
        CHECK(found.steps[i] == step + 1);
      }
      CHECK(applied <= (spikes ? 1.25 : 1.01) * kLimit);
      CHECK(applied >= (spikes ? 1.24 : 0.99) * kLimit);
      CHECK(std::abs(trainer.stats().grad_norm / total - 1) < 1e-6);
    }
  });
}

TEST_CASE("steps whose estimates stay under the limit have the unclipped bits") {
  const auto trained = [](const Setup& setup) {
    Trainer trainer(setup);
    if (setup.clipping == OFFSTEP_CLIPPING_RUNNING)
      OK(offstep_set_running_limit(trainer.optimizer, 420));  // the sums' norm is 405
    trainer.train(2);
    for (int round = 1; round < 4; ++round) trainer.accumulate(round);
    trainer.train(1);
    return trainer.snapshot();
  };
  for (const Setup& precision : {Setup{}, Setup{.master_weights = true}}) {
    const Snapshot expected = trained(ring_model(kInPlace, precision));
    on_every_route([&](const Route& route, bool gives_norms) {
      CHECK((trained(clipped_model(route, gives_norms, precision)) == expected));
    });
  }
}

TEST_CASE("a gradient that is not finite halts its tensor and later ones, and leaves no history") {
  on_every_route([](const Route& route, bool gives_norms) {
    Trainer trainer(clipped_model(route, gives_norms));
    OK(offstep_set_running_limit(trainer.optimizer, kLimit));
    trainer.train(1);
    const std::vector<double> shares = trainer.norm_shares();
    for (const int has_sums : {0, 1}) {
      const Snapshot before = trainer.snapshot();
      if (has_sums != 0) trainer.accumulate(1);
      for (int i = trainer.count() - 1; i >= 0; --i) {
        std::vector<double> gradient = decode(trainer.gradient(i, 2), Format::bf16);
        if (i == 3) gradient.back() = has_sums != 0 ? INFINITY : NAN;
        OK(trainer.give(i, encode(gradient, Format::bf16)));
      }
      OK(trainer.step());
      const Snapshot after = trainer.snapshot();
      for (const int i : {0, 1, 3, 4, 5}) {
        const bool is_halted = i <= 3;
        CHECK(after.steps[i] == before.steps[i] + (is_halted ? 0 : 1));
        CHECK((after.weights[i] == before.weights[i]) == is_halted);
        CHECK((after.exp_avg[i] == before.exp_avg[i]) == is_halted);
        CHECK((after.exp_avg_sq[i] == before.exp_avg_sq[i]) == is_halted);
      }
      CHECK(trainer.stats().skipped_steps == 1 + has_sums);
      CHECK(trainer.stats().last_step_skipped == 1);
      CHECK(!std::isfinite(trainer.stats().grad_norm));
      CHECK(trainer.norm_shares() == shares);
      CHECK(trainer.warnings.at(has_sums).c_str() ==
            doctest::Contains("the rest of a step because the gradient of tensor 3 is not finite"));
    }
    trainer.train(1);
    CHECK(trainer.stats().last_step_skipped == 0);
    CHECK(std::isfinite(norm(decode(trainer.snapshot().weights[3], Format::bf16))));
  });
}

TEST_CASE("a step with no gradients after a skipped one is not reported as skipped") {
  Trainer trainer(clipped_model(kInPlace, false));
  OK(trainer.give(1, filled(130, NAN, Format::bf16)));
  OK(trainer.step());
  OK(trainer.step());
  CHECK(trainer.stats().last_step_skipped == 0);
  CHECK(trainer.warnings.size() == 1);
}

TEST_CASE("state that has no history is clipped by each tensor's share of the elements") {
  Trainer trainer(clipped_model(kInPlace, false, {.format = Format::fp32}));
  OK(offstep_set_running_limit(trainer.optimizer, kLimit));
  OK(offstep_set_step_count(trainer.optimizer, 0, 7));
  double elements = 0;
  for (const std::int64_t size : trainer.setup.sizes) elements += static_cast<double>(size);
  OK(trainer.give(4, filled(16500, 1, Format::fp32)));
  const std::vector expected(16500, 0.1 * kLimit / std::sqrt(elements));
  CHECK(excess(decode(trainer.host_state().exp_avg[4], Format::fp32), expected, 1e-6, 0) <= 1);
}

TEST_CASE("a step may repeat the running limit, but is refused if it asks for more") {
  Trainer plain(clipped_model(kInPlace, false));
  Trainer trainer(plain.setup);
  for (const Trainer* each : {&plain, &trainer})
    OK(offstep_set_running_limit(each->optimizer, kLimit));
  trainer.options.max_grad_norm = kLimit;
  trainer.train(2);
  trainer.backward(2);
  trainer.options.max_grad_norm = kLimit / 2;
  REFUSED(trainer.step(), OFFSTEP_INVALID_STATE, "lower the limit");
  trainer.backward(3);
  trainer.options.max_grad_norm = kLimit;
  trainer.options.skip_nonfinite = 1;
  REFUSED(trainer.step(), OFFSTEP_INVALID_STATE, "cannot skip");
  plain.train(4);
  CHECK((trainer.snapshot() == plain.snapshot()));
}

TEST_CASE("under running clipping, one buffer can serve every tensor's gradient") {
  on_every_route([](const Route& route, bool gives_norms) {
    Trainer plain(clipped_model(route, gives_norms));
    Trainer trainer(plain.setup);
    std::ranges::fill(trainer.gradients, trainer.gradients.back());
    if (gives_norms) std::ranges::fill(trainer.norms, trainer.norms.back());
    for (Trainer* each : {&plain, &trainer}) {
      OK(offstep_set_running_limit(each->optimizer, kLimit));
      for (int round = 0; round < 4; ++round) {
        OK(offstep_set_accumulating(each->optimizer, round == 2 ? 1 : 0));
        for (int i = each->count() - 1; i >= 0; --i) {
          OK(each->give(i, each->gradient(i, round)));
          if (each == &trainer) OK(offstep_before_gradient_write(each->optimizer, i));
        }
        if (round != 2) OK(each->step());
      }
    }
    CHECK((trainer.snapshot() == plain.snapshot()));
  });
}

TEST_SUITE_END();
