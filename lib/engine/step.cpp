// The step: choose the tensors, take the norm if anything depends on it, then update or skip.
#include <algorithm>
#include <bit>
#include <cmath>

#include "lib/base/error.h"
#include "lib/base/numbers.h"
#include "lib/engine/engine.h"
#include "lib/engine/hyperparameters.h"

namespace offstep {
namespace {

const std::byte* gradient_in(Gradients gradients, const Tensor& tensor) {
  const int index = tensor.spec.index;
  return index < std::ssize(gradients) ? static_cast<const std::byte*>(gradients[index]) : nullptr;
}

}  // namespace

void Engine::require_gradient(const Tensor& tensor, const std::byte* gradient) {
  tensors_.require_disjoint_weights();
  tensors_.require_valid_gradient(tensor, gradient);
  pipeline_.require_on_device(tensor.spec, gradient, "gradient");
}

void Engine::select(Gradients gradients) {
  tensors_.require_disjoint_weights();
  pipeline_.require_streams();
  for (std::int64_t index = 0; index < std::ssize(gradients); ++index) {
    if (gradients[index] == nullptr) continue;
    if (options_.gradients != GradientMode::at_step) {
      fail(Fault::invalid_argument,
           "with offload_gradients or step_in_backward, pass gradients to offstep_gradient_ready");
    }
    require_gradient(tensors_.at(index), static_cast<const std::byte*>(gradients[index]));
  }
  gradients_ = gradients;
  selected_.clear();
  for (Tensor* tensor : tensors_.in_step_order()) {
    if (tensor->sum.present || gradient_in(gradients, *tensor) != nullptr)
      selected_.push_back(tensor);
  }
}

// Zero for a tensor with no gradient. Needs the tensor at rest, and measured.
double Engine::squares_of(const Tensor& tensor) const {
  if (options_.gradients == GradientMode::at_step) {
    return gradient_in(gradients_, tensor) != nullptr ? tensor.sum_of_squares() : 0;
  }
  const Sum& sum = tensor.sum;
  return sum.micro_batches > 0 ? sum.scale * sum.scale * tensor.sum_of_squares() : 0;
}

// Sums were measured as they landed. Other gradients take a pass, which leaves them on the host.
double Engine::measure() {
  if (options_.gradients == GradientMode::at_step) {
    for (Tensor* tensor : selected_) {
      tensor->orders = {
          .work = Work::measure, .gradient = gradient_in(gradients_, *tensor), .measure = true};
    }
    pipeline_.launch(selected_);
  }
  progress().wait_all();
  double squares = 0;
  for (const Tensor* tensor : tensors_.by_index()) squares += squares_of(*tensor);
  return std::sqrt(squares);
}

double Engine::gradient_norm(Gradients gradients) {
  progress().wait_all();
  select(gradients);
  return measure();
}

void Engine::order_update(Tensor& tensor, const std::byte* gradient, double scale) {
  const Group& group = groups_.at(tensor.spec.group);
  tensor.orders = {
      .work = Work::update,
      .gradient = gradient,
      .fetch_weights = std::exchange(tensor.weights_stale, false),
      .zero_gradient = tensor.sum.present && tensor.sum.micro_batches == 0,
      .scalars = step_scalars(group, tensor.steps + 1, scale * tensor.sum.scale),
      .noise_key = simd::noise_key(group.seed, tensor.spec.index, tensor.steps, 0),
  };
}

void Engine::step(const StepRequest& request) {
  const double start = now_seconds();
  validate(request);
  if (options_.gradients == GradientMode::step_in_backward) {
    finish_step_in_backward(request);
  } else {
    progress().wait_all();
    select(request.gradients);
    progress().begin_step();
    step_selected(request);
    if (!request.keep_sums) {
      for (Tensor* tensor : selected_) tensor->sum = {};
    }
  }

  if (request.overlap) {
    // The caller may free or zero its gradients as soon as this returns.
    for (const Tensor* tensor : selected_) progress().wait_read(*tensor);
  } else {
    progress().wait_all();
  }
  progress().end_step_call(start);
  if (skips_in_a_row_ > 0) report_skip();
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
  options_.warn(text("skipped a step because ", cause, " (", skipped_steps_, " skipped so far)"));
}

void Engine::step_selected(const StepRequest& request) {
  const bool needs_norm = request.clips() || request.skips_nonfinite() || request.measure_norm;
  // A caller's norm that is not finite is believed, but the pass still runs, to name the tensor.
  const bool trusted = request.known_norm && std::isfinite(*request.known_norm);
  const bool measured = needs_norm && !trusted;
  std::optional<double> norm = request.known_norm;
  if (measured) {
    progress().set_measuring(true);
    const double found = measure();
    norm = norm.value_or(found);
    progress().set_measuring(false);
  }
  if (norm) *norm *= std::abs(request.gradient_scale);
  grad_norm_ = norm;

  if (request.skips_nonfinite() && !std::isfinite(*norm)) {
    ++skipped_steps_;
    ++skips_in_a_row_;
    const auto tensors = tensors_.by_index();
    const auto bad = std::ranges::find_if(
        tensors, [&](const Tensor* tensor) { return !std::isfinite(squares_of(*tensor)); });
    culprit_ = bad != tensors.end() ? *bad : nullptr;
    return;
  }
  skips_in_a_row_ = 0;
  const double clip = request.clips() ? clip_scale(*norm, request.max_grad_norm) : 1;
  for (Tensor* tensor : selected_) {
    const bool on_host = measured && tensor->precision.streamed;
    order_update(*tensor, on_host ? nullptr : gradient_in(gradients_, *tensor),
                 request.gradient_scale * clip);
  }
  pipeline_.launch(selected_);
}

}  // namespace offstep
