// The C entry points of the pager.
#include "offstep/pager.h"

#include <unistd.h>

#include "gpu/backend.h"
#include "lib/base/c_boundary.h"
#include "lib/host/limits.h"
#include "lib/paging/pager.h"

using namespace offstep;
using paging::Pager;

// The C handle of a pager, which lets one thread of its own process in at a time.
struct offstep_pager {
  Pager pager;
  std::mutex turn{};
  pid_t owner = getpid();
};

namespace {

template <class Body>
offstep_status with_pager(offstep_pager* handle, Body body) noexcept {
  return guarded([&] {
    if (required(handle, "pager").owner != getpid()) {
      fail(Fault::invalid_state,
           "these weights were paged before a fork, and belong to the parent");
    }
    const std::lock_guard lock(handle->turn);
    body(handle->pager);
  });
}

}  // namespace

offstep_status offstep_pager_create(int32_t device, offstep_pager** created) {
  return guarded([&] {
    required(created, "created") = nullptr;
    if (device < OFFSTEP_HOST) fail(Fault::invalid_argument, "there is no device ", device);
    *created = new offstep_pager{Pager(device, gpu::open_device(device))};
  });
}

void offstep_pager_destroy(offstep_pager* pager) {
  if (pager == nullptr || pager->owner != getpid()) return;
  delete pager;
}

offstep_status offstep_pager_add(offstep_pager* pager, int32_t index, const char* name, void* host,
                                 int64_t bytes, int32_t pin) {
  return with_pager(pager, [&](Pager& own) {
    std::string shown = name != nullptr ? name : text("weight ", index);
    if (bytes < 1 || bytes > kMaxElements)
      fail(Fault::invalid_argument, shown, " cannot have ", bytes, " bytes");
    own.add(index, std::move(shown), required(static_cast<std::byte*>(host), bytes, "host"),
            pin != 0);
  });
}

offstep_status offstep_pager_remove(offstep_pager* pager, int32_t index) {
  return with_pager(pager, [&](Pager& own) { own.remove(index); });
}

offstep_status offstep_pager_set_memory(offstep_pager* pager, void* memory, int64_t bytes) {
  return with_pager(pager,
                    [&](Pager& own) { own.set_memory(static_cast<std::byte*>(memory), bytes); });
}

offstep_status offstep_pager_prefetch(offstep_pager* pager, int32_t index) {
  return with_pager(pager, [&](Pager& own) { own.prefetch(index); });
}

offstep_status offstep_pager_acquire(offstep_pager* pager, const int32_t* indices, size_t count,
                                     void* stream, void** pointers) {
  return with_pager(pager, [&](Pager& own) {
    own.acquire(required(indices, count, "indices"), stream, required(pointers, count, "pointers"));
  });
}

offstep_status offstep_pager_release(offstep_pager* pager, const int32_t* indices, size_t count,
                                     void* stream) {
  return with_pager(pager,
                    [&](Pager& own) { own.release(required(indices, count, "indices"), stream); });
}

offstep_status offstep_pager_end_pass(offstep_pager* pager) {
  return with_pager(pager, [&](Pager& own) { own.end_pass(); });
}

offstep_status offstep_pager_before_host_use(offstep_pager* pager, int32_t index, int32_t edits) {
  return with_pager(pager, [&](Pager& own) { own.before_host_use(index, edits != 0); });
}

int64_t offstep_free_host_bytes() {
  std::int64_t bytes = -1;
  guarded([&] {
    if (const auto free = host::free_memory()) bytes = free->bytes;
  });
  return bytes;
}

offstep_status offstep_pager_get_stats(offstep_pager* pager, offstep_pager_stats* stats) {
  return with_pager(pager, [&](Pager& own) { sized(stats, "stats") = own.stats(); });
}
