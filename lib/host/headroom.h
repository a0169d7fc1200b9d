#pragma once

#include <semaphore.h>

#include <array>

#include "lib/base/thread.h"

namespace offstep::host {

// Holds a few threads and some address space while optional threads are started, so that those
// leave enough for the copy engines, for checkpoints and for the host process.
class Headroom {
 public:
  Headroom();
  ~Headroom();
  Headroom(const Headroom&) = delete;
  Headroom& operator=(const Headroom&) = delete;

  bool is_held() const { return memory_.is_held() && thread_count_ == threads_.size(); }

 private:
  SpareMemory memory_{std::size_t{128} << 20};
  sem_t released_{};
  // Not std::thread, whose threads use malloc, which then keeps 64 MB of address space for each.
  std::array<pthread_t, 6> threads_{};
  std::size_t thread_count_ = 0;
};

}  // namespace offstep::host
