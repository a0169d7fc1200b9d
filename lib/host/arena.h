#pragma once

#include <memory>

#include "lib/host/topology.h"

namespace offstep::host {

// A oneTBB arena whose workers are bound to one NUMA node. No other code includes oneTBB.
class Arena {
 public:
  // `threads` counts the caller; `pool_threads` counts those of every arena that runs beside it.
  Arena(const Topology& topology, const Node& node, int threads, int pool_threads);
  ~Arena();

  // Runs `work` once for each thread, and returns when all are done. If oneTBB has no memory or
  // no threads to give, it may run fewer times, or not at all.
  void run(void (*work)(void*), void* context) noexcept;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace offstep::host
