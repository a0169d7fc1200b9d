// Gradients that are handed over during backward: summed on the host, or stepped at once.
#include <algorithm>
#include <cmath>

#include "lib/base/error.h"
#include "lib/engine/engine.h"

namespace offstep {
namespace {

template <class... Parts>
[[noreturn]] void refuse_in_backward(const Parts&... what) {
  fail(Fault::invalid_state, "step_in_backward cannot ", what...,
       ", because each tensor is stepped as its gradient arrives. Use offload_gradients for that. "
       "If a backward failed half-way, call step() to end its step");
}

}  // namespace

Tensor& Engine::summed(int index) {
  if (options_.gradients == GradientMode::at_step) {
    fail(Fault::invalid_state, "the host keeps gradients only with offload_gradients");
  }
  progress().check();
  return tensors_.at(index);
}

void Engine::gradient_ready(int index, const std::byte* gradient, void* stream) {
  Tensor& tensor = summed(index);
  if (tensor.stepped_with)
    refuse_in_backward("take a second gradient for ", tensor.spec.name, " before step()");
  try {
    require_gradient(tensor, gradient);
    if (Link* link = tensor.lane->link()) link->require_stream(stream);
  } catch (const Error& error) {
    // Other tensors have taken this step, so the device has failed in the middle of it.
    if (stepping_in_backward_ && error.fault() == Fault::device) progress().latch(error);
    throw;
  }
  // The last micro-batch, or the last step, may still be using the sum.
  progress().wait_finished(tensor);
  const Group& group = groups_.at(tensor.spec.group);

  if (options_.gradients == GradientMode::step_in_backward) {
    if (!std::exchange(stepping_in_backward_, true)) progress().begin_step();
    tensor.sum = {.present = true, .micro_batches = 1};
    tensor.stepped_with = group;
    order_update(tensor, gradient, 1);
    tensor.orders.measure = true;
  } else {
    const Sum old = tensor.sum;
    const bool first = old.micro_batches == 0;
    const bool lands_in_sum =
        first && tensor.precision.streamed && tensor.precision.gradient == tensor.spec.format;
    tensor.sum = {.present = true, .micro_batches = old.micro_batches + 1};
    tensor.orders = {
        .work = lands_in_sum ? Work::measure : Work::accumulate,
        .gradient = gradient,
        .measure = true,
        .kept = first ? 0 : static_cast<float>(old.scale),
        .noise_key = simd::noise_key(group.seed, index, tensor.steps, tensor.sum.micro_batches),
    };
  }
  pipeline_.launch(tensor, stream);
}

void Engine::finish_step_in_backward(const StepRequest& request) {
  progress().check();
  select(request.gradients);
  grad_norm_ = request.measure_norm ? std::optional(measure()) : std::nullopt;

  const Tensor* outdated = nullptr;
  for (Tensor* tensor : selected_) {
    if (tensor->stepped_with != groups_.at(tensor->spec.group)) outdated = tensor;
    tensor->stepped_with.reset();
    tensor->sum = {};
  }
  stepping_in_backward_ = false;
  // What was stepped stays stepped, so the step has ended before any of these is refused.
  const bool looks_ahead =
      request.clips() || request.skips_nonfinite() || request.gradient_scale != 1;
  if (looks_ahead || outdated != nullptr) progress().wait_all();
  if (request.clips()) refuse_in_backward("clip");
  if (request.skips_nonfinite()) refuse_in_backward("skip a step");
  if (request.gradient_scale != 1) refuse_in_backward("scale gradients");
  if (outdated != nullptr) {
    fail(Fault::invalid_state, "the hyperparameters of ", outdated->spec.name,
         " changed between backward and step(), but step_in_backward had already used the old "
         "ones. Set them before backward");
  }
}

void Engine::scale_sum(int index, double scale) {
  Tensor& tensor = summed(index);
  if (scale == 1) return;
  if (options_.gradients == GradientMode::step_in_backward) {
    refuse_in_backward("scale or clip the gradient of ", tensor.spec.name);
  }
  if (tensor.sum.present) tensor.sum.scale *= scale;
}

void Engine::reset_sum(int index, bool present) {
  Tensor& tensor = summed(index);
  if (tensor.stepped_with) refuse_in_backward("discard the gradient of ", tensor.spec.name);
  if (present && options_.gradients == GradientMode::step_in_backward)
    refuse_in_backward("keep a gradient of zeros for ", tensor.spec.name);
  tensor.sum = {.present = present};
}

double Engine::sum_norm(int index) {
  const Tensor& tensor = summed(index);
  progress().wait_finished(tensor);
  return std::sqrt(squares_of(tensor));
}

void Engine::read_sum(int index, float* values) {
  const Tensor& tensor = summed(index);
  if (options_.gradients == GradientMode::step_in_backward) {
    refuse_in_backward("read the gradient of ", tensor.spec.name, " back");
  }
  const std::span<float> out(values, tensor.spec.element_count);
  if (values == nullptr && !out.empty()) fail(Fault::invalid_argument, "values is null");
  progress().wait_finished(tensor);
  if (tensor.sum.micro_batches == 0) {
    std::ranges::fill(out, 0.0F);
    return;
  }
  simd::accumulate(pipeline_.target(),
                   {Format::fp32, tensor.precision.gradient, reinterpret_cast<std::byte*>(values),
                    tensor.arrays[kGradient], tensor.spec.element_count},
                   0, {});
  for (float& value : out) value *= static_cast<float>(tensor.sum.scale);
}

}  // namespace offstep
