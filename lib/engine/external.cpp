// External tensors, which the caller steps. lib/capi/private.h documents the calls.
#include <algorithm>
#include <utility>

#include "lib/engine/engine.h"

namespace offstep {

void Engine::set_external(int group, bool is_external) {
  if (is_external) {
    external_groups_.insert(group);
  } else {
    external_groups_.erase(group);
  }
}

void Engine::set_norm(int index, double norm) {
  Tensor& tensor = tensors_.at(index);
  progress().wait_finished(tensor);
  std::ranges::fill(tensor.block_squares, 0);
  if (!tensor.block_squares.empty()) tensor.block_squares.front() = norm * norm;
}

void Engine::make_due(Tensor& tensor, double scale) {
  const HostSum& sum = tensor.sum;
  const bool is_summed = sum.present && sum.place == HostSum::Place::array;
  tensor.due = DueUpdate{.scale = scale};
  if (!is_summed && !lands_gradient_of(tensor)) return;
  tensor.due->sum_format = tensor.precision.gradient;
  if (tensor.has_values()) tensor.due->sum = tensor.arrays[kGradient];
}

std::optional<DueUpdate> Engine::take_update(int index) {
  Tensor& tensor = tensors_.at(index);
  progress().wait_finished(tensor);  // the scheduler may yet set its scale, or halt it
  return std::exchange(tensor.due, std::nullopt);
}

std::int64_t Engine::pinned_run(int index, const std::byte* at) {
  CopyEngine* copy_engine = tensors_.at(index).queue->copy_engine.get();
  return copy_engine != nullptr ? copy_engine->device().bytes_pinned_at(at) : 0;
}

}  // namespace offstep
