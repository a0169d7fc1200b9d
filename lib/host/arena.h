#pragma once

#include <functional>
#include <memory>

namespace offstep::host {

// A oneTBB arena for threads that offstep starts. No other code includes oneTBB.
//
// oneTBB starts its own workers lazily and from each other, and aborts the process if one cannot
// start. So every slot here is reserved, and it starts none. The thread that makes the arena leads
// it, and alone may call run() and close().
class Arena {
 public:
  explicit Arena(int slots);  // counts the leader
  ~Arena();

  // Runs `recruit` in the leader's slot. Other threads may enter only meanwhile, one at a time, so
  // that the leader always finds that slot free.
  void admit(const std::function<void()>& recruit);
  // Takes a slot, calls `entered`, and works until close(). Throws only before it has entered.
  void serve(const std::function<void()>& entered);
  void close();

  // Runs `work` once for each thread inside, and returns when all are done. If oneTBB has no
  // memory, it may run fewer times, or not at all.
  void run(void (*work)(void*), void* context) noexcept;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace offstep::host
