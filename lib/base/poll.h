#pragma once

#include <thread>

#include "lib/base/numbers.h"

namespace offstep {

// Calls `done` until it is true or the time is up, for things that have no wait with a time limit.
template <class Done>
bool poll(double timeout_seconds, Done done) {
  const double start = now_seconds();
  while (!done()) {
    const double waited = now_seconds() - start;
    if (waited > timeout_seconds) return false;
    // Oversleeping then costs a twentieth of the wait at most.
    if (waited < 2e-4) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::duration<double>(std::min(waited / 20, 1e-3)));
    }
  }
  return true;
}

}  // namespace offstep
