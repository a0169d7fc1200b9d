#include "lib/host/topology.h"

#include <hwloc.h>

#include <algorithm>
#include <new>

#include "lib/base/error.h"

namespace offstep::host {
namespace {

Bitmap owned(hwloc_bitmap_t bitmap) {
  if (bitmap == nullptr) throw std::bad_alloc();
  return {bitmap, hwloc_bitmap_free};
}

// The cores that have any of these CPUs. Where hwloc knows of no cores, each CPU is one.
std::vector<hwloc_obj_t> cores_in(hwloc_topology_t topology, hwloc_const_cpuset_t cpus) {
  const int depth = hwloc_get_type_or_below_depth(topology, HWLOC_OBJ_CORE);
  std::vector<hwloc_obj_t> cores;
  hwloc_obj_t core = nullptr;
  while ((core = hwloc_get_next_obj_by_depth(topology, depth, core)) != nullptr) {
    if (hwloc_bitmap_intersects(core->cpuset, cpus) != 0) cores.push_back(core);
  }
  return cores;
}

int count_cores(hwloc_topology_t topology, hwloc_const_cpuset_t cpus) {
  return static_cast<int>(cores_in(topology, cpus).size());
}

int name_of(hwloc_obj_t core) {
  return hwloc_bitmap_first(core->complete_cpuset);
}

int socket_of(hwloc_topology_t topology, hwloc_const_cpuset_t cpus) {
  hwloc_obj_t socket =
      hwloc_get_next_obj_covering_cpuset_by_type(topology, cpus, HWLOC_OBJ_PACKAGE, nullptr);
  return socket != nullptr ? static_cast<int>(socket->logical_index) : 0;
}

}  // namespace

Bitmap Topology::empty_bitmap() {
  return owned(hwloc_bitmap_alloc());
}

Topology::Topology() : topology_(nullptr, hwloc_topology_destroy) {
  hwloc_topology_t topology = nullptr;
  if (hwloc_topology_init(&topology) != 0) throw std::bad_alloc();
  topology_.reset(topology);
#if HWLOC_API_VERSION >= 0x00020500
  hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
#endif
  if (hwloc_topology_load(topology) != 0) {
    fail(Fault::system, "hwloc cannot read this machine's topology; check any HWLOC_* variables");
  }

  // The union over the process's threads: OMP_PROC_BIND may have pinned this one to one core.
  const Bitmap unclaimed = empty_bitmap();
  hwloc_const_cpuset_t allowed = hwloc_topology_get_allowed_cpuset(topology);
  if (hwloc_get_cpubind(topology, unclaimed.get(), HWLOC_CPUBIND_PROCESS) != 0 ||
      hwloc_bitmap_intersects(unclaimed.get(), allowed) == 0) {
    hwloc_bitmap_copy(unclaimed.get(), allowed);
  }
  confined_ = hwloc_bitmap_isincluded(allowed, unclaimed.get()) == 0;

  // Where several kinds of memory share their cores, the first (ordinary RAM) takes them.
  hwloc_obj_t node = nullptr;
  while ((node = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_NUMANODE, node)) != nullptr) {
    Bitmap cpus = empty_bitmap();
    hwloc_bitmap_and(cpus.get(), node->cpuset, unclaimed.get());
    if (hwloc_bitmap_iszero(cpus.get()) != 0) continue;
    hwloc_bitmap_andnot(unclaimed.get(), unclaimed.get(), cpus.get());
    const int core_count = count_cores(topology, cpus.get());
    nodes_.push_back({static_cast<int>(node->os_index), socket_of(topology, node->cpuset),
                      core_count, static_cast<std::int64_t>(node->attr->numanode.local_memory),
                      std::move(cpus), owned(hwloc_bitmap_dup(node->nodeset))});
  }
  if (nodes_.empty()) {  // a cpuset that allows only memory far from its cores
    nodes_.push_back({-1, 0, count_cores(topology, unclaimed.get()), 0,
                      owned(hwloc_bitmap_dup(unclaimed.get())),
                      owned(hwloc_bitmap_dup(hwloc_topology_get_allowed_nodeset(topology)))});
  }
}

CoreClaim Topology::claim(std::optional<int> gpu_node) const {
  const auto home = std::ranges::find(nodes_, gpu_node.value_or(-2), &Node::os_index);
  CoreClaim claim;
  for (const Node& node : nodes_) {
    for (hwloc_obj_t core : cores_in(topology_.get(), node.cpus.get())) {
      claim.allowed.push_back(name_of(core));
      if (home != nodes_.end() && node.socket == home->socket) claim.near.push_back(name_of(core));
    }
  }
  return claim;
}

void Topology::keep_only(const CoreShare& share) {
  const auto is_ours = [&](int core) { return std::ranges::count(share.cores, core) > 0; };
  rank_count_ = share.rank_count;
  // The affinity may have changed since the cores were dealt.
  if (std::ranges::none_of(claim(std::nullopt).allowed, is_ours)) return;
  for (Node& node : nodes_) {
    for (hwloc_obj_t core : cores_in(topology_.get(), node.cpus.get())) {
      if (!is_ours(name_of(core)))
        hwloc_bitmap_andnot(node.cpus.get(), node.cpus.get(), core->cpuset);
    }
    const int kept = count_cores(topology_.get(), node.cpus.get());
    node.memory_bytes = node.memory_bytes / node.core_count * kept;
    node.core_count = kept;
  }
  std::erase_if(nodes_, [](const Node& node) { return node.core_count == 0; });
}

bool Topology::bind_memory(std::span<std::byte> range, const Node& node) const {
  // Not strict: a full node spills over, where a strict binding would get the process killed.
  return hwloc_set_area_membind(topology_.get(), range.data(), range.size(), node.memory.get(),
                                HWLOC_MEMBIND_BIND, HWLOC_MEMBIND_BYNODESET) == 0;
}

bool Topology::bind_this_thread(const Bitmap& cpus) const {
  return hwloc_set_cpubind(topology_.get(), cpus.get(), HWLOC_CPUBIND_THREAD) == 0;
}

std::vector<int> share_threads(std::span<const int> core_counts, int threads) {
  std::vector<int> shares(core_counts.size());
  for (int dealt = 0; dealt < threads; ++dealt) {
    std::size_t idlest = 0;
    for (std::size_t node = 1; node < shares.size(); ++node) {
      if (shares[node] * core_counts[idlest] < shares[idlest] * core_counts[node]) idlest = node;
    }
    ++shares[idlest];
  }
  return shares;
}

}  // namespace offstep::host
