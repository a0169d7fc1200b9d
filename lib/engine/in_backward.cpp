// step_in_backward: each tensor is stepped as its last gradient arrives, and step() ends the step.
#include <algorithm>
#include <cmath>

#include "lib/base/error.h"
#include "lib/base/numbers.h"
#include "lib/engine/engine.h"
#include "lib/pipeline/work.h"

namespace offstep {

using Place = HostSum::Place;

constexpr PassPlan kClearMoments{.work = Work::clear, .cleared = 1U << kExpAvg | 1U << kExpAvgSq};

void Engine::refuse_in_backward(const std::string& what, const char* remedy) {
  fail(Fault::invalid_state, "step_in_backward cannot ", what,
       ", because each tensor is stepped as its gradient arrives. Use offload_gradients for that",
       remedy, ". If a backward failed half-way, call step() to end its step");
}

void Engine::keep_sums_for(const Tensor& tensor, const char* remedy) {
  if (!tensor.has_array(kGradient)) pipeline_.allocate_sums(tensors_.by_index(), remedy);
}

void Engine::step_on_arrival(Tensor& tensor, const Arrival& arrival) {
  tensor.due.reset();
  if (accumulating_) {
    keep_sums_for(tensor, "Use one larger micro-batch");
    return sum_on_arrival(tensor, arrival);
  }
  const bool runs_clip = options_.clipping == Clipping::running;
  if (runs_clip && (open_step_ ? open_step_->is_held : is_first_step()))
    return hold(tensor, arrival);
  // Without its norm, all of a gradient must be on the host before any of it can be stepped.
  const bool must_measure_first = runs_clip && arrival.norm == nullptr;
  const bool must_land = must_measure_first && tensor.spec.device != kHost;
  if (must_land) keep_sums_for(tensor, "Use offstep_gradient_ready_with_norm");
  open_step(false);

  const bool has_sum = tensor.sum.micro_batches > 0;
  const bool keeps = must_land || (has_sum && tensor.spec.external) ||
                     choose_precision(tensor.spec, options_).element_bytes[kGradient] > 0;
  if (has_sum || keeps) {
    plan_sum(tensor, arrival.gradient, 1);
  } else {
    plan_passage(tensor, arrival.gradient, Place::nowhere);
  }
  PassPlan& pass = tensor.pass;
  if (pass.work == Work::accumulate) {
    pass.first_work = Work::accumulate;
    pass.adds = !keeps && !must_measure_first;
    if (pass.adds) tensor.sum.place = Place::nowhere;
    if (pass.adds && runs_clip) {
      pass.norm = arrival.norm;
      pass.sum_norm = std::abs(pass.kept) * std::sqrt(tensor.own_squares());
    }
  } else if (arrival.norm != nullptr) {
    pass.norm = arrival.norm;
    pass.measure = false;
    if (tensor.spec.external) {  // only its norm need leave the device
      pass.gradient = nullptr;
      pass.staged = false;
    }
  } else if (must_measure_first && pass.staged) {
    measure_here(tensor);
  } else if (must_measure_first) {
    pass.first_work = Work::measure;
  }
  launch_in_backward(tensor, arrival.stream);
}

void Engine::plan_passage(Tensor& tensor, const std::byte* gradient, Place place) {
  tensor.sum = {.present = true, .micro_batches = 1, .place = place};
  tensor.pass = {.work = Work::measure,
                 .gradient = gradient,
                 .staged = tensor.precision.streamed,
                 .passes_through = true,
                 .measure = true};
}

// For a streamed gradient in host memory, which may be larger than all the slots together.
void Engine::measure_here(Tensor& tensor) {
  for (const Piece& piece : tensor.pieces) work_on(target(), piece, Work::measure, nullptr);
  tensor.pass.measure = false;
}

void Engine::launch_in_backward(Tensor& tensor, void* stream) {
  tensor.stepped_with = groups_.at(tensor.spec.group);
  add_update(tensor, 1);
  const auto elements = static_cast<double>(tensor.spec.element_count);
  tensor.pass.share = tensor.norm_share > 0
                          ? tensor.norm_share
                          : elements / static_cast<double>(tensors_.element_count());
  pipeline_.launch_scheduled(tensor, stream);
}

bool Engine::is_first_step() {
  const auto tensors = tensors_.by_index();
  if (std::ranges::any_of(tensors, [](const Tensor* x) { return x->norm_share > 0; })) return false;
  if (std::isinf(running_limit_)) return true;  // a caller who resumes may give it after backward
  progress().wait_all();                        // the workers may still be counting steps
  return std::ranges::all_of(tensors, [](const Tensor* x) { return x->steps == 0; });
}

// There is nothing to estimate the first step's norm from, so its gradients wait for step().
void Engine::hold(Tensor& tensor, const Arrival& arrival) {
  const bool stashes = !tensor.has_array(kGradient) && can_stash(tensor);
  if (!stashes)
    keep_sums_for(
        tensor,
        "Start from moments that can hold the first step: zeros, and not int8 for fp32 weights");
  open_step(true);
  tensor.stepped_with = groups_.at(tensor.spec.group);
  if (!stashes) return sum_on_arrival(tensor, arrival);
  plan_passage(tensor, arrival.gradient, Place::moments);
  tensor.pass.work = Work::stash;
  pipeline_.launch(tensor, arrival.stream);
}

void Engine::open_step(bool is_held) {
  if (open_step_) return;
  open_step_ = {.is_held = is_held, .limit = running_limit_};
  progress().begin_step();
  const bool runs_clip = options_.clipping == Clipping::running;
  pipeline_.scheduler().begin_step(runs_clip ? std::optional(RunningClip(running_limit_))
                                             : std::nullopt);
}

// Whether a backward has begun a step, and has left some tensors for step() to update.
bool Engine::has_updates_to_start() const {
  const auto is_left = [](const Tensor* x) { return x->sum.present && !x->stepped_with; };
  return open_step_ && (open_step_->is_held || std::ranges::any_of(tensors_.by_index(), is_left));
}

// What this request needs that cannot be had once gradients have been stepped, or null.
const char* Engine::looks_ahead(const StepOptions& request) const {
  const bool runs_clip = options_.clipping == Clipping::running;
  const bool is_held = !open_step_ || open_step_->is_held;
  if (!runs_clip && request.clips()) return "clip exactly (it can with clipping=\"running\")";
  if (!is_held && request.max_grad_norm < open_step_->limit)
    return "lower the limit of running clipping after backward";
  if (request.skip_nonfinite.value_or(false)) return "skip a step";
  return request.gradient_scale != 1 ? "scale gradients" : nullptr;
}

void Engine::finish_step_in_backward(const StepOptions& request) {
  const bool has_only_sums = !open_step_ && !selected_.empty();
  const char* refusal = has_only_sums ? nullptr : looks_ahead(request);
  const Tensor* outdated = nullptr;
  for (const Tensor* tensor : selected_) {
    const ParamGroup& group = groups_.at(tensor->spec.group);
    if (tensor->stepped_with.value_or(group) != group) outdated = tensor;
  }

  if (open_step_ && !open_step_->is_held) {
    step_the_rest(request);
  } else if (refusal == nullptr) {
    step_from_whole_sums(request);
  } else {
    discard_stashes();
  }
  for (Tensor* tensor : selected_) {
    tensor->stepped_with.reset();
    tensor->sum = {};
  }
  open_step_.reset();

  // What was stepped stays stepped. The wait lets the caller free its memory after a refusal.
  if (refusal != nullptr || outdated != nullptr) progress().wait_all();
  if (refusal != nullptr) refuse_in_backward(refusal);
  if (outdated != nullptr) {
    fail(Fault::invalid_state, "the hyperparameters of ", outdated->spec.name,
         " changed between backward and step(), but step_in_backward had already used the old "
         "ones. Set them before backward");
  }
}

// Steps the sums that the last backward added nothing to, and takes stock.
void Engine::step_the_rest(const StepOptions& request) {
  for (Tensor* tensor : selected_) {
    if (tensor->stepped_with) continue;
    progress().wait_finished(*tensor);  // the workers may still be adding to its sum
    tensor->pass = {};
    launch_in_backward(*tensor, pipeline_.caller_stream(tensor->spec.device));
  }
  const bool runs_clip = options_.clipping == Clipping::running;
  grad_norm_ = runs_clip || request.measure_norm ? std::optional(measure()) : std::nullopt;
  if (pipeline_.scheduler().has_halted()) return count_skip(true);
  skips_in_a_row_ = 0;
  if (runs_clip) learn_norm_shares();
}

// Nothing has been stepped yet, so the step is offload_gradients', with exact clipping.
void Engine::step_from_whole_sums(StepOptions request) {
  if (selected_.empty() && !request.measure_norm) {
    skips_in_a_row_ = 0;
    return grad_norm_.reset();
  }
  const bool runs_clip = options_.clipping == Clipping::running;
  if (runs_clip) {
    request.max_grad_norm = std::min(request.max_grad_norm, running_limit_);
    request.skip_nonfinite = true;
  }
  progress().wait_all();  // the workers may still be adding to the sums
  progress().begin_step();
  update_or_skip(request);
  if (skips_in_a_row_ > 0) return discard_stashes();
  if (runs_clip) learn_norm_shares();
}

void Engine::discard_stashes() {
  progress().wait_all();  // the workers may still be writing them
  for (Tensor* tensor : selected_) {
    if (tensor->sum.place != Place::moments) continue;
    tensor->pass = kClearMoments;
    pipeline_.launch(*tensor, nullptr);
  }
}

// The same when no step can follow, on this thread. Every tensor must be at rest.
void Engine::abandon_stashes() noexcept {
  for (Tensor* tensor : tensors_.by_index()) {
    const bool is_still_stashed = tensor->pass.stashed ? tensor->unworked == tensor->pieces.size()
                                                       : tensor->sum.place == Place::moments;
    if (!is_still_stashed) continue;
    tensor->sum.place = Place::nowhere;
    tensor->pass = kClearMoments;
    for (const Piece& piece : tensor->pieces) work_on(target(), piece, Work::clear, nullptr);
  }
}

void Engine::learn_norm_shares() {
  total_squares();  // which a step that was given its norm has not done
  norm_parts_.clear();
  for (const Tensor* tensor : tensors_.by_index())
    norm_parts_.push_back({tensor->scaled_squares(), tensor->norm_share});
  learn_shares(norm_parts_);
  auto part = norm_parts_.begin();
  for (Tensor* tensor : tensors_.by_index()) tensor->norm_share = (part++)->share;
}

void Engine::require_running_clipping(const char* call) const {
  if (options_.clipping != Clipping::running)
    fail(Fault::invalid_state, call, " needs config.clipping = OFFSTEP_CLIPPING_RUNNING");
}

void Engine::set_running_limit(double limit) {
  require_running_clipping("a running limit");
  if (!(limit > 0)) fail(Fault::invalid_argument, "max_grad_norm must be positive, not ", limit);
  running_limit_ = limit;
}

void Engine::read_norm_shares(std::span<double> shares) const {
  for (std::int64_t index = 0; index < std::ssize(shares); ++index) {
    const Tensor* tensor = tensors_.find(index);
    shares[index] = tensor != nullptr ? tensor->norm_share : 0;
  }
}

void Engine::set_norm_shares(std::span<const double> shares) {
  require_running_clipping("a clipping history");
  for (const double share : shares) {
    if (!(share >= 0 && share <= 1))
      fail(Fault::invalid_argument, "a tensor's share of the norm must be from 0 to 1, not ",
           share);
  }
  for (Tensor* tensor : tensors_.by_index())
    tensor->norm_share = tensor->spec.index < std::ssize(shares) ? shares[tensor->spec.index] : 0;
}

}  // namespace offstep
