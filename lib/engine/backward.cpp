// Gradients that are handed over during backward, and their sums on the host.
#include <algorithm>
#include <cmath>

#include "lib/base/error.h"
#include "lib/engine/engine.h"

namespace offstep {

Engine::GradientStrategy Engine::strategy_for(GradientMode mode) {
  switch (mode) {
    case GradientMode::at_step: break;
    case GradientMode::offloaded: return {&Engine::sum_on_arrival, &Engine::step_selected};
    case GradientMode::step_in_backward:
      return {&Engine::step_on_arrival, &Engine::finish_step_in_backward};
  }
  return {nullptr, &Engine::step_selected};
}

Tensor& Engine::tensor_in_backward(int index) {
  if (!options_.mode().arrives_in_backward) {
    fail(Fault::invalid_state, "the host keeps gradients only with offload_gradients");
  }
  progress().check();
  return tensors_.at(index);
}

Tensor& Engine::tensor_with_whole_sum(int index) {
  Tensor& tensor = tensor_in_backward(index);
  if (tensor.sum.arriving) {
    fail(
        Fault::invalid_state, "the gradient of ", tensor.spec.name,
        " is being reduced over the ranks. Use it after backward has ended (offstep_end_backward)");
  }
  return tensor;
}

void Engine::require_handed_over(const Tensor& tensor, const Arrival& arrival) {
  try {
    require_gradient(tensor, arrival.gradient);
    if (arrival.norm != nullptr) {
      pipeline_.require_on_device(tensor.spec, reinterpret_cast<const std::byte*>(arrival.norm),
                                  sizeof(float), "norm");
    }
    if (const auto& copy_engine = tensor.queue->copy_engine)
      copy_engine->require_stream(arrival.stream);
  } catch (const Error& error) {
    // Other tensors have taken this step, so the device has failed in the middle of it.
    if (open_step_ && error.fault() == Fault::device) progress().latch(error);
    throw;
  }
}

void Engine::plan_sum(Tensor& tensor, const std::byte* gradient, double divisor) {
  const HostSum old = tensor.sum;
  const bool first = old.micro_batches == 0;
  const bool downloads_into_sum =
      first && tensor.precision.streamed && tensor.precision.gradient == tensor.spec.format;
  tensor.sum = {.present = true, .micro_batches = old.micro_batches + 1, .scale = 1.0 / divisor};
  tensor.pass = {
      .work = downloads_into_sum ? Work::measure : Work::accumulate,
      .gradient = gradient,
      .staged = tensor.precision.streamed && !downloads_into_sum,
      .measure = true,
      .kept = first ? 0 : static_cast<float>(old.scale * divisor),
      .sum_noise_key = simd::noise_key(groups_.at(tensor.spec.group).seed, tensor.spec.index,
                                       tensor.steps, tensor.sum.micro_batches),
  };
}

void Engine::sum_on_arrival(Tensor& tensor, const Arrival& arrival) {
  plan_sum(tensor, arrival.gradient, 1);
  pipeline_.launch(tensor, arrival.stream);
}

void Engine::gradient_ready(int index, const Arrival& arrival) {
  Tensor& tensor = tensor_in_backward(index);
  if (tensor.stepped_with) {
    refuse_in_backward(text("take a second gradient for ", tensor.spec.name, " before step()"),
                       ", or run every backward but the last inside optimizer.accumulating() "
                       "(in C, offstep_set_accumulating)");
  }
  require_handed_over(tensor, arrival);
  // The last micro-batch, or the last step, may still be using the sum.
  progress().wait_finished(tensor);
  (this->*strategy_.take)(tensor, arrival);
}

void Engine::scale_sum(int index, double scale) {
  Tensor& tensor = tensor_with_whole_sum(index);
  if (scale == 1) return;
  if (tensor.stepped_with || !(options_.mode().sums_on_host || tensor.sum.present)) {
    refuse_in_backward(text("scale or clip the gradient of ", tensor.spec.name),
                       options_.clipping == Clipping::running
                           ? ", or remove that call, and give the limit as max_grad_norm"
                           : ", or clip with clipping=\"running\" and max_grad_norm");
  }
  if (tensor.sum.present) tensor.sum.scale *= scale;
}

void Engine::reset_sum(int index, bool to_zeros) {
  Tensor& tensor = tensor_with_whole_sum(index);
  if (tensor.stepped_with) refuse_in_backward(text("discard the gradient of ", tensor.spec.name));
  if (to_zeros && !(options_.mode().sums_on_host || tensor.sum.present))
    refuse_in_backward(text("keep a gradient of zeros for ", tensor.spec.name));
  tensor.sum = {.present = to_zeros};
}

double Engine::sum_norm(int index) {
  Tensor& tensor = tensor_with_whole_sum(index);
  progress().wait_measured(tensor);  // the workers may still be measuring the sum

  // The ranks added up their slices when backward ended.
  if (!tensor.spec.sliced) tensor.squares = tensor.own_squares();
  return std::sqrt(tensor.scaled_squares());
}

void Engine::read_sum(int index, float* values) {
  const Tensor& tensor = tensor_in_backward(index);
  if (!tensor.has_array(kGradient) || tensor.sum.place != HostSum::Place::array)
    refuse_in_backward(text("read the gradient of ", tensor.spec.name, " back"));
  if (tensor.spec.sliced) {
    fail(Fault::invalid_state, "each rank holds only a slice of the gradient of ", tensor.spec.name,
         ", so it cannot be read back");
  }
  const std::span<float> out(values, tensor.spec.element_count);
  if (values == nullptr && !out.empty()) fail(Fault::invalid_argument, "values is null");
  progress().wait_finished(tensor);  // the pipeline may still be writing the sum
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
