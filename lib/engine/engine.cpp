// Registering tensors, and reading their state.
#include "lib/engine/engine.h"

#include <algorithm>
#include <set>

#include "lib/base/error.h"
#include "lib/paging/pager.h"
#include "lib/plan/hyperparameters.h"
#include "lib/plan/placement.h"

namespace offstep {
namespace {

Options validated(Options options) {
  validate(options);
  return options;
}

}  // namespace

Engine::Engine(Options options, device::Opener open_device, ranks::RankGroup&& rank_group)
    : options_(validated(std::move(options))),
      pipeline_(options_, std::move(open_device)),
      rank_group_(std::move(rank_group)) {}

Engine::~Engine() {
  progress().quiesce();  // the workers may still be writing the state, which a lease may keep
  abandon_stashes();
}

void Engine::set_group(int index, const ParamGroup& group) {
  if (index < 0) fail(Fault::invalid_argument, "a group's index must be at least 0, not ", index);
  validate(group);
  groups_[index] = group;
}

const ParamGroup& Engine::group(int index) const {
  if (!groups_.contains(index)) fail(Fault::invalid_argument, "group ", index, " has not been set");
  return groups_.at(index);
}

void Engine::admit(std::span<const TensorSpec> specs) {
  progress().wait_all();  // new tensors may replace the staging slots that buckets use
  for (const TensorSpec& spec : specs) {
    if (!groups_.contains(spec.group)) {
      fail(Fault::invalid_argument, spec.name, " is in group ", spec.group,
           ", which has not been set. Call offstep_set_group first");
    }
  }
  tensors_.admit(specs, options_);
  selected_.reserve(tensors_.by_index().size() + specs.size());
  launched_.reserve(selected_.capacity());
  norm_parts_.reserve(selected_.capacity());
  if (options_.moments == Format::int8) warn_of_int8(specs);
}

void Engine::warn_of_int8(std::span<const TensorSpec> specs) {
  for (const TensorSpec& spec : specs) {
    if (spec.external) continue;
    if (spec.format == Format::fp16) {
      if (std::exchange(warned_of_fp16_, true)) continue;
      options_.warn(text(spec.name, " is fp16, so its moments stay fp32. To get int8 ones, ",
                         "load the model in bf16"));
    } else if (spec.amsgrad && !std::exchange(warned_of_amsgrad_, true)) {
      options_.warn(
          "amsgrad with int8 moments keeps the top of their rounding noise, which in a long run at "
          "beta2 = 0.999 makes steps about 13% too small. bf16 moments avoid most of that");
    }
  }
}

void Engine::add_tensors(std::span<const TensorSpec> specs) {
  const std::vector<TensorSpec> whole = placed(specs, options_, std::nullopt, tensors_.bytes());
  admit(whole);
  tensors_.add(pipeline_.allocate(whole));
}

void Engine::set_weights(int index, std::byte* weights) {
  Tensor& tensor = tensors_.at(index);
  const TensorSpec& spec = tensor.spec;
  require_valid_pointer(spec, weights, "weights");
  progress().wait_finished(tensor);  // an update may still be writing at the old address
  auto paged = paging::Pager::find(spec.name, spec.device, {weights, weights + spec.bytes()});
  if (!paged != !spec.paged) {
    fail(Fault::invalid_argument, "the weights of ", spec.name, paged ? " were not" : " were",
         " paged when it was added, and that cannot change");
  }
  pipeline_.require_weights(spec, weights);
  tensors_.move_weights(tensor, weights);
  tensor.weights_stale = !paged && !spec.external;
  tensor.spec.paged = std::move(paged);
}

void Engine::set_stream(int device, void* stream) {
  if (device < kHost) fail(Fault::invalid_argument, "there is no device ", device);
  pipeline_.set_caller_stream(device, stream);
}

void Engine::agree(const std::string& lines) {
  end_backward();
  rank_group_.sync_call(ranks::Call::agree, [&](ranks::Payload& payload) { payload = lines; });
  rank_group_.require_same_lines();
}

void Engine::settle_state() {
  progress().quiesce();  // the workers may still be writing the state
  progress().require_whole_state(open_step_.has_value());
  if (progress().failed()) abandon_stashes();
}

const Tensor& Engine::state(int index) {
  settle_state();
  return tensors_.at(index);
}

void Engine::read_step_counts(std::span<std::int64_t> counts) {
  settle_state();
  for (std::int64_t index = 0; index < std::ssize(counts); ++index) {
    const Tensor* tensor = tensors_.find(index);
    counts[index] = tensor != nullptr ? tensor->steps : 0;
  }
}

void Engine::set_step_count(int index, std::int64_t steps) {
  Tensor& tensor = tensors_.at(index);
  if (steps < 0 || steps > kMaxSteps) {
    fail(Fault::invalid_argument, "the step count of ", tensor.spec.name,
         " must be from 0 to 2^53, not ", steps);
  }
  progress().wait_finished(tensor);  // an update in flight would add one to the new count
  tensor.steps = steps;
}

PagingWaits Engine::paging_waits() const {
  PagingWaits total;
  std::set<const void*> pagers;
  for (const Tensor* tensor : tensors_.by_index()) {
    if (!tensor->spec.paged || !pagers.insert(tensor->spec.paged->pager()).second) continue;
    const PagingWaits waits = tensor->spec.paged->last_waits();
    total = {total.for_steps + waits.for_steps, total.for_link + waits.for_link};
  }
  return total;
}

Stats Engine::stats() {
  Stats stats = pipeline_.stats(options_.measure_waits ? paging_waits() : PagingWaits{});
  stats.grad_norm = grad_norm_.value_or(-1);
  stats.skipped_steps = skipped_steps_;
  stats.last_step_skipped = skips_in_a_row_ > 0 ? 1 : 0;
  return stats;
}

}  // namespace offstep
