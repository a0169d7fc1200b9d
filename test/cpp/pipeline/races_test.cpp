// Each of these fails if one of the pipeline's waits is taken out; test_mutants.py checks that.
#include <thread>

#include "test/cpp/support/trainer.h"

using namespace reference;

namespace {

constexpr int kStallMicroseconds = 40'000;

Snapshot after_plain_steps(int rounds, const Setup& like) {
  Trainer trainer({.sizes = like.sizes});
  trainer.train(rounds);
  return trainer.snapshot();
}

}  // namespace

TEST_SUITE_BEGIN("races");

TEST_CASE("a gradient is copied only after the work that makes it") {
  for (const Mode mode : {Mode::at_step, Mode::offloaded, Mode::in_backward}) {
    for (const bool null_stream : {false, true}) {
      Trainer trainer({.route = kGpu, .mode = mode, .null_stream = null_stream});
      trainer.caller.stall(kStallMicroseconds);
      trainer.train(1);
      CHECK(trainer.snapshot() == after_plain_steps(1, trainer.setup));
    }
  }
}

TEST_CASE("a weight is overwritten only after its last reader") {
  for (const Mode mode : {Mode::at_step, Mode::offloaded}) {
    Trainer trainer({.route = kGpu, .mode = mode});
    trainer.train(1);
    const Bytes old = trainer.snapshot().weights[1];
    trainer.backward(1);
    OK(offstep_wait(trainer.optimizer));
    trainer.caller.stall(kStallMicroseconds);
    const std::byte* seen = trainer.caller.begin_read(trainer.weights[1], old.size());
    OK(trainer.step());
    trainer.caller.finish();
    CHECK(Bytes(seen, seen + old.size()) == old);
  }
}

TEST_CASE("a read right after the step, or after before_use, sees the new weights") {
  for (const Route& route : kRoutes) {
    for (const int overlap : {0, 1}) {
      // Many small buckets, so that the last is still queued long after it was issued.
      Trainer trainer(
          {.route = route, .mode = Mode::offloaded, .bucket_bytes = 1, .sizes = {900000, 100}});
      const Snapshot expected = after_plain_steps(1, trainer.setup);
      const std::vector<std::int32_t> order = {0, 1};
      OK(offstep_set_order(trainer.optimizer, order.data(), order.size()));
      trainer.options.overlap = overlap;
      trainer.train(1);
      for (const int i : {1, 0}) {
        if (overlap != 0) OK(offstep_before_use(trainer.optimizer, i));
        CHECK(trainer.caller.read(trainer.weights[i], trainer.bytes(i)) == expected.weights[i]);
      }
    }
  }
}

TEST_CASE("zeroing gradients right after an overlapped step does not race their copy") {
  for (const Route& route : kRoutes) {
    Trainer trainer({.route = route, .bucket_bytes = 1, .sizes = {400000, 100}});
    trainer.options.overlap = 1;
    trainer.train(1);
    for (const int i : {1, 0}) trainer.caller.write(trainer.gradients[i], Bytes(trainer.bytes(i)));
    CHECK(trainer.snapshot() == after_plain_steps(1, trainer.setup));
  }
}

TEST_CASE("destroying an optimizer in mid-step completes the step first") {
  for (const Route& route : kRoutes) {
    Trainer trainer({.route = route, .mode = Mode::offloaded});
    trainer.options.overlap = 1;
    trainer.train(1);
    offstep_destroy(trainer.optimizer);
    trainer.optimizer = nullptr;
    CHECK(trainer.caller.read(trainer.weights[5], trainer.bytes(5)) ==
          after_plain_steps(1, trainer.setup).weights[5]);
  }
}

TEST_CASE("one optimizer steps tensors on every GPU and on the host, fed from a thread each") {
  Trainer plain({.sizes = std::vector<std::int64_t>(gpu_count() + 1, 50000)});
  plain.options.max_grad_norm = 1;
  plain.train(1);

  std::vector<std::unique_ptr<Caller>> callers;
  Trainer mixed({.route = kGpu, .mode = Mode::offloaded, .sizes = {}});
  std::vector<offstep_tensor> tensors;
  for (int i = 0; i < plain.count(); ++i) {
    Caller& caller = *callers.emplace_back(std::make_unique<Caller>(i - 1));
    std::byte* weights = caller.allocate(plain.bytes(i));
    caller.write(weights, plain.initial_weights(i));
    tensors.push_back(plain.describe(i));
    tensors[i].device = caller.device();
    tensors[i].weights = weights;
    OK(offstep_set_stream(mixed.optimizer, caller.device(), caller.stream()));
  }
  OK(offstep_add_tensors(mixed.optimizer, tensors.data(), tensors.size()));
  {
    std::vector<std::jthread> backward(plain.count());
    for (int i = 0; i < plain.count(); ++i) {
      backward[i] = std::jthread([&, i] {
        std::byte* gradient = callers[i]->allocate(plain.bytes(i));
        callers[i]->stall(kStallMicroseconds / (i + 1));
        callers[i]->write(gradient, plain.gradient(i, 0));
        CHECK(offstep_gradient_ready(mixed.optimizer, i, gradient, callers[i]->stream()) ==
              OFFSTEP_OK);
      });
    }
  }
  mixed.options.max_grad_norm = 1;
  OK(mixed.step());
  CHECK(mixed.stats().backend == std::string("cuda"));
  for (int i = 0; i < plain.count(); ++i) {
    const auto* weights = static_cast<const std::byte*>(tensors[i].weights);
    CHECK(callers[i]->read(weights, plain.bytes(i)) == plain.snapshot().weights[i]);
  }
}

TEST_SUITE_END();
