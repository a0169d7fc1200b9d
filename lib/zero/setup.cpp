// Ranks agree on their options and tensors, and divide them and the machine.
#include <algorithm>
#include <iomanip>

#include "lib/host/limits.h"
#include "lib/plan/hyperparameters.h"
#include "lib/plan/placement.h"
#include "lib/zero/rank_engine.h"

namespace offstep::zero {
namespace {

using ranks::Call;
using ranks::Payload;

const char* flag(bool value) {
  return value ? "True\n" : "False\n";
}

Options agreed(Options options, ranks::RankGroup& rank_group) {
  rank_group.sync_call(Call::create, [&](Payload& payload) {
    validate(options);
    if (options.clipping == Clipping::running) {
      fail(Fault::invalid_argument,
           "running clipping works in one process only, since the ranks would have to add up each "
           "tensor's norm before stepping it. Use offload_gradients, which clips exactly");
    }
    constexpr std::array kTransfers = {"auto", "stream", "in_place"};
    std::string modes;
    for (const GradientModeTraits& mode : kGradientModes) {
      if (mode.option != nullptr)
        modes.insert(0, text(mode.option, '=', flag(&mode == &options.mode())));
    }
    payload = text("offstep " OFFSTEP_VERSION "\nmaster_weights=", flag(options.master_weights),
                   "moments=", options.moments ? name_of(*options.moments) : "None", '\n', modes,
                   "reduce_gradients=", flag(options.reduce_gradients),
                   "applies_scale=", flag(rank_group.comm().applies_scale()),
                   "transfer=", kTransfers.at(static_cast<int>(options.transfer)),
                   "\nbucket_bytes=", options.bucket_bytes, "\nema_decay=", std::setprecision(15),
                   options.ema_decay);
  });
  rank_group.require_same_lines();
  options.share = rank_group.share_machine();
  return options;
}

std::string line_for(const TensorSpec& spec) {
  return text(spec.name, " as tensor ", spec.index, " (", spec.shape, ", ", spec.total_elements,
              " elements of ", name_of(spec.format), spec.sliced ? "" : ", sharded",
              spec.device == kHost ? ", on the CPU" : ", on a GPU", ", in group ", spec.group,
              spec.amsgrad ? ", with amsgrad" : "", spec.external ? ", not for AdamW" : "", ")\n");
}

}  // namespace

std::unique_ptr<RankEngine> RankEngine::open(Options options, device::Opener open_device,
                                             ranks::RankGroup rank_group) {
  options = agreed(std::move(options), rank_group);
  std::unique_ptr<RankEngine> engine;
  try {
    engine.reset(new RankEngine(std::move(options), std::move(open_device), std::move(rank_group)));
  } catch (const std::exception&) {
    // NOLINTNEXTLINE(bugprone-use-after-move): the engine takes it only once its threads run
    rank_group.sync_call(Call::create, [](Payload&) { throw; });
  }
  engine->rank_group_.sync_call(Call::create, [](Payload&) {});
  return engine;
}

RankEngine::RankEngine(Options options, device::Opener open_device, ranks::RankGroup&& rank_group)
    : Engine(std::move(options), std::move(open_device), std::move(rank_group)),
      exchange_(rank_group_.comm(), pipeline_, tensors_, options_),
      reducer_(rank_group_, exchange_, progress(), options_.bucket_bytes) {
  rank_group_.comm().on_failure = [this](const std::exception& error) { progress().latch(error); };
  rank_group_.comm().meter = &progress().meter();
}

RankEngine::~RankEngine() {
  progress().quiesce();  // buckets point into this class's piece sets, and the slots
}

void RankEngine::require_sliceable(const TensorSpec& spec) const {
  const int device = rank_group_.comm().device();
  if (spec.device != device) {
    const auto place = [](int at) { return at == kHost ? "the CPU" : text("GPU ", at); };
    fail(Fault::invalid_argument, spec.name, " is on ", place(spec.device),
         ", but this rank's collectives run on ", place(device), ". Move it there");
  }
  if (options_.mode().steps_on_arrival) {
    fail(Fault::invalid_argument, "step_in_backward cannot step ", spec.name,
         ", which the ranks must first reduce. Use offload_gradients, or shard the model (FSDP2)");
  }
  if (options_.mode().sums_on_host && !options_.reduce_gradients) {
    fail(Fault::invalid_argument, "offload_gradients takes the gradient of ", spec.name,
         " before anything else can reduce it. Leave reduce_gradients on, and leave out DDP");
  }
}

std::map<int, std::vector<int>> RankEngine::find_holders(std::span<const TensorSpec> specs) {
  std::vector<double> own;
  for (const TensorSpec& spec : specs) {
    own.push_back(static_cast<double>(spec.first_element));
    own.push_back(static_cast<double>(spec.element_count));
  }
  const std::span<const double> all = rank_group_.gather(own);
  std::map<int, std::vector<int>> holders;
  for (std::size_t at = 0; at < specs.size(); ++at) {
    const TensorSpec& spec = specs[at];
    if (spec.sliced) continue;
    std::vector<Range> ranges;
    for (std::size_t pair = 2 * at; pair < all.size(); pair += own.size()) {
      ranges.push_back(
          {static_cast<std::int64_t>(all[pair]), static_cast<std::int64_t>(all[pair + 1])});
    }
    holders[spec.index] = first_holders(ranges, spec.total_elements);
    if (holders[spec.index].empty()) {
      fail(Fault::invalid_argument, "the ranks' shards of ", spec.name,
           " overlap in part, or leave a gap. Check first_element and element_count");
    }
  }
  return holders;
}

void RankEngine::add_tensors(std::span<const TensorSpec> given) {
  ranks::CommStream& comm = rank_group_.comm();
  if (reducer_.is_open()) fail(Fault::invalid_state, "tensors cannot be added during backward");
  std::vector<TensorSpec> specs;
  // No rank has begun to allocate until all have looked at the free memory.
  rank_group_.sync_call(Call::add_tensors, [&](Payload& payload) {
    comm.require_not_capturing(caller_stream());
    specs = placed(given, options_, comm.position(), tensors_.bytes());
    std::ranges::stable_sort(specs, {}, &TensorSpec::index);
    admit(specs);
    for (const TensorSpec& spec : specs) {
      if (spec.sliced) require_sliceable(spec);
      payload += line_for(spec);
    }
    if (const auto free = host::free_memory()) {
      require_room(specs, options_, *free, options_.share->rank_count);
    }
  });
  rank_group_.require_same_lines();
  auto holders = find_holders(specs);

  std::vector<int> whole;  // on every rank, where the collectives reach
  for (const TensorSpec& spec : specs) {
    const bool replicated = !spec.sliced && std::ranges::max(holders.at(spec.index)) == 0 &&
                            (spec.device == kHost) == (comm.device() == kHost);
    if (spec.sliced || replicated) whole.push_back(spec.index);
  }
  std::vector<std::unique_ptr<Tensor>> made;
  try {
    rank_group_.sync_call(Call::add_tensors, [&](Payload&) {
      if (!whole.empty()) comm.reserve_slots(exchange_.row_bytes());
      made = pipeline_.allocate(specs);
    });
  } catch (...) {
    if (!made.empty()) pipeline_.undo_allocate();
    throw;
  }
  tensors_.add(std::move(made));
  holders_.merge(holders);

  sliced_.clear();
  used_groups_.clear();
  for (Tensor* tensor : tensors_.by_index()) {
    if (tensor->spec.sliced) sliced_.push_back(tensor);
    const int group = tensor->spec.group;
    if (std::ranges::count(used_groups_, group) == 0) used_groups_.push_back(group);
  }
  std::vector<Tensor*> shared(whole.size());
  std::ranges::transform(whole, shared.begin(), [&](int index) { return &tensors_.at(index); });
  exchange_.broadcast(shared, caller_stream());
}

Stats RankEngine::stats() {
  Stats stats = Engine::stats();
  stats.host_bytes += rank_group_.comm().host_bytes();
  stats.collectives = rank_group_.comm().collective_count();
  return stats;
}

}  // namespace offstep::zero
