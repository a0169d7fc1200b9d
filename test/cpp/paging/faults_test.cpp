// The pager on a GPU that fails, or that limits its memory or pinning.
#include <algorithm>

#include "test/cpp/paging/paged_weights.h"
#include "test/cpp/support/on_double.h"

namespace {

// Goes on whatever fails, as a caller might. Every driver call in here is offstep's.
void page_and_step(PagedTrainer& paged) {
  PagedWeights& weights = paged.weights;
  const auto works = [](offstep_status status) {
    if (status != OFFSTEP_OK) REQUIRE(status == OFFSTEP_DEVICE_ERROR);
    return status == OFFSTEP_OK;
  };
  works(offstep_pager_set_memory(weights.pager, nullptr, room_for(20000) * 2));
  for (int pass = 0; pass < 2; ++pass) {
    works(offstep_pager_prefetch(weights.pager, 2));
    for (int i = 0; i < weights.count(); ++i) {
      if (works(weights.acquire({i}))) works(weights.release({i}));
    }
    works(offstep_pager_end_pass(weights.pager));
    OK(offstep_pager_before_host_use(weights.pager, 1, 1));
    std::ranges::reverse(weights.host[1]);
    if (pass == 1) break;
    paged.trainer.given[0] = paged.trainer.gradients[0];
    works(paged.trainer.step());
  }
}

// Returns false once there is no such call.
bool pages_through_a_fault(const cuda_double::Settings& settings) {
  cuda_double::configure({.most_delay_microseconds = 0});
  PagedTrainer paged({.route = kGpu, .threads = 1, .sizes = {10000, 10000, 10000}});
  PagedWeights& weights = paged.weights;
  Trainer& trainer = paged.trainer;
  OK(trainer.open());
  trainer.options.overlap = 1;
  trainer.caller.write(trainer.gradients[0], trainer.gradient(0, 0));
  trainer.caller.finish();

  cuda_double::configure(settings);
  page_and_step(paged);
  offstep_wait(trainer.optimizer);
  const bool injected = cuda_double::failure_was_injected();
  cuda_double::configure({.most_delay_microseconds = 0});

  for (int i = 0; i < weights.count() && !settings.failure_is_sticky; ++i) {
    if (weights.acquire({i}) != OFFSTEP_OK) continue;
    weights.read({i});
    OK(weights.release({i}));
  }
  weights.verify();
  for (int i = 0; i < weights.count(); ++i) OK(offstep_pager_remove(weights.pager, i));
  return injected;
}

}  // namespace

TEST_CASE("after an error in any driver call, no weight stays acquired and no use is wrong") {
  const RestoreSettings restore;
  const int stride = std::getenv("OFFSTEP_TEST_SAMPLE") != nullptr ? 11 : 1;
  for (const bool sticky : {false, true}) {
    cuda_double::Settings settings{.most_delay_microseconds = 0, .failure_is_sticky = sticky};
    for (bool more = true; more;) {
      settings.failing_call += sticky ? 3 * stride : stride;
      INFO("sticky ", sticky, ", call ", settings.failing_call);
      more = pages_through_a_fault(settings);
      require_clean();
    }
    CHECK(settings.failing_call > 100);
  }
}

TEST_CASE("an error while a pager is made or filled leaks nothing") {
  const RestoreSettings restore;
  reference::Bytes host(20000);
  for (const bool sticky : {false, true}) {
    cuda_double::Settings settings{.most_delay_microseconds = 0, .failure_is_sticky = sticky};
    for (bool more = true; more;) {
      ++settings.failing_call;
      INFO("sticky ", sticky, ", call ", settings.failing_call);
      cuda_double::configure(settings);
      offstep_pager* pager = nullptr;
      if (offstep_pager_create(0, &pager) == OFFSTEP_OK &&
          offstep_pager_add(pager, 0, nullptr, host.data(), std::ssize(host), 1) == OFFSTEP_OK) {
        offstep_pager_prefetch(pager, 0);
      }
      more = cuda_double::failure_was_injected();
      if (!more) cuda_double::configure({});
      offstep_pager_destroy(pager);
      require_clean();
    }
    CHECK(settings.failing_call > 30);
  }
}

TEST_CASE("a copy that failed half-way has ended by the time that its call returns") {
  const RestoreSettings restore;
  PagedWeights weights(0, {20000, 20000}, 2);
  weights.set_budget(room_for(20000));
  weights.use({1}, 0, 60'000);
  cuda_double::configure({.failing_call = 1, .failing_name = "cuEventRecord"});
  REFUSED(weights.acquire({0}), OFFSTEP_DEVICE_ERROR, "mark a copy stream");
  CHECK(weights.callers[1].read(weights.budget.data(), 20000) == weights.host[0]);
  weights.use({1});
  weights.verify();
}

TEST_CASE("an edit, and the end of a pager, wait in another way if their first wait fails") {
  const RestoreSettings restore;
  for (const bool is_copy_late : {false, true}) {
    PagedWeights weights(0, {20000, 20000}, 2);
    weights.set_budget(room_for(20000));
    if (is_copy_late) weights.use({0}, 0, 60'000);
    weights.use({1}, 0, 60'000);
    cuda_double::configure(
        {.failing_call = 1,
         .failing_name = is_copy_late ? "cuCtxPushCurrent" : "cuStreamWaitEvent"});
    if (is_copy_late) {
      OK(offstep_pager_before_host_use(weights.pager, 1, 1));
      std::ranges::reverse(weights.host[1]);
    } else {
      weights.close();
      weights.callers[1].write(weights.budget.data(), reference::Bytes(20000));
    }
    CHECK(cuda_double::failure_was_injected());
    weights.verify();
  }
}

TEST_CASE("a budget that the GPU has no room for is refused, and a smaller one then works") {
  const RestoreSettings restore;
  cuda_double::configure({.device_bytes = 30000});
  PagedWeights weights(0, {20000, 20000});
  CHECK(weights.acquire({0}) != OFFSTEP_OK);
  CHECK(offstep_last_error() == doctest::Contains("a pager's budget"));
  OK(offstep_pager_set_memory(weights.pager, nullptr, room_for(20000)));
  weights.use({0});
  weights.verify();
}

TEST_CASE("at the limit on pinning, the pager leaves some for others and its copies are right") {
  const RestoreSettings restore;
  constexpr std::int64_t kWeightBytes = 1 << 18;
  constexpr std::int64_t kBounceBytes = 4 << 20;
  cuda_double::configure({.most_pinned_bytes = kBounceBytes + 5 * kWeightBytes / 2});
  PagedWeights weights(0, Sizes(8, kWeightBytes));
  const offstep_pager_stats stats = weights.stats();
  CHECK(stats.pinned_bytes > 0);
  CHECK(stats.pinned_bytes <= 5 * kWeightBytes / 2 * 7 / 8);
  CHECK(stats.pinned_bytes + stats.unpinnable_bytes > 3 * kWeightBytes);
  cuda_double::configure({});
  for (int i = 0; i < weights.count(); ++i) weights.use({i});
  weights.verify();
}
