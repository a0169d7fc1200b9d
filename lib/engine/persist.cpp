// Hands the engine's state to checkpoints.
#include <algorithm>

#include "lib/engine/engine.h"

namespace offstep {
namespace {

checkpoint::HeldTensor held_from(const Tensor& tensor) {
  const TensorSpec& spec = tensor.spec;
  return {.record = {.index = spec.index,
                     .name = spec.name,
                     .shape = spec.shape,
                     .format = spec.format,
                     .moments = tensor.precision.moments,
                     .group = spec.group,
                     .amsgrad = spec.amsgrad,
                     .has_master = tensor.precision.element_bytes[kMaster] > 0,
                     .element_count = spec.total_elements,
                     .steps = tensor.steps,
                     .norm_share = tensor.norm_share,
                     .has_ema = tensor.has_array(kEma),
                     .external = spec.external},
          .part = {spec.first_element, spec.element_count},
          .arrays = tensor.arrays};
}

// These threads mostly wait for the disk, and each has a chunk in memory.
int disk_threads(const host::Pool& pool) {
  return std::clamp(pool.thread_count(), 2, 16);
}

void require_path(const std::string& folder) {
  if (folder.empty()) fail(Fault::invalid_argument, "the checkpoint's path is empty");
}

}  // namespace

void Engine::save(const std::string& folder, const std::string& notes, bool allows_pending_sums,
                  std::span<const checkpoint::HeldTensor> arrays) {
  end_backward();
  checkpoint::State state{.tensors = {}, .groups = groups_};
  rank_group_.sync_call(ranks::Call::save, [&](ranks::Payload&) {
    require_path(folder);
    settle_state();
    // After a device error no step can follow, so pending sums are lost either way.
    const bool may_leave_sums = (allows_pending_sums || progress().failed()) && !open_step_;
    for (const Tensor* tensor : tensors_.by_index()) {
      if (tensor->sum.micro_batches > 0 && !tensor->sum.stepped && !may_leave_sums) {
        fail(Fault::invalid_state, "cannot save while the host holds a gradient of ",
             tensor->spec.name,
             " that has not been stepped, because a checkpoint has no "
             "gradients. Save after the step, or drop them first");
      }
      state.tensors.push_back(held_from(*tensor));
    }
  });
  state.tensors.insert(state.tensors.end(), arrays.begin(), arrays.end());
  checkpoint::save(folder, state, notes, rank_group_, disk_threads(pool()));
}

void Engine::load(const std::string& folder, bool allows_new_tensors,
                  std::span<const checkpoint::HeldTensor> arrays) {
  end_backward();
  checkpoint::State state{.tensors = {}, .groups = groups_};
  rank_group_.sync_call(ranks::Call::load, [&](ranks::Payload&) {
    require_path(folder);
    progress().wait_all();  // the workers may still be writing the state
    if (open_step_) {
      fail(Fault::invalid_state, "cannot load between a backward that steps and its offstep_step");
    }
    for (const Tensor* tensor : tensors_.by_index()) state.tensors.push_back(held_from(*tensor));
  });
  state.tensors.insert(state.tensors.end(), arrays.begin(), arrays.end());
  try {
    checkpoint::load(folder, state, allows_new_tensors, rank_group_, disk_threads(pool()));
  } catch (const checkpoint::StateLost& error) {
    progress().lose_state(error);
    progress().check();
  }
  state.tensors.resize(tensors_.by_index().size());
  for (const checkpoint::HeldTensor& held : state.tensors) {
    Tensor& tensor = tensors_.at(held.record.index);
    tensor.steps = held.record.steps;
    tensor.norm_share = options_.clipping == Clipping::running ? held.record.norm_share : 0;
  }
  groups_ = std::move(state.groups);
  if (state.has_dropped_ema)
    options_.warn("the checkpoint's average of the weights is dropped, since ema_decay is not set");
}

}  // namespace offstep
