#include "lib/capi/private.h"

#include <algorithm>

#include "gpu/backend.h"
#include "lib/capi/handle.h"
#include "lib/checkpoint/checkpoint.h"

using namespace offstep;
using capi::with_engine;

// Pinned memory that outlives any engine. It is unpinned before it is unmapped.
struct offstep_private_memory {
  std::unique_ptr<device::Device> device;
  host::Slab slab;
  std::unique_ptr<device::Pin> pin = nullptr;
  pid_t owner = getpid();
};

namespace {

std::vector<checkpoint::HeldTensor> from_c(const offstep_private_array* arrays, size_t count) {
  std::vector<checkpoint::HeldTensor> held;
  for (const offstep_private_array& array : required(arrays, count, "arrays")) {
    const int number = static_cast<int>(held.size());
    held.push_back({.record = checkpoint::array_record(number, or_empty(array.name),
                                                       or_empty(array.type), array.total),
                    .part = {array.first, array.count},
                    .arrays = {}});
    held.back().arrays[checkpoint::kValues] = static_cast<std::byte*>(array.values);
  }
  return held;
}

}  // namespace

offstep_status offstep_private_set_external(offstep_optimizer* optimizer, int32_t group,
                                            int32_t is_external) {
  return with_engine(optimizer,
                     [&](Engine& engine) { engine.set_external(group, is_external != 0); });
}

offstep_status offstep_private_set_norm(offstep_optimizer* optimizer, int32_t index, double norm) {
  return with_engine(optimizer, [&](Engine& engine) { engine.set_norm(index, norm); });
}

offstep_status offstep_private_take_update(offstep_optimizer* optimizer, int32_t index,
                                           offstep_private_update* update) {
  return with_engine(optimizer, [&](Engine& engine) {
    offstep_private_update& out = sized(update, "update");
    out = {.size = sizeof out, .is_due = 0, .sum_dtype = 0, .sum = nullptr, .scale = 0};
    if (const std::optional<DueUpdate> due = engine.take_update(index)) {
      out = {sizeof out, 1, due->sum_format ? capi::to_c(*due->sum_format) : 0, due->sum,
             due->scale};
    }
  });
}

offstep_status offstep_private_pinned_run(offstep_optimizer* optimizer, int32_t index,
                                          const void* at, int64_t* bytes) {
  return with_engine(optimizer, [&](Engine& engine) {
    required(bytes, "bytes") = engine.pinned_run(index, static_cast<const std::byte*>(at));
  });
}

offstep_status offstep_private_save(offstep_optimizer* optimizer, const char* folder,
                                    const char* notes, int32_t allow_pending_sums,
                                    const offstep_private_array* arrays, size_t count) {
  return with_engine(optimizer, [&](Engine& engine) {
    engine.save(or_empty(folder), or_empty(notes), allow_pending_sums != 0, from_c(arrays, count));
  });
}

offstep_status offstep_private_load(offstep_optimizer* optimizer, const char* folder,
                                    const offstep_private_array* arrays, size_t count) {
  return with_engine(optimizer, [&](Engine& engine) {
    engine.load(or_empty(folder), true, from_c(arrays, count));
  });
}

offstep_status offstep_private_allocate(int32_t device, int64_t bytes,
                                        offstep_private_memory** memory, void** address,
                                        int32_t* is_pinned) {
  return guarded([&] {
    std::unique_ptr<offstep_private_memory> made(
        new offstep_private_memory{gpu::open_device(device), host::Slab(bytes)});
    const std::span<std::byte> all = made->slab.bytes();
    std::ranges::fill(all, std::byte{0});  // pinning must not be what first touches a page
    made->pin = made->device->pin_as_one(all);
    required(address, "address") = all.data();
    required(is_pinned, "is_pinned") = made->pin->bytes() > 0 ? 1 : 0;
    required(memory, "memory") = made.release();
  });
}

void offstep_private_free(offstep_private_memory* memory) {
  if (memory != nullptr && memory->owner == getpid()) delete memory;  // a child has no context
}
