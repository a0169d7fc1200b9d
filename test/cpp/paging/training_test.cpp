// An optimizer whose weights are paged.
#include "test/cpp/paging/paged_weights.h"
#include "test/cpp/support/world.h"

namespace {

// Reads a weight on the trainer's stream. The result is valid once that has finished.
const std::byte* begin_use(PagedTrainer& paged, std::int32_t index) {
  Caller& caller = paged.trainer.caller;
  void* pointer = nullptr;
  OK(offstep_pager_acquire(paged.weights.pager, &index, 1, caller.stream(), &pointer));
  const std::byte* found =
      caller.begin_read(static_cast<std::byte*>(pointer), paged.trainer.bytes(index));
  OK(offstep_pager_release(paged.weights.pager, &index, 1, caller.stream()));
  return found;
}

void compare_with_resident(const Setup& setup, bool clips) {
  Trainer resident(setup);
  PagedTrainer paged(setup);
  Trainer& trainer = paged.trainer;
  OK(trainer.open());
  trainer.options.overlap = 1;
  for (Trainer* one : {&resident, &trainer}) {
    if (clips) one->options.max_grad_norm = 1;
    if (setup.clipping == OFFSTEP_CLIPPING_RUNNING)
      OK(offstep_set_running_limit(one->optimizer, 1));
  }
  std::vector<std::pair<const std::byte*, reference::Bytes>> uses;
  for (int round = 0; round < 4; ++round) {
    const Snapshot expected = resident.snapshot();
    resident.backward(round);
    OK(resident.step());
    for (int i = 0; i < trainer.count(); ++i)
      uses.emplace_back(begin_use(paged, i), expected.weights[i]);
    for (int i = trainer.count() - 1; i >= 0; --i) {
      uses.emplace_back(begin_use(paged, i), expected.weights[i]);
      OK(trainer.give(i, trainer.gradient(i, round)));
    }
    OK(offstep_pager_end_pass(paged.weights.pager));
    OK(trainer.step());
  }
  Snapshot found = trainer.host_state();
  found.weights = paged.weights.host;
  CHECK(found == resident.snapshot());
  trainer.caller.finish();
  for (const auto& [seen, expected] : uses)
    REQUIRE(std::memcmp(seen, expected.data(), expected.size()) == 0);

  CHECK(trainer.stats().bytes_to_device == 0);
}

const Setup kTwoWeights{.route = kGpu, .mode = Mode::offloaded, .sizes = {70001, 9000}};

}  // namespace

TEST_CASE("paged weights take the steps of resident ones, and each use sees the latest") {
  for (const Route& route : kRoutes) {
    for (const Mode mode : {Mode::at_step, Mode::offloaded, Mode::in_backward}) {
      for (const bool clips : {false, true}) {
        INFO(std::string(route.name), ", mode ", mode, ", clips ", clips);
        Setup setup = ring_model(route, {.master_weights = clips});
        setup.mode = mode;
        setup.sizes = {20000, 130, 16384, 16500, 9000, 70001};
        if (clips && mode == Mode::in_backward) setup.clipping = OFFSTEP_CLIPPING_RUNNING;
        compare_with_resident(setup, clips);
      }
    }
  }
}

TEST_CASE("an optimizer keeps no second copy of a paged weight") {
  for (const Mode mode : {Mode::at_step, Mode::offloaded, Mode::in_backward}) {
    const Setup setup{.route = kGpu, .mode = mode, .sizes = {1 << 21}};
    PagedTrainer paged(setup);
    OK(paged.trainer.open());
    CHECK(Trainer(setup).stats().host_bytes - paged.trainer.stats().host_bytes >= 1 << 22);
  }
}

TEST_CASE("a weight that is stepped while acquired keeps its old values until it is released") {
  PagedTrainer paged(kTwoWeights);
  OK(paged.trainer.open());
  PagedWeights& weights = paged.weights;
  const reference::Bytes old = weights.host[0];
  OK(weights.acquire({0}));
  const auto* pointer = static_cast<std::byte*>(weights.pointers[0]);
  paged.trainer.train(1);
  CHECK(weights.host[0] != old);
  REFUSED(weights.acquire({0}), OFFSTEP_INVALID_STATE, "Release it first");
  CHECK(weights.callers[0].read(pointer, old.size()) == old);
  OK(weights.release({0}));
  weights.use({0});
  weights.verify();
}

TEST_CASE("a prefetched weight that is then stepped is fetched again before its use") {
  PagedTrainer paged({.route = kStreamed, .sizes = Sizes(8, 256)});
  OK(paged.trainer.open());
  OK(offstep_pager_prefetch(paged.weights.pager, 7));
  paged.trainer.train(1);
  paged.weights.use({7});
  paged.weights.verify();
  CHECK(paged.weights.stats().misses == 0);
}

TEST_CASE("a pager may go, and its weights may be paged again, while an optimizer steps them") {
  for (const Route& route : kRoutes) {
    for (const bool destroys : {false, true}) {
      INFO(std::string(route.name), ", destroys ", destroys);
      Setup setup = kTwoWeights;
      setup.route = route;
      setup.measure_waits = true;
      PagedTrainer paged(setup);
      PagedWeights& weights = paged.weights;
      OK(paged.trainer.open());
      paged.trainer.options.overlap = 1;
      weights.use({0, 1});
      paged.trainer.train(1);
      if (destroys) {
        weights.close();
      } else {
        OK(offstep_pager_remove(weights.pager, 0));
      }
      Trainer resident(setup);
      resident.train(1);
      CHECK(weights.host[0] == resident.snapshot().weights[0]);
      CHECK(paged.trainer.stats().waited_seconds >= 0);

      if (destroys) {
        weights.open();
      } else {
        OK(weights.add(0));
      }
      weights.use({0, 1});
      paged.trainer.train(1);
      offstep_destroy(std::exchange(paged.trainer.optimizer, nullptr));
      weights.use({0, 1});
      weights.verify();
    }
  }
}

TEST_CASE("an optimizer refuses part of a paged weight, another device, and a change of paging") {
  PagedTrainer paged(kTwoWeights);
  Trainer& trainer = paged.trainer;
  Trainer resident(kTwoWeights);
  offstep_tensor tensor = trainer.describe(0);
  tensor.index = 2;
  tensor.device = OFFSTEP_HOST;
  REFUSED(offstep_add_tensors(resident.optimizer, &tensor, 1), OFFSTEP_INVALID_ARGUMENT,
          "is paged to device 0");
  tensor.device = 0;
  tensor.weights = trainer.weights[0] + 2;
  REFUSED(offstep_add_tensors(resident.optimizer, &tensor, 1), OFFSTEP_INVALID_ARGUMENT,
          "is not that weight");
  REFUSED(offstep_set_weights(resident.optimizer, 0, trainer.weights[0]), OFFSTEP_INVALID_ARGUMENT,
          "were not paged when");
  OK(trainer.open());
  REFUSED(offstep_set_weights(trainer.optimizer, 0, resident.weights[0]), OFFSTEP_INVALID_ARGUMENT,
          "were paged when");
  OK(offstep_set_weights(trainer.optimizer, 0, trainer.weights[0]));
  trainer.train(1);
  resident.train(1);
  CHECK(paged.weights.host == resident.snapshot().weights);
}

TEST_CASE("ranks refuse to train a paged weight") {
  on_ranks({.route = kStreamed, .sizes = {9000}}, 2, [](const Setup& setup, offstep_ranks&) {
    PagedTrainer paged(setup);
    REFUSED(paged.trainer.open(), OFFSTEP_INVALID_ARGUMENT, "the ranks cannot train it");
  });
}
