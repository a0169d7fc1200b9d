// What only the NCCL double can show: lost ranks, and communicators of the caller's.
#include <algorithm>
#include <array>
#include <atomic>
#include <latch>

#include "gpu/nccl_abi.h"
#include "test/cpp/support/world.h"
#include "test/cuda_double/control.h"

namespace nccl = offstep::gpu::nccl;

extern "C" {
int ncclCommInitRankConfig(nccl::Comm*, int, offstep_nccl_id, int, nccl::Config*);
int ncclAllGather(const void*, void*, std::size_t, int, nccl::Comm, void*);
int ncclCommAbort(nccl::Comm);
}

namespace {

template <class Call>
int on_gpu(int device, Call call) {
  CUcontext context = nullptr;
  cuDevicePrimaryCtxRetain(&context, device);
  cuCtxPushCurrent(context);
  const int result = call();
  cuCtxPopCurrent(&context);
  cuDevicePrimaryCtxRelease(device);
  return result;
}

nccl::Comm blocking_communicator(const offstep_ranks& ranks) {
  nccl::Comm comm = nullptr;
  REQUIRE(on_gpu(ranks.rank, [&] {
            return ncclCommInitRankConfig(&comm, ranks.world_size, *ranks.nccl_id, ranks.rank,
                                          nullptr);
          }) == nccl::kSuccess);
  return comm;
}

// Rank 1 is lost at this collective, counted from the second step. Says whether there was one.
bool survives_a_loss(Mode mode, std::int64_t collective, bool reported) {
  const Setup like{.route = kGpu, .mode = mode, .bucket_bytes = 1, .sizes = {70001, 5}};
  std::array<std::vector<Snapshot>, 2> whole;  // by rank, then by step
  std::int64_t in_first_step = 0;
  cuda_double::configure({.most_delay_microseconds = 0});
  on_ranks(like, 2, [&](const Setup& setup, offstep_ranks& ranks) {
    Trainer trainer(setup);
    for (int step = 0; step < 2; ++step) {
      trainer.train(1);
      whole.at(ranks.rank).push_back(trainer.host_state());
      if (step == 0 && ranks.rank == 0) in_first_step = trainer.stats().collectives;
    }
  });

  std::atomic<bool> failed = false;
  std::latch first_step(2);  // or the loss could reach a rank that is still in it
  cuda_double::configure({.most_delay_microseconds = 0,
                          .lost_rank = 1,
                          .lost_at_collective = in_first_step + collective,
                          .loss_is_reported = reported});
  on_ranks(like, 2, [&](const Setup& setup, offstep_ranks& ranks) {
    if (!reported) ranks.timeout_seconds = 2;
    Trainer trainer(setup);
    trainer.train(1);
    first_step.arrive_and_wait();
    offstep_status status = OFFSTEP_OK;
    for (int i = 1; i >= 0 && status == OFFSTEP_OK; --i)
      status = trainer.give(i, trainer.gradient(i, 0));
    if (status == OFFSTEP_OK) status = trainer.step();
    if (status == OFFSTEP_OK) return;
    failed = true;
    REFUSED(status, OFFSTEP_RANK_ERROR, reported ? "remote process exited" : "dead or late");
    CHECK(trainer.step() == OFFSTEP_RANK_ERROR);
    // What can still be read is the state of one step or the other, and never the garbage.
    if (offstep_get_step_counts(trainer.optimizer, nullptr, 0) == OFFSTEP_OK) {
      CHECK(std::ranges::count(whole.at(ranks.rank), trainer.host_state()) == 1);
    }
  });
  cuda_double::configure({});
  return failed;
}

}  // namespace

TEST_CASE("a rank that is lost in any collective of a step gives the others an error") {
  for (const Mode mode : {Mode::at_step, Mode::offloaded}) {
    std::int64_t collective = 1;
    while (survives_a_loss(mode, collective, true)) ++collective;
    CHECK(collective > 6);
  }
}

TEST_CASE("a rank that is lost in silence is noticed by the timeout") {
  CHECK(survives_a_loss(Mode::at_step, 3, false));
}

TEST_CASE("a rank that never connects does not hang NCCL's start") {
  on_ranks({.route = kGpu}, 2, [&](const Setup& setup, offstep_ranks& ranks) {
    ranks.timeout_seconds = 0.05;
    if (ranks.rank == 1) return;
    REFUSED(Trainer(setup, false).open(), OFFSTEP_RANK_ERROR, "connect the ranks within 0.05 s");
  });
}

TEST_CASE("the caller's communicator is used, and stays the caller's") {
  std::vector<Snapshot> parts(2);
  on_ranks({.route = kGpu}, 2, [&](const Setup& setup, offstep_ranks& ranks) {
    const Caller keeps_context(ranks.rank);
    const int rank = ranks.rank;
    ranks.nccl_comm = blocking_communicator(ranks);
    ranks.nccl_id = nullptr;
    ranks.rank = ranks.world_size = 0;
    ranks.device = 2;
    REFUSED(Trainer(setup, false).open(), OFFSTEP_INVALID_ARGUMENT, "but nccl_comm is on GPU");
    ranks.device = rank;
    {
      Trainer trainer(setup);
      trainer.train(2);
      parts[rank] = trainer.snapshot();
    }
    ncclCommAbort(ranks.nccl_comm);  // a violation, if offstep has
  });
  Trainer single({});
  single.train(2);
  CHECK((joined(parts) == single.snapshot()));
}

TEST_CASE("the double catches collectives that do not match") {
  on_ranks({.route = kGpu}, 2, [&](const Setup&, offstep_ranks& ranks) {
    Caller caller(ranks.rank);
    nccl::Comm comm = blocking_communicator(ranks);
    std::byte* memory = caller.allocate(64);
    on_gpu(ranks.rank, [&] {
      return ncclAllGather(memory, memory + 32, 4 + ranks.rank, nccl::kUint8, comm,
                           caller.stream());
    });
    caller.finish();
    ncclCommAbort(comm);
  });
  const std::vector<std::string> caught = cuda_double::take_violations();
  REQUIRE(caught.size() == 1);
  CHECK(caught[0] == "ncclAllGather: the ranks' collectives differ in order, count or type");
}
