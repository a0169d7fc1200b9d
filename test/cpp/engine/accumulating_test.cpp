// step_in_backward with micro-batches, and without an array of gradients.
#include "test/cpp/support/trainer.h"

using namespace reference;

namespace {

// Steps of one, three and one micro-batches, which each miss a tensor.
Snapshot after_uneven_steps(const Setup& setup) {
  Trainer trainer(setup);
  trainer.options.overlap = 1;
  int round = 0;
  for (const int micro_batches : {1, 3, 1}) {
    for (int left = micro_batches - 1; left >= 0; --left, ++round) {
      OK(offstep_set_accumulating(trainer.optimizer, left));
      for (int i = trainer.count() - 1; i >= 0; --i) {
        if (i != round) OK(trainer.give(i, trainer.gradient(i, round)));
      }
      if (left == 1) OK(offstep_scale_sum(trainer.optimizer, 0, 0.3));
    }
    OK(trainer.step());
  }
  return trainer.snapshot();
}

}  // namespace

TEST_SUITE_BEGIN("accumulating");

TEST_CASE("micro-batches that are stepped in the last backward match float64") {
  for (const Route& route : kRoutes) {
    INFO(std::string(route.name));
    Trainer trainer(ring_model(route, {.format = Format::fp32}));
    trainer.options.measure_norm = 1;
    for (int step = 0; step < 2; ++step) {
      trainer.accumulate(1);
      trainer.train(1);
    }
    const Snapshot found = trainer.snapshot();
    double total = 0;
    for (int i = 0; i < trainer.count(); ++i) {
      std::vector<double> sum = decode(trainer.gradient(i, 0), Format::fp32);
      const std::vector<double> other = decode(trainer.gradient(i, 1), Format::fp32);
      for (std::size_t k = 0; k < sum.size(); ++k) sum[k] += other[k];
      total = std::hypot(total, norm(sum));
      AdamW expected{decode(trainer.initial_weights(i), Format::fp32)};
      for (int step = 0; step < 2; ++step) expected.step(sum);
      CHECK(found.steps[i] == 2);
      CHECK(excess(decode(found.weights[i], Format::fp32), expected.w, 1e-6, 1e-8) <= 1);
      CHECK(excess(decode(found.exp_avg[i], Format::fp32), expected.m, 1e-6, 1e-12) <= 1);
      CHECK(excess(decode(found.exp_avg_sq[i], Format::fp32), expected.v, 2e-6, 1e-20) <= 1);
    }
    CHECK(std::abs(trainer.stats().grad_norm / total - 1) < 1e-6);
  }
}

TEST_CASE("stepping in the last backward gives offload_gradients' bits, in every precision") {
  for (const Setup& precision : kPrecisions) {
    Setup offloaded = ring_model(kInPlace, precision);
    offloaded.mode = Mode::offloaded;
    const Snapshot expected = after_uneven_steps(offloaded);
    for (const Route& route : kRoutes) {
      INFO(std::string(route.name), ", precision ", &precision - kPrecisions.data());
      Setup setup = ring_model(route, precision);
      CHECK((after_uneven_steps(setup) == expected));
      setup.bucket_bytes = 0;  // which makes it a small model, whose gradients are kept
      setup.gives_norms = true;
      CHECK((after_uneven_steps(setup) == expected));
    }
  }
}

TEST_CASE("accumulating steps nothing, and the last backward steps without waiting for step()") {
  for (const Route& route : kRoutes) {
    Trainer trainer(ring_model(route));
    const Snapshot fresh = trainer.snapshot();
    trainer.accumulate(0);
    CHECK((trainer.snapshot() == fresh));
    trainer.backward(1);
    const Snapshot stepped = trainer.snapshot();
    CHECK(stepped.steps == std::vector<std::int64_t>(trainer.count(), 1));
    OK(trainer.step());
    CHECK((trainer.snapshot() == stepped));
  }
}

TEST_CASE("a step from sums alone can scale, clip and skip, as offload_gradients does") {
  const auto trained = [](const Setup& setup) {
    Trainer trainer(setup);
    trainer.options.gradient_scale = 0.5;
    trainer.options.max_grad_norm = 3;
    for (int step = 0; step < 3; ++step) {
      trainer.accumulate(2 * step);
      trainer.accumulate(2 * step + 1);
      OK(offstep_reset_sum(trainer.optimizer, 3, step % 2));
      if (step == 0) OK(offstep_scale_sum(trainer.optimizer, 4, NAN));
      OK(trainer.step());
    }
    CHECK(trainer.stats().skipped_steps == 1);
    return trainer.snapshot();
  };
  const Snapshot expected = trained({.mode = Mode::offloaded, .sizes = ring_model(kGpu).sizes});
  CHECK(expected.steps == std::vector<std::int64_t>{2, 2, 2, 1, 2, 2});
  for (const Route& route : kRoutes) CHECK((trained(ring_model(route)) == expected));
}

TEST_CASE("a tensor that is added between two backwards, or during one, is summed and stepped") {
  const auto trained = [](const Setup& setup) {
    Trainer trainer(setup);
    std::vector<std::byte*> added;
    const auto add = [&] {
      offstep_tensor tensor = trainer.describe(0);
      tensor.index = trainer.count() + static_cast<int>(added.size());
      tensor.weights = added.emplace_back(trainer.caller.allocate(trainer.bytes(0)));
      trainer.caller.write(added.back(), trainer.initial_weights(0));
      OK(offstep_add_tensors(trainer.optimizer, &tensor, 1));
    };
    const auto give = [&](int index) {
      OK(offstep_gradient_ready(trainer.optimizer, index, trainer.gradients[0],
                                trainer.caller.stream()));
      OK(offstep_before_gradient_write(trainer.optimizer, index));
    };
    trainer.accumulate(0);
    add();
    OK(offstep_set_accumulating(trainer.optimizer, 1));
    give(trainer.count());
    OK(offstep_set_accumulating(trainer.optimizer, 0));
    trainer.backward(1);
    add();
    for (const int offset : {0, 1}) give(trainer.count() + offset);
    OK(trainer.step());
    Snapshot snapshot = trainer.snapshot();
    for (const std::byte* weights : added)
      snapshot.weights.push_back(trainer.caller.read(weights, trainer.bytes(0)));
    return snapshot;
  };
  const Snapshot expected = trained({.mode = Mode::offloaded, .sizes = ring_model(kGpu).sizes});
  for (const Route& route : kRoutes) CHECK((trained(ring_model(route)) == expected));
}

TEST_CASE("the memory for sums is taken only once something needs it") {
  constexpr std::int64_t kElements = 1'000'000;
  Setup setup = clipped_model(kGpu, true);
  setup.bucket_bytes = 65536;
  setup.sizes = {kElements};
  Trainer trainer(setup);
  trainer.train(2);
  const offstep_stats before = trainer.stats();
  CHECK(before.host_bytes <= kElements * 64 / 10);
  trainer.accumulate(0);
  const offstep_stats after = trainer.stats();
  CHECK(after.host_bytes - before.host_bytes == doctest::Approx(2 * kElements).epsilon(0.01));
  CHECK(after.pinned_bytes - before.pinned_bytes == after.host_bytes - before.host_bytes);
}

TEST_CASE("a stepped gradient's norm is known, but its values only if they have an array") {
  Trainer trainer(ring_model(kGpu));
  trainer.backward(0);
  double found = 0;
  OK(offstep_sum_norm(trainer.optimizer, 0, &found));
  CHECK(found == doctest::Approx(norm(decode(trainer.gradient(0, 0), Format::bf16))));
  std::vector<float> values(trainer.setup.sizes[0]);
  REFUSED(offstep_read_sum(trainer.optimizer, 0, values.data()), OFFSTEP_INVALID_STATE, "read");
  values.resize(trainer.setup.sizes[1]);
  OK(offstep_read_sum(trainer.optimizer, 1, values.data()));
  CHECK((std::vector<double>(values.begin(), values.end()) ==
         decode(trainer.gradient(1, 0), Format::bf16)));
}

TEST_SUITE_END();
