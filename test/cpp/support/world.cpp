#include "test/cpp/support/world.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <span>
#include <thread>

#include "test/cuda_double/collective.h"

namespace {

// A collective runs when its last rank starts it, so its buffers are read as late as they may be.
class HostCollectives {
 public:
  struct Rank {
    HostCollectives* shared;
    int rank;
    std::int64_t started = 0;
    std::array<std::int64_t, OFFSTEP_COLLECTIVE_SLOTS> in_slot{};
  };

  explicit HostCollectives(int size) : size_(size) {}

  static int start(offstep_collective* asked) {
    Rank& rank = *static_cast<Rank*>(asked->context);
    const std::lock_guard lock(rank.shared->mutex_);
    CHECK(rank.in_slot.at(asked->slot) == 0);
    const cuda_double::Part part{asked->kind,
                                 static_cast<const std::byte*>(asked->input),
                                 static_cast<std::byte*>(asked->output),
                                 asked->count,
                                 static_cast<reference::Format>(asked->dtype - OFFSTEP_BF16),
                                 asked->root,
                                 asked->scale};
    Round& round = rank.shared->rounds_[rank.in_slot.at(asked->slot) = ++rank.started];
    round.parts.resize(rank.shared->size_, part);
    const bool matches = part.matches(round.parts[rank.rank]);
    CHECK(matches);
    if (!matches) return 1;
    round.parts[rank.rank] = part;
    if (++round.started == rank.shared->size_) cuda_double::carry_out(round.parts);
    return 0;
  }

  static int wait(offstep_collective* asked) {
    Rank& rank = *static_cast<Rank*>(asked->context);
    const std::lock_guard lock(rank.shared->mutex_);
    std::int64_t& number = rank.in_slot.at(asked->slot);
    asked->pending = rank.shared->rounds_.at(number).started < rank.shared->size_ ? 1 : 0;
    if (asked->pending == 0) number = 0;
    return 0;
  }

 private:
  struct Round {
    std::vector<cuda_double::Part> parts;
    int started = 0;
  };

  int size_;
  std::mutex mutex_;
  std::map<std::int64_t, Round> rounds_;
};

}  // namespace

void on_ranks(const Setup& like, int world_size, const RankBody& body) {
  const bool on_gpus = like.route.device != OFFSTEP_HOST;
  offstep_nccl_id id;
  if (on_gpus) OK(offstep_make_nccl_id(&id));
  HostCollectives collectives(world_size);

  const auto run = [&](int rank) {
    HostCollectives::Rank context{&collectives, rank};
    auto ranks = initialised(offstep_ranks_init);
    ranks.rank = rank;
    ranks.world_size = world_size;
    ranks.timeout_seconds = 60;
    Setup setup = like;
    setup.ranks = &ranks;
    setup.threads = 1;
    if (on_gpus) {
      ranks.device = setup.route.device = rank;
      ranks.nccl_id = &id;
    } else {
      ranks.start = HostCollectives::start;
      ranks.wait = HostCollectives::wait;
      ranks.context = &context;
    }
    try {
      body(setup, ranks);
    } catch (const std::exception& error) {
      FAIL_CHECK(error.what());
    } catch (const doctest::detail::TestFailureException&) {  // it has been reported
    }
  };
  std::vector<std::jthread> threads;
  threads.reserve(world_size);
  for (int rank = 0; rank < world_size; ++rank) threads.emplace_back(run, rank);
}

std::vector<int> world_sizes(const Route& route) {
  return route.device == OFFSTEP_HOST ? std::vector{2, 3} : std::vector{gpu_count()};
}

reference::Bytes share_of(reference::Bytes gradient, reference::Format format,
                          const offstep_ranks& ranks) {
  for (std::size_t byte = 0; byte < gradient.size(); ++byte) {
    const auto owner = static_cast<int>(byte / size_of(format) % ranks.world_size);
    if (owner != ranks.rank) gradient[byte] = {};
  }
  return gradient;
}

Snapshot joined(const std::vector<Snapshot>& parts) {
  Snapshot whole = parts.front();
  for (const Snapshot& part : std::span(parts).subspan(1)) {
    REQUIRE((part.weights == whole.weights && part.steps == whole.steps));
    for (const auto array : {&Snapshot::exp_avg, &Snapshot::exp_avg_sq, &Snapshot::master}) {
      for (std::size_t i = 0; i < (whole.*array).size(); ++i) {
        std::ranges::copy((part.*array)[i], std::back_inserter((whole.*array)[i]));
      }
    }
  }
  return whole;
}
