// The step: choose the tensors, take the norm if anything depends on it, then update or skip.
#include <algorithm>
#include <bit>
#include <cmath>

#include "lib/base/error.h"
#include "lib/base/numbers.h"
#include "lib/engine/engine.h"
#include "lib/plan/hyperparameters.h"

namespace offstep {

void Engine::require_gradient(const Tensor& tensor, const std::byte* gradient) {
  tensors_.require_disjoint_weights();
  tensors_.require_valid_gradient(tensor, gradient);
  pipeline_.require_on_device(tensor.spec, gradient, tensor.spec.caller_bytes(), "gradient");
}

void Engine::require_streams() {
  try {
    pipeline_.require_streams();
  } catch (const Error& error) {
    // The state then holds part of a step, and must not pass for whole.
    if (error.fault() == Fault::device && has_updates_to_start()) progress().latch(error);
    throw;
  }
}

void Engine::prepare(ranks::Call /*call*/, StepOptions& request) {
  validate(request);
  if (options_.mode().steps_on_arrival) {
    progress().check();
  } else {
    progress().wait_all();  // earlier passes may still be using their plans, and the sums
  }
  tensors_.require_disjoint_weights();
  require_streams();
  // Other modes are given none, and the scheduler may be reading that.
  if (!options_.mode().arrives_in_backward) {
    for (Tensor* tensor : tensors_.by_index()) tensor->given = {};
  }
  for (std::int64_t index = 0; index < std::ssize(request.gradients); ++index) {
    const auto* gradient = static_cast<const std::byte*>(request.gradients[index]);
    if (gradient == nullptr) continue;
    if (options_.mode().arrives_in_backward) {
      fail(Fault::invalid_argument,
           "with offload_gradients or step_in_backward, pass gradients to offstep_gradient_ready");
    }
    Tensor& tensor = tensors_.at(index);
    require_gradient(tensor, gradient);
    tensor.given = {.present = true, .gradient = gradient};
  }
  select_tensors();
}

void Engine::select_tensors() {
  selected_.clear();
  for (Tensor* tensor : tensors_.in_step_order()) {
    if (tensor->has_gradient()) selected_.push_back(tensor);
  }
}

void Engine::total_squares() {
  for (Tensor* tensor : tensors_.by_index()) tensor->squares = tensor->own_squares();
}

template <class Wanted>
void Engine::launch_measuring(Wanted is_wanted) {
  launched_.clear();
  for (Tensor* tensor : selected_) {
    if (!is_wanted(*tensor)) continue;
    const bool must_copy = !tensor->precision.streamed && tensor->has_array(kGradient);
    tensor->pass = {.work = must_copy ? Work::accumulate : Work::measure,
                    .gradient = tensor->given.gradient,
                    .measure = true};
    launched_.push_back(tensor);
  }
  launch(launched_, false);
}

// Returns the global norm. Gradients that came in backward were measured as they arrived. The
// others take a pass, which leaves them on the host.
double Engine::measure() {
  if (!options_.mode().arrives_in_backward) {
    // The caller has given the norms of those that have nowhere to land.
    launch_measuring([](const Tensor& tensor) {
      return !tensor.precision.streamed || tensor.has_array(kGradient);
    });
  }
  if (!options_.mode().steps_on_arrival) progress().wait_all();  // which wakes this thread once
  // The workers may still be measuring.
  for (const Tensor* tensor : selected_) progress().wait_measured(*tensor);
  total_squares();
  double squares = 0;
  for (const Tensor* tensor : tensors_.by_index()) squares += tensor->scaled_squares();
  return std::sqrt(squares);
}

double Engine::gradient_norm(Gradients gradients) {
  StepOptions request{.gradients = gradients};
  prepare(ranks::Call::norm, request);
  return measure();
}

void Engine::add_update(Tensor& tensor, double scale) {
  PassPlan& pass = tensor.pass;
  pass.work = Work::update;
  if (tensor.spec.external) return make_due(tensor, scale * tensor.gradient_scale());
  pass.fetch_weights = std::exchange(tensor.weights_stale, false);
  pass.cleared[kGradient] = tensor.sum.present && tensor.sum.micro_batches == 0;
  pass.stashed = tensor.sum.place == HostSum::Place::moments;
  pass.group = tensor.stepped_with.value_or(groups_.at(tensor.spec.group));
  pass.scalars = step_scalars(pass.group, tensor.steps + 1, scale * tensor.gradient_scale());
  pass.noise_key = simd::noise_key(pass.group.seed, tensor.spec.index, tensor.steps, 0);
}

void Engine::step(StepOptions request) {
  const double start_seconds = now_seconds();
  prepare(ranks::Call::step, request);
  run_step(request, start_seconds);
}

void Engine::run_step(const StepOptions& request, double start_seconds) {
  (this->*strategy_.step)(request);
  if (request.overlap) {
    // The caller may free or zero its gradients as soon as this returns.
    for (const Tensor* tensor : selected_) progress().wait_read(*tensor);
  } else {
    progress().wait_all();  // the caller may use any weight as soon as this returns
  }
  progress().end_step_call(start_seconds);
  if (const std::string warning = progress().flush_trace(); !warning.empty())
    options_.warn(warning);
  if (skips_in_a_row_ > 0) report_skip();
}

void Engine::count_skip(bool is_partial) {
  ++skipped_steps_;
  ++skips_in_a_row_;
  last_skip_was_partial_ = is_partial;
  const auto tensors = tensors_.by_index();
  const auto bad = std::ranges::find_if(
      tensors, [&](const Tensor* tensor) { return !std::isfinite(tensor->scaled_squares()); });
  culprit_ = bad != tensors.end() ? *bad : nullptr;
}

// Warns on skips 1, 2, 4, 8 and so on.
void Engine::report_skip() {
  const bool gives_up = skips_in_a_row_ >= kMaxSkipsInARow;
  if (!gives_up && !std::has_single_bit(static_cast<std::uint64_t>(skipped_steps_))) return;
  const std::string cause = culprit_ != nullptr
                                ? text("the gradient of ", culprit_->spec.name, " is not finite")
                                : "the gradient norm is not finite";
  if (gives_up) {
    fail(Fault::nonfinite, skips_in_a_row_, " steps in a row were skipped; in the last, ", cause,
         ". Lower the learning rate, or check the data and the loss");
  }
  options_.warn(text("skipped ", last_skip_was_partial_ ? "the rest of " : "", "a step because ",
                     cause, " (", skipped_steps_, " skipped so far)"));
}

void Engine::step_selected(const StepOptions& request) {
  progress().begin_step();
  update_or_skip(request);
  for (Tensor* tensor : selected_) {
    if (!request.keep_gradients) tensor->sum = {};
    tensor->sum.stepped = true;
  }
}

void Engine::update_or_skip(const StepOptions& request) {
  const bool needs_norm = request.clips() || request.skips_nonfinite() || request.measure_norm;
  // A caller's norm that is not finite is believed, but the pass still runs, to name the tensor.
  const bool trusted = request.known_norm && std::isfinite(*request.known_norm);
  const bool measured = needs_norm && !trusted;
  std::optional<double> norm = request.known_norm;
  for (Tensor* tensor : selected_) tensor->due.reset();  // which a caller may have failed to take
  if (measured) {
    progress().set_measuring(true);
    const double found = measure();
    norm = norm.value_or(found);
    progress().set_measuring(false);
  }
  if (norm) *norm *= std::abs(request.gradient_scale);
  grad_norm_ = norm;

  if (request.skips_nonfinite() && !std::isfinite(*norm)) return count_skip(false);
  skips_in_a_row_ = 0;
  const double clip = request.clips() ? clip_scale(*norm, request.max_grad_norm) : 1;
  const auto must_land = [&](const Tensor& x) { return x.spec.external && lands_gradient_of(x); };
  if (!measured && !external_groups_.empty()) launch_measuring(must_land);
  launched_.clear();
  for (Tensor* tensor : selected_) {
    if (!tensor->spec.external) launched_.push_back(tensor);
    const bool on_host = measured && tensor->precision.streamed;
    tensor->pass = {.gradient = on_host ? nullptr : tensor->given.gradient};
    add_update(*tensor, request.gradient_scale * clip);
  }
  launch(launched_, measured);
}

}  // namespace offstep
