#pragma once

#include <pthread.h>

#include <csignal>
#include <thread>
#include <utility>

namespace offstep {

// Starts a named thread that never takes the process's signals, nor do threads that it starts.
template <class Body>
std::jthread start_thread(const char* name, Body body) {
  // Blocks signals on this thread while it lives, so that a new thread inherits that.
  struct BlockSignals {
    sigset_t saved{};
    BlockSignals() {
      sigset_t blocked;
      sigfillset(&blocked);
      for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGPROF}) sigdelset(&blocked, fault);
      pthread_sigmask(SIG_BLOCK, &blocked, &saved);
    }
    ~BlockSignals() { pthread_sigmask(SIG_SETMASK, &saved, nullptr); }
  } const inherited;

  return std::jthread([name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    body();
  });
}

}  // namespace offstep
