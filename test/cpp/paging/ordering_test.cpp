// One case for each of the pager's waits, with a stream slowed so that the race is lost without it.
#include <algorithm>
#include <thread>

#include "test/cpp/paging/paged_weights.h"

namespace {

constexpr int kLongMicroseconds = 60'000;

// The next copy into a budget of one weight then waits for this use of weight 1.
void hold_up_copies(PagedWeights& weights) {
  weights.set_budget(room_for(20000));
  weights.use({1}, 0, kLongMicroseconds);
}

}  // namespace

TEST_CASE("a use waits for its weight's copy, on each stream, and that wait is measured") {
  PagedWeights weights(0, {20000, 20000}, 3);
  hold_up_copies(weights);
  weights.use({0}, 1);
  weights.use({0}, 2);
  OK(offstep_pager_end_pass(weights.pager));
  weights.verify();
  CHECK(weights.stats().waited_seconds > 0.01);
}

TEST_CASE("a copy waits for every stream that reads the memory which it overwrites") {
  for (const bool is_same_weight : {false, true}) {
    for (const int slow : {0, 1}) {
      PagedWeights weights(0, is_same_weight ? Sizes{20000} : Sizes{20000, 20000}, 3);
      weights.set_budget(room_for(20000));
      OK(weights.acquire({0}, 1));
      weights.use({0}, 0, slow == 0 ? kLongMicroseconds : 0);
      if (slow == 1) weights.callers[1].stall(kLongMicroseconds);
      weights.read({0}, 1);
      OK(weights.release({0}, 1));
      if (is_same_weight) weights.edit(0);
      weights.use({is_same_weight ? 0 : 1}, 2);
      weights.verify();
    }
  }
}

TEST_CASE("each thread's default stream waits for the copy, though they have one handle") {
  PagedWeights weights(0, {20000, 20000});
  hold_up_copies(weights);
  const std::int32_t index = 0;
  void* pointer = nullptr;
  OK(offstep_pager_acquire(weights.pager, &index, 1, CU_STREAM_PER_THREAD, &pointer));
  reference::Bytes found;
  std::jthread([&] {
    OK(offstep_pager_acquire(weights.pager, &index, 1, CU_STREAM_PER_THREAD, &pointer));
    CUcontext context = nullptr;
    cuDevicePrimaryCtxRetain(&context, 0);
    cuCtxPushCurrent(context);
    cuStreamSynchronize(CU_STREAM_PER_THREAD);
    cuCtxPopCurrent(&context);
    cuDevicePrimaryCtxRelease(0);
    found = Caller(0).read(static_cast<std::byte*>(pointer), 20000);
  }).join();
  CHECK(found == weights.host[0]);
}

TEST_CASE("an edit, or a removal, waits for the copy of an earlier use") {
  for (const bool removes : {false, true}) {
    PagedWeights weights(0, {20000, 20000, 20000, 20000});
    hold_up_copies(weights);
    weights.use({3});  // which is not pinned, since unpinning might wait too
    if (removes) {
      OK(offstep_pager_remove(weights.pager, 3));
      std::ranges::reverse(weights.host[3]);
    } else {
      weights.edit(3);
    }
    weights.verify();
  }
}

TEST_CASE("a step waits for the copy of an earlier use, on another stream than its gradient's") {
  for (const Mode mode : {Mode::at_step, Mode::offloaded, Mode::in_backward}) {
    PagedTrainer paged({.route = kGpu, .mode = mode, .sizes = {10000, 10000}});
    OK(paged.trainer.open());
    hold_up_copies(paged.weights);
    paged.weights.use({0});
    paged.trainer.train(1);
    paged.weights.verify();
  }
}

TEST_CASE("a use, a read on the host and a removal each wait for their weight's step") {
  const Setup setup{.route = kGpu, .mode = Mode::in_backward, .sizes = {10000}};
  Trainer resident(setup);
  resident.train(1);
  const reference::Bytes stepped = resident.snapshot().weights[0];
  for (int call = 0; call < 3; ++call) {
    PagedTrainer paged(setup);
    PagedWeights& weights = paged.weights;
    OK(paged.trainer.open());
    paged.trainer.caller.stall(kLongMicroseconds);
    paged.trainer.backward(0);
    if (call == 0) weights.use({0});
    if (call == 1) OK(offstep_pager_before_host_use(weights.pager, 0, 0));
    if (call == 2) OK(offstep_pager_remove(weights.pager, 0));
    CHECK(weights.host[0] == stepped);
    weights.verify();
  }
}

TEST_CASE("the pager gives its memory back only after the uses that were released") {
  for (const bool removes : {false, true}) {
    for (const bool destroys : {false, true}) {
      PagedWeights weights(0, {20000}, 2);
      weights.set_budget(room_for(20000));
      weights.use({0}, 0, kLongMicroseconds);
      if (removes) OK(offstep_pager_remove(weights.pager, 0));
      if (destroys) {
        weights.close();
      } else {
        OK(offstep_pager_set_memory(weights.pager, nullptr, 0));
      }
      weights.callers[1].write(weights.budget.data(), reference::Bytes(20000));
      weights.verify();
    }
  }
}

TEST_CASE("an acquire fails, and does not hang, if a weight that it holds is stepped meanwhile") {
  PagedTrainer paged({.route = kGpu, .mode = Mode::in_backward, .sizes = {10000, 10000}});
  Trainer& trainer = paged.trainer;
  OK(trainer.open());
  OK(paged.weights.acquire({0}));
  trainer.caller.stall(3 * kLongMicroseconds);
  OK(trainer.give(1, trainer.gradient(1, 0)));
  const std::jthread stepper([&] {
    std::this_thread::sleep_for(std::chrono::microseconds(kLongMicroseconds));
    OK(trainer.give(0, trainer.gradient(0, 0)));
  });
  // On a busy machine the other thread may come too late, and then this succeeds.
  const offstep_status status = paged.weights.acquire({0, 1});
  if (status != OFFSTEP_OK) CHECK(offstep_last_error() == doctest::Contains("Release it first"));
  OK(paged.weights.release({0}));
  CHECK(offstep_pager_remove(paged.weights.pager, 1) ==
        (status == OFFSTEP_OK ? OFFSTEP_INVALID_STATE : OFFSTEP_OK));
}
