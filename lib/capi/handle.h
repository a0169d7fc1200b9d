#pragma once

#include <unistd.h>

#include <mutex>

#include "lib/capi/structs.h"

// The C handle of an engine, which lets one thread of its own process in at a time.
struct offstep_optimizer {
  std::unique_ptr<offstep::Engine> engine;
  std::mutex turn{};
  pid_t owner = getpid();
};

namespace offstep::capi {

template <class Body>
offstep_status with_engine(offstep_optimizer* optimizer, Body body) noexcept {
  return guarded([&] {
    if (required(optimizer, "optimizer").owner != getpid()) {
      fail(Fault::invalid_state,
           "this optimizer was made before a fork, and belongs to the parent");
    }
    const std::lock_guard lock(optimizer->turn);
    body(*optimizer->engine);
  });
}

}  // namespace offstep::capi
