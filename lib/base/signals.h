// Keeps the host process's signals away from offstep's threads, and offstep's away from the host.
#pragma once

#include <pthread.h>

#include <csignal>

namespace offstep {

// Blocks signals on this thread while it lives, so that a new thread inherits that.
class BlockSignals {
 public:
  BlockSignals() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGPROF}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_BLOCK, &blocked, &saved_);
  }
  ~BlockSignals() { pthread_sigmask(SIG_SETMASK, &saved_, nullptr); }
  BlockSignals(const BlockSignals&) = delete;
  BlockSignals& operator=(const BlockSignals&) = delete;

 private:
  sigset_t saved_{};
};

// Lets the caller's thread write files. A write past ulimit -f raises a signal that would end the
// process; while this lives, the write only fails.
class DropFileSizeSignal {
 public:
  DropFileSizeSignal() {
    sigemptyset(&signal_);
    sigaddset(&signal_, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &signal_, &saved_);
  }
  ~DropFileSizeSignal() {
    const timespec no_wait{};
    sigtimedwait(&signal_, nullptr, &no_wait);
    pthread_sigmask(SIG_SETMASK, &saved_, nullptr);
  }
  DropFileSizeSignal(const DropFileSizeSignal&) = delete;
  DropFileSizeSignal& operator=(const DropFileSizeSignal&) = delete;

 private:
  sigset_t signal_{}, saved_{};
};

}  // namespace offstep
