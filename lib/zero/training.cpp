// Backward, the norm and the step among ranks, and taking part in them without batches.
#include <algorithm>
#include <cmath>

#include "lib/base/numbers.h"
#include "lib/zero/rank_engine.h"

namespace offstep::zero {

using ranks::Call;
using ranks::Payload;

// In backward, shards and hyperparameters are left out: ranks change them at different moments.
ReplicatedSettings RankEngine::settings_for(Call call, StepOptions& request) {
  return {request, groups_, call == Call::backward ? sliced_ : tensors_.by_index(),
          call == Call::step ? used_groups_ : std::span<const int>(),
          !options_.mode().steps_on_arrival};
}

// A payload has the settings, any known norm, and which gradients the rank was given.
template <class Check>
void RankEngine::sync_call(Call call, StepOptions& request, Check check) {
  rank_group_.sync_call(call, [&](Payload& payload) {
    check();
    settings_for(call, request).write(payload);
    ranks::append(payload, request.known_norm.value_or(-1));
    for (const Tensor* tensor : tensors_.by_index()) ranks::append(payload, tensor->given.present);
  });
  merge_payloads(request);
}

void RankEngine::merge_given(int rank, std::string_view payload, std::string_view leaders) {
  for (Tensor* tensor : tensors_.by_index()) {
    const auto has_one = ranks::take<bool>(payload);
    const auto leader_has_one = ranks::take<bool>(leaders);
    if (has_one != leader_has_one && !(tensor->spec.sliced && options_.reduce_gradients)) {
      fail(Fault::invalid_argument, tensor->spec.name, " has a gradient on rank ",
           has_one ? rank : rank_group_.leader(), " but none on rank ",
           has_one ? rank_group_.leader() : rank,
           ", although its gradients should have been reduced already");
    }
    tensor->given.present = tensor->given.present || has_one;
  }
}

void RankEngine::merge_payloads(StepOptions& request) {
  const ReplicatedSettings settings = settings_for(rank_group_.call(), request);
  const int leader = rank_group_.leader();
  int joined_count = 0;
  bool divides_by_active = false;
  double least_norm = std::numeric_limits<double>::infinity();
  double most_norm = -1;
  for (int rank = 0; rank < rank_group_.size() && !rank_group_.is_unanimous(); ++rank) {
    std::string_view payload = rank_group_.payload_of(rank);
    if (rank_group_.has_joined(rank)) {
      ++joined_count;
      divides_by_active = ranks::take<bool>(payload) || divides_by_active;
      continue;
    }
    std::string_view leaders = rank_group_.payload_of(leader);
    settings.require_same(leader, leaders, rank, payload);
    ranks::take<double>(leaders);
    const auto norm = ranks::take<double>(payload);
    least_norm = std::min(least_norm, norm);
    most_norm =
        std::isnan(norm) ? std::numeric_limits<double>::infinity() : std::max(most_norm, norm);
    merge_given(rank, payload, leaders);
  }
  if (!rank_group_.is_unanimous()) {
    // A norm is used only if every rank knows it, but one that is not finite is believed.
    const bool known = least_norm >= 0 || std::isinf(most_norm);
    request.known_norm = known ? std::optional(most_norm) : std::nullopt;
  }
  if (rank_group_.has_joined(rank_group_.rank())) {
    std::string_view payload = rank_group_.payload_of(leader);
    settings.adopt(payload);
  }

  // A rank that has joined lacks the gradients that the others have reduced. The leader sends them.
  reduces_ = options_.reduce_gradients || joined_count > 0;
  divisor_ =
      options_.reduce_gradients ? rank_group_.size() - (divides_by_active ? joined_count : 0) : 1;
  rank_group_.comm().set_term_count(divisor_);
  for (Tensor* tensor : sliced_) {
    if (tensor->given.present) tensor->given.scale = 1 / divisor_of(*tensor);
    if (reduces_ && !options_.reduce_gradients && rank_group_.rank() != leader) {
      tensor->given.gradient = nullptr;
    }
  }
  select_tensors();
}

// What is left to divide by, in fp32, once the reduction has applied its scale.
double RankEngine::divisor_of(const Tensor& tensor) const {
  return divisor_ * rank_group_.comm().scale_of(tensor.spec.format);
}

void RankEngine::prepare(Call call, StepOptions& request) {
  end_backward();
  sync_call(call, request, [&] {
    rank_group_.comm().require_not_capturing(caller_stream());
    Engine::prepare(call, request);
    if (request.overlap && !sliced_.empty()) {
      fail(Fault::invalid_argument, "a step cannot overlap forward while the ranks gather ",
           sliced_.front()->spec.name, ". Only tensors that are already sharded (FSDP2) can");
    }
    // The caller's stream may still be writing gradients, or running collectives of its own.
    rank_group_.comm().follow(caller_stream());
  });
}

void RankEngine::launch(std::span<Tensor* const> tensors, bool measured) {
  selected_shards_.clear();
  selected_slices_.clear();
  for (Tensor* tensor : tensors)
    (tensor->spec.sliced ? selected_slices_ : selected_shards_).push_back(tensor);
  pipeline_.launch(selected_shards_);

  // By index, since the step order is each rank's own business.
  std::ranges::sort(selected_slices_, {}, [](const Tensor* tensor) { return tensor->spec.index; });
  if (selected_slices_.empty()) return;
  // In place there is nowhere to keep the reduced gradients, so a second pass reduces them again.
  const bool on_host =
      options_.mode().sums_on_host || (measured && selected_slices_.front()->precision.streamed);
  exchange_.run(selected_slices_, reduces_ && !on_host, caller_stream());
}

// Every rank adds the same numbers in the same order, and so gets the same norm.
void RankEngine::total_squares() {
  const auto tensors = tensors_.by_index();
  squares_.clear();
  for (const Tensor* tensor : tensors) squares_.push_back(tensor->own_squares());
  const std::span<const double> all = rank_group_.gather(squares_);
  for (std::size_t at = 0; at < tensors.size(); ++at) {
    Tensor& tensor = *tensors[at];
    const auto part = [&](int rank) { return all[rank * tensors.size() + at]; };
    tensor.squares = 0;
    for (int rank = 0; rank < rank_group_.size(); ++rank) {
      const int holder = tensor.spec.sliced ? rank : holders_.at(tensor.spec.index)[rank];
      if (holder == rank || !std::isfinite(part(rank))) {
        tensor.squares += part(rank);
      } else if (std::abs(part(rank) - part(holder)) > 1e-3 * part(holder)) {
        fail(Fault::invalid_argument, "ranks ", holder, " and ", rank,
             " hold the same elements of ", tensor.spec.name,
             ", but different gradients for them, so their weights would drift "
             "apart. Reduce its gradient before the step");
      }
    }
  }
}

void RankEngine::begin_backward() {
  sums_before_.clear();
  for (Tensor* tensor : sliced_) {
    sums_before_.push_back(tensor->sum);
    plan_sum(*tensor, nullptr, divisor_of(*tensor));
    tensor->sum.arriving = true;
  }
  reducer_.open(sliced_);
}

void RankEngine::gradient_ready(int index, const Arrival& arrival) {
  const Tensor& tensor = tensor_in_backward(index);
  if (!tensor.spec.sliced) return Engine::gradient_ready(index, arrival);
  require_handed_over(tensor, arrival);
  if (!reducer_.is_open()) {
    StepOptions none;
    // An earlier pass may still be using the sums, and their plans.
    sync_call(Call::backward, none, [&] { progress().wait_all(); });
    begin_backward();
  }
  reducer_.take(tensor, arrival.gradient, arrival.stream);
}

void RankEngine::before_gradient_write(int index) {
  const Tensor& tensor = tensors_.at(index);
  if (!tensor.spec.sliced || !reducer_.is_open()) return Engine::before_gradient_write(index);
  progress().check();
  reducer_.release(tensor);
}

void RankEngine::end_backward() {
  if (!reducer_.is_open()) return;
  reducer_.close();
  for (std::size_t at = 0; at < sliced_.size(); ++at) {
    HostSum& sum = sliced_[at]->sum;
    sum.arriving = false;
    if (reducer_.was_used(at)) continue;
    sum.stepped = sums_before_[at].stepped;
    if (!sums_before_[at].present) sum = {};
  }
}

int RankEngine::join(bool divide_by_active_ranks) {
  const double start_seconds = now_seconds();
  end_backward();
  StepOptions request;
  rank_group_.sync_call(Call::join, [&](Payload& payload) {
    rank_group_.comm().require_not_capturing(caller_stream());
    Engine::prepare(Call::step, request);
    if (!holders_.empty()) {
      fail(Fault::invalid_state,
           "a rank cannot join, because only it can make the gradients of its "
           "shard of ",
           tensors_.at(holders_.begin()->first).spec.name);
    }
    rank_group_.comm().follow(caller_stream());
    ranks::append(payload, divide_by_active_ranks);
  });
  const Call call = rank_group_.call();
  if (call == Call::join) return OFFSTEP_ALL_JOINED;

  // Puts this rank's hyperparameters back, since the others' hold for this call only.
  struct Restore {
    std::map<int, ParamGroup>& groups;
    std::map<int, ParamGroup> own = groups;
    ~Restore() { groups.swap(own); }
  } restore{groups_};
  merge_payloads(request);
  if (call == Call::step) {
    run_step(request, start_seconds);
    return OFFSTEP_FOLLOWED_STEP;
  }
  if (call == Call::norm) {
    measure();
  } else {
    begin_backward();
    end_backward();
  }
  return OFFSTEP_FOLLOWED_GRADIENTS;
}

}  // namespace offstep::zero
