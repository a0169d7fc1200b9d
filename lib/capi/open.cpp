// Opens an engine, and among ranks the collectives that it needs.
#include <algorithm>
#include <bit>
#include <cstddef>

#include "gpu/backend.h"
#include "lib/capi/structs.h"
#include "lib/zero/rank_engine.h"

namespace offstep::capi {
namespace {

using gpu::open_device;
using ranks::Collective;

static_assert(ranks::CommStream::kMaxPending <= OFFSTEP_COLLECTIVE_SLOTS);
static_assert(int{Collective::reduce_scatter} == OFFSTEP_REDUCE_SCATTER &&
              int{Collective::broadcast} == OFFSTEP_BROADCAST);

// Runs collectives through the callbacks that the caller put in offstep_ranks.
class CallersCollectives final : public ranks::Collectives {
 public:
  explicit CallersCollectives(const offstep_ranks& given) : given_(given) {}

  RankPosition position() const override { return {given_.rank, given_.world_size}; }
  bool applies_scale() const override { return given_.applies_scale != 0; }

  void start(const Collective& collective) override {
    ended_.at(collective.slot) = false;
    call(given_.start, collective);
  }

  bool is_done(const Collective& collective) override {
    bool& ended = ended_.at(collective.slot);
    ended = ended || given_.wait == nullptr || call(given_.wait, collective);
    return ended;
  }

  bool abort() noexcept override { return given_.wait == nullptr && given_.device == OFFSTEP_HOST; }

 private:
  bool call(int (*function)(offstep_collective*), const Collective& c) const {
    offstep_collective described{sizeof described, given_.context, c.kind,  c.slot,
                                 c.input,          c.output,       c.count, c.stream,
                                 to_c(c.format),   c.root,         0,       c.scale};
    if (const int code = function(&described); code != 0) {
      fail(Fault::ranks, "a collective failed on rank ", given_.rank, " (code ", code,
           "). Another rank may be dead or late");
    }
    return described.pending == 0;
  }

  offstep_ranks given_;
  std::array<bool, OFFSTEP_COLLECTIVE_SLOTS> ended_{};
};

std::unique_ptr<ranks::Collectives> open_collectives(const offstep_ranks& given,
                                                     const ranks::Setup& setup) {
  const std::array ways = {given.nccl_comm != nullptr, given.nccl_id != nullptr,
                           given.start != nullptr};
  if (std::ranges::count(ways, true) != 1) {
    fail(Fault::invalid_argument, "ranks needs exactly one of nccl_comm, nccl_id and start");
  }
  if (!(given.timeout_seconds > 0)) {
    fail(Fault::invalid_argument, "ranks.timeout_seconds must be positive, not ",
         given.timeout_seconds);
  }
  if (given.device < (given.start != nullptr ? OFFSTEP_HOST : 0)) {
    fail(Fault::invalid_argument, "ranks.device is ", given.device,
         given.start != nullptr ? ", which is no device" : ", but NCCL needs this rank's GPU");
  }
  if (given.nccl_comm != nullptr) return gpu::borrow_nccl(given.nccl_comm, setup);
  constexpr int kMostRanks = 1 << 20;
  if (given.rank < 0 || given.rank >= given.world_size || given.world_size > kMostRanks) {
    fail(Fault::invalid_argument, "there is no rank ", given.rank, " in a world_size of ",
         given.world_size);
  }
  if (given.start != nullptr) return std::make_unique<CallersCollectives>(given);
  return gpu::open_nccl(std::bit_cast<gpu::nccl::UniqueId>(*given.nccl_id),
                        {given.rank, given.world_size}, setup);
}

}  // namespace

std::unique_ptr<Engine> open_engine(const offstep_config& config) {
  Options options = from_c(config);
  if (config.ranks == nullptr) return std::make_unique<Engine>(std::move(options), open_device);
  const offstep_ranks given = grown(config.ranks, "ranks", offsetof(offstep_ranks, applies_scale));
  options.reduce_gradients = given.reduce_gradients != 0;
  const ranks::Setup setup{given.device, given.timeout_seconds};
  ranks::RankGroup group(std::make_unique<ranks::CommStream>(open_collectives(given, setup), setup,
                                                             open_device, simd::choose_target("")));
  return zero::RankEngine::open(std::move(options), open_device, std::move(group));
}

}  // namespace offstep::capi
