// The C entry points. Each turns exceptions into a status and a message.
#include "offstep/offstep.h"

#include <bit>

#include "gpu/backend.h"
#include "lib/capi/handle.h"
#include "lib/checkpoint/checkpoint.h"
#include "simd/int8.h"

using namespace offstep;
using capi::from_c;
using capi::to_c;
using capi::with_engine;
using simd::Moment;

// Keeps an engine's state mapped after the engine is destroyed.
struct offstep_lease {
  StateLease slabs;
};

static_assert(static_cast<int>(Fault::invalid_argument) == OFFSTEP_INVALID_ARGUMENT &&
              static_cast<int>(Fault::ranks) == OFFSTEP_RANK_ERROR);

const char* offstep_version() {
  return OFFSTEP_VERSION;
}

const char* offstep_last_error() {
  return last_error.data();
}

offstep_status offstep_make_nccl_id(offstep_nccl_id* id) {
  return guarded([&] {
    offstep_nccl_id& made = required(id, "id");
    made = std::bit_cast<offstep_nccl_id>(gpu::make_nccl_id());
  });
}

offstep_status offstep_create(const offstep_config* config, offstep_optimizer** created) {
  return guarded([&] {
    required(created, "created") = nullptr;
    *created = new offstep_optimizer{capi::open_engine(whole_config(config, "config"))};
  });
}

void offstep_destroy(offstep_optimizer* optimizer) {
  // A child has none of the threads that the destructor would wait for.
  if (optimizer != nullptr && optimizer->owner == getpid()) delete optimizer;
}

offstep_status offstep_set_group(offstep_optimizer* optimizer, int32_t index,
                                 const offstep_group* group) {
  return with_engine(
      optimizer, [&](Engine& engine) { engine.set_group(index, from_c(sized(group, "group"))); });
}

offstep_status offstep_get_group(offstep_optimizer* optimizer, int32_t index,
                                 offstep_group* group) {
  return with_engine(optimizer,
                     [&](Engine& engine) { sized(group, "group") = to_c(engine.group(index)); });
}

offstep_status offstep_add_tensors(offstep_optimizer* optimizer, const offstep_tensor* tensors,
                                   size_t count) {
  return with_engine(optimizer, [&](Engine& engine) {
    std::vector<TensorSpec> specs;
    for (const offstep_tensor& tensor : required(tensors, count, "tensors")) {
      specs.push_back(from_c(sized(&tensor, "tensor")));
      specs.back().external = engine.is_external(tensor.group);
    }
    engine.add_tensors(specs);
  });
}

offstep_status offstep_set_weights(offstep_optimizer* optimizer, int32_t index, void* weights) {
  return with_engine(optimizer, [&](Engine& engine) {
    engine.set_weights(index, static_cast<std::byte*>(weights));
  });
}

offstep_status offstep_set_stream(offstep_optimizer* optimizer, int32_t device, void* stream) {
  return with_engine(optimizer, [&](Engine& engine) { engine.set_stream(device, stream); });
}

offstep_status offstep_step(offstep_optimizer* optimizer, const offstep_step_options* options) {
  return with_engine(optimizer,
                     [&](Engine& engine) { engine.step(from_c(sized(options, "options"))); });
}

offstep_status offstep_gradient_norm(offstep_optimizer* optimizer, const void* const* gradients,
                                     size_t gradient_count, double* norm) {
  return with_engine(optimizer, [&](Engine& engine) {
    required(norm, "norm") = engine.gradient_norm(required(gradients, gradient_count, "gradients"));
  });
}

offstep_status offstep_set_order(offstep_optimizer* optimizer, const int32_t* indices,
                                 size_t count) {
  return with_engine(
      optimizer, [&](Engine& engine) { engine.set_order(required(indices, count, "indices")); });
}

offstep_status offstep_before_use(offstep_optimizer* optimizer, int32_t index) {
  return with_engine(optimizer, [&](Engine& engine) { engine.before_use(index); });
}

offstep_status offstep_wait(offstep_optimizer* optimizer) {
  return with_engine(optimizer, [&](Engine& engine) { engine.wait(); });
}

offstep_status offstep_agree(offstep_optimizer* optimizer, const char* text) {
  return with_engine(optimizer, [&](Engine& engine) { engine.agree(or_empty(text)); });
}

offstep_status offstep_join(offstep_optimizer* optimizer, int32_t divide_by_active_ranks,
                            int32_t* followed) {
  return with_engine(optimizer, [&](Engine& engine) {
    int32_t& result = required(followed, "followed");
    result = engine.join(divide_by_active_ranks != 0);
  });
}

offstep_status offstep_gradient_ready(offstep_optimizer* optimizer, int32_t index,
                                      const void* gradient, void* stream) {
  return with_engine(optimizer, [&](Engine& engine) {
    engine.gradient_ready(index, {static_cast<const std::byte*>(gradient), stream});
  });
}

offstep_status offstep_gradient_ready_with_norm(offstep_optimizer* optimizer, int32_t index,
                                                const void* gradient, const float* norm,
                                                void* stream) {
  return with_engine(optimizer, [&](Engine& engine) {
    engine.gradient_ready(
        index, {static_cast<const std::byte*>(gradient), stream, &required(norm, "norm")});
  });
}

offstep_status offstep_set_accumulating(offstep_optimizer* optimizer, int32_t accumulating) {
  return with_engine(optimizer,
                     [&](Engine& engine) { engine.set_accumulating(accumulating != 0); });
}

offstep_status offstep_set_running_limit(offstep_optimizer* optimizer, double max_grad_norm) {
  return with_engine(optimizer, [&](Engine& engine) { engine.set_running_limit(max_grad_norm); });
}

offstep_status offstep_get_norm_shares(offstep_optimizer* optimizer, double* shares, size_t count) {
  return with_engine(optimizer, [&](Engine& engine) {
    engine.read_norm_shares(required(shares, count, "shares"));
  });
}

offstep_status offstep_set_norm_shares(offstep_optimizer* optimizer, const double* shares,
                                       size_t count) {
  return with_engine(optimizer, [&](Engine& engine) {
    engine.set_norm_shares(required(shares, count, "shares"));
  });
}

offstep_status offstep_before_gradient_write(offstep_optimizer* optimizer, int32_t index) {
  return with_engine(optimizer, [&](Engine& engine) { engine.before_gradient_write(index); });
}

offstep_status offstep_end_backward(offstep_optimizer* optimizer) {
  return with_engine(optimizer, [&](Engine& engine) { engine.end_backward(); });
}

offstep_status offstep_scale_sum(offstep_optimizer* optimizer, int32_t index, double scale) {
  return with_engine(optimizer, [&](Engine& engine) { engine.scale_sum(index, scale); });
}

offstep_status offstep_reset_sum(offstep_optimizer* optimizer, int32_t index, int32_t to_zeros) {
  return with_engine(optimizer, [&](Engine& engine) { engine.reset_sum(index, to_zeros != 0); });
}

offstep_status offstep_sum_norm(offstep_optimizer* optimizer, int32_t index, double* norm) {
  return with_engine(optimizer,
                     [&](Engine& engine) { required(norm, "norm") = engine.sum_norm(index); });
}

offstep_status offstep_read_sum(offstep_optimizer* optimizer, int32_t index, float* values) {
  return with_engine(optimizer, [&](Engine& engine) { engine.read_sum(index, values); });
}

offstep_status offstep_get_state(offstep_optimizer* optimizer, int32_t index,
                                 offstep_state* state) {
  return with_engine(optimizer,
                     [&](Engine& engine) { sized(state, "state") = to_c(engine.state(index)); });
}

offstep_status offstep_decode_int8(const void* array, size_t count, int32_t squared,
                                   uint16_t* values) {
  return guarded([&] {
    const auto codes = required(static_cast<const std::byte*>(array), count, "array");
    decode_int8(squared != 0 ? Moment::second : Moment::first, codes.data(), codes.data() + count,
                0, required(values, count, "values"));
  });
}

offstep_status offstep_encode_int8(void* array, size_t count, int32_t squared,
                                   const uint16_t* values) {
  return guarded([&] {
    const auto codes = required(static_cast<std::byte*>(array), count, "array");
    encode_int8(squared != 0 ? Moment::second : Moment::first, required(values, count, "values"),
                codes.data(), codes.data() + count);
  });
}

offstep_status offstep_get_step_counts(offstep_optimizer* optimizer, int64_t* steps, size_t count) {
  return with_engine(
      optimizer, [&](Engine& engine) { engine.read_step_counts(required(steps, count, "steps")); });
}

offstep_status offstep_set_step_count(offstep_optimizer* optimizer, int32_t index, int64_t steps) {
  return with_engine(optimizer, [&](Engine& engine) { engine.set_step_count(index, steps); });
}

offstep_status offstep_lease_state(offstep_optimizer* optimizer, offstep_lease** lease) {
  return with_engine(optimizer, [&](Engine& engine) {
    required(lease, "lease") = nullptr;
    *lease = new offstep_lease{engine.lease_state()};
  });
}

void offstep_release_state(offstep_lease* lease) {
  delete lease;
}

offstep_status offstep_save(offstep_optimizer* optimizer, const char* folder, const char* notes,
                            int32_t allow_pending_sums) {
  return with_engine(optimizer, [&](Engine& engine) {
    engine.save(or_empty(folder), or_empty(notes), allow_pending_sums != 0);
  });
}

offstep_status offstep_load(offstep_optimizer* optimizer, const char* folder,
                            int32_t allow_new_tensors) {
  return with_engine(
      optimizer, [&](Engine& engine) { engine.load(or_empty(folder), allow_new_tensors != 0); });
}

offstep_status offstep_read_notes(const char* folder, const char** notes) {
  return guarded([&] {
    thread_local std::string last;
    required(notes, "notes") = nullptr;
    last = checkpoint::read_manifest(&required(folder, "folder")).notes;
    *notes = last.c_str();
  });
}

offstep_status offstep_get_stats(offstep_optimizer* optimizer, offstep_stats* stats) {
  return with_engine(optimizer, [&](Engine& engine) {
    fill_grown(stats, "stats", offsetof(offstep_stats, waited_seconds), engine.stats());
  });
}
