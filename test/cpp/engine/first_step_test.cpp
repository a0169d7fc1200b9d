// Running clipping's first step, whose gradients wait in the moments to be clipped exactly.
#include <utility>

#include "test/cpp/support/folder.h"
#include "test/cpp/support/trainer.h"

using namespace reference;

namespace {

Snapshot clipped_exactly(Setup setup, int micro_batches = 1) {
  setup.route = kInPlace;
  setup.mode = Mode::offloaded;
  setup.clipping = OFFSTEP_CLIPPING_EXACT;
  Trainer trainer(setup);
  trainer.options.max_grad_norm = 1;
  for (int round = 1; round < micro_batches; ++round) trainer.backward(round);
  trainer.train(1);
  return trainer.snapshot();
}

}  // namespace

TEST_SUITE_BEGIN("first step");

TEST_CASE("the first step has exact clipping's bits, in every precision") {
  std::vector<Setup> precisions = kPrecisions;
  precisions.push_back({.format = Format::fp32, .moments = OFFSTEP_BF16});  // fills both moments
  precisions.push_back({.format = Format::fp32, .moments = OFFSTEP_INT8});  // does not fit in them
  for (const Setup& precision : precisions) {
    for (const int micro_batches : {1, 2}) {
      const Snapshot expected = clipped_exactly(ring_model(kInPlace, precision), micro_batches);
      for (const Route& route : kRoutes) {
        INFO(std::string(route.name), ", precision ", &precision - precisions.data());
        Trainer trainer(clipped_model(route, micro_batches == 1, precision));
        OK(offstep_set_running_limit(trainer.optimizer, 1));
        if (micro_batches == 2) trainer.accumulate(1);
        trainer.train(1);
        CHECK((trainer.snapshot() == expected));
      }
    }
  }
}

TEST_CASE("the first step takes no memory for its gradients, with int8 moments too") {
  for (const Route& route : kRoutes) {
    Trainer trainer(clipped_model(route, false, {.moments = OFFSTEP_INT8}));
    const std::int64_t before = trainer.stats().host_bytes;
    trainer.train(1);
    CHECK(trainer.stats().host_bytes == before);
  }
}

TEST_CASE("the first step may be given its limit after backward") {
  Trainer trainer(clipped_model(kGpu, true));
  trainer.options.max_grad_norm = 1;
  trainer.train(1);
  CHECK((trainer.snapshot() == clipped_exactly(trainer.setup)));
}

TEST_CASE("a first step that is given its norm still starts the history") {
  Trainer plain(clipped_model(kInPlace, false));
  plain.train(1);
  Trainer trainer(plain.setup);
  const double known = plain.stats().grad_norm;
  trainer.options.grad_norm = known;
  trainer.train(1);
  CHECK(trainer.norm_shares() == plain.norm_shares());
}

TEST_CASE("moments that were written before the first step are not used to hold it") {
  const auto trained = [](const Setup& setup) {
    Trainer trainer(setup);
    offstep_state state{};
    state.size = sizeof state;
    OK(offstep_get_state(trainer.optimizer, 3, &state));
    static_cast<std::uint16_t*>(state.exp_avg_sq)[state.element_count - 1] = 0x3F80;
    trainer.options.max_grad_norm = 1;
    trainer.train(1);
    return trainer.snapshot();
  };
  const Snapshot expected = trained({.sizes = ring_model(kGpu).sizes});
  for (const Route& route : kRoutes) CHECK((trained(clipped_model(route, false)) == expected));
}

TEST_CASE("a first step that is skipped or refused leaves nothing, and the next is the first") {
  for (const Route& route : kRoutes) {
    Trainer trainer(clipped_model(route, false, {.moments = OFFSTEP_INT8}));
    OK(offstep_set_running_limit(trainer.optimizer, 1));
    const Snapshot fresh = trainer.snapshot();
    OK(trainer.give(5, trainer.gradient(5, 1)));
    OK(trainer.give(0, filled(20000, NAN, Format::bf16)));
    OK(trainer.step());
    CHECK(trainer.stats().skipped_steps == 1);
    CHECK((trainer.snapshot() == fresh));

    trainer.backward(1);
    trainer.options.gradient_scale = 2;
    REFUSED(trainer.step(), OFFSTEP_INVALID_STATE, "cannot scale");
    CHECK((trainer.snapshot() == fresh));

    trainer.options.gradient_scale = 1;
    trainer.train(1);
    CHECK((trainer.snapshot() == clipped_exactly(trainer.setup)));
  }
}

TEST_CASE("while the first step is held, saving and loading are refused and do not spoil it") {
  const Folder folder;
  Trainer trainer(clipped_model(kGpu, true));
  OK(offstep_set_running_limit(trainer.optimizer, 1));
  OK(offstep_save(trainer.optimizer, folder.path(), "", 0));
  trainer.backward(0);
  REFUSED(offstep_save(trainer.optimizer, folder.path(), "", 1), OFFSTEP_INVALID_STATE,
          "has not been stepped");
  REFUSED(offstep_load(trainer.optimizer, folder.path(), 0), OFFSTEP_INVALID_STATE, "cannot load");
  OK(trainer.step());
  CHECK((trainer.snapshot() == clipped_exactly(trainer.setup)));
}

TEST_CASE("destroying an optimizer that holds its first step leaves no gradient in leased state") {
  for (const Route& route : kRoutes) {
    Trainer trainer(clipped_model(route, false));
    offstep_state state{};
    state.size = sizeof state;
    offstep_lease* lease = nullptr;
    OK(offstep_get_state(trainer.optimizer, 0, &state));
    OK(offstep_lease_state(trainer.optimizer, &lease));
    trainer.backward(0);
    offstep_destroy(std::exchange(trainer.optimizer, nullptr));
    CHECK(std::memcmp(state.exp_avg, Bytes(trainer.bytes(0)).data(), trainer.bytes(0)) == 0);
    offstep_release_state(lease);
  }
}

TEST_SUITE_END();
