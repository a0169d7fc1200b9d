#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "lib/host/topology.h"
#include "lib/plan/layout.h"

namespace offstep::host {

// Work for the pool: some independent tasks, and what follows the last of them.
class Job {
 public:
  virtual std::int64_t task_count() const = 0;  // at least one
  virtual void run(std::int64_t task) noexcept = 0;
  // The pool does not touch the job once this is called.
  virtual void finish() noexcept = 0;

 protected:
  ~Job() = default;

 private:
  friend class NodeWorkers;
  std::atomic<std::int64_t> unfinished_{0};
};

class NodeWorkers;

// Runs jobs on worker threads, with a oneTBB arena bound to each NUMA node. The caller's thread
// never works or enters oneTBB, so its affinity and its floating-point modes stay its own.
class Pool {
 public:
  // With threads == 0: OFFSTEP_THREADS, or else one for each usable core, within the CPU quota.
  // Starts them all now, or fewer if the system refuses some. Throws if it refuses the first.
  Pool(const Topology& topology, int threads);
  ~Pool();  // finishes the jobs that it has

  // Nodes are numbered among those that got a thread.
  std::span<const NodeCapacity> capacities() const { return capacities_; }
  int node_count() const { return static_cast<int>(capacities_.size()); }
  const Node& node(int index) const;
  int threads_on(int node) const { return capacities_.at(node).threads; }
  int thread_count() const { return thread_count_; }
  int wanted_thread_count() const { return wanted_thread_count_; }

  // Makes room for this many more jobs in flight, so that submitting them does not allocate.
  void reserve(std::size_t more_jobs);

  // From any thread, without a lock. A node starts its jobs in the order given.
  void submit(int node, Job& job);

 private:
  void add_node(const Topology& topology, const Node& node, int threads);

  std::vector<std::unique_ptr<NodeWorkers>> node_workers_;
  std::vector<NodeCapacity> capacities_;
  int thread_count_ = 0, wanted_thread_count_;
};

}  // namespace offstep::host
