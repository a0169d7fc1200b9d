#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "lib/host/share.h"

struct hwloc_topology;
struct hwloc_bitmap_s;

namespace offstep::host {

using Bitmap = std::unique_ptr<hwloc_bitmap_s, void (*)(hwloc_bitmap_s*)>;

// One NUMA node, as far as this process may use it.
struct Node {
  int os_index;
  int socket;
  int core_count;  // of the cores that this process may use
  std::int64_t memory_bytes;
  Bitmap cpus;
  Bitmap memory;
};

// Finds the machine's NUMA nodes, and binds threads and memory to them.
class Topology {
 public:
  Topology();

  // The nodes where this process may run. Never empty.
  const std::vector<Node>& nodes() const { return nodes_; }

  // Whether the process's affinity leaves out any core that its cgroup allows.
  bool is_confined() const { return confined_; }
  // `gpu_node` is the system's number for the node nearest the rank's GPU.
  CoreClaim claim(std::optional<int> gpu_node) const;
  // Narrows the nodes to a rank's cores, and to as much of their memory.
  void keep_only(const CoreShare& share);
  int rank_count() const { return rank_count_; }

  // These say whether they worked. Containers often forbid binding, which costs only speed.
  bool bind_memory(std::span<std::byte> range, const Node& node) const;
  bool bind_this_thread(const Bitmap& cpus) const;

 private:
  static Bitmap empty_bitmap();

  std::unique_ptr<hwloc_topology, void (*)(hwloc_topology*)> topology_;
  std::vector<Node> nodes_;
  bool confined_ = false;
  int rank_count_ = 1;
};

// Deals threads to nodes in proportion to their cores. A node may get none.
std::vector<int> share_threads(std::span<const int> core_counts, int threads);

}  // namespace offstep::host
